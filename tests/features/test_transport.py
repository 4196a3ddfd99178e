"""A drafter's buffers, around a source that writes down which row it was asked for."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.transport import FeatureRing
from dflash_ddp.training.schedule import Schedule

splits = st.builds(lambda targets, drafters: Split(targets + drafters, drafters), st.integers(1, 6), st.integers(1, 4))
chunks = st.lists(st.sampled_from([1, 1, 1, 2, 3]), min_size=11, max_size=11)


class Labelling:
    """It spoils a buffer as soon as it starts on it, as a transfer does."""

    def __init__(self):
        self.asked, self.under_way = [], None

    def start(self, batch, buffer):
        assert self.under_way is None
        self.under_way = batch
        buffer.fill_(-1)

    def finish(self, batch, buffer):
        assert self.under_way == batch
        self.under_way = None
        self.asked.append(batch)
        buffer.copy_(torch.tensor([batch.place, batch.held_out, batch.chunk]))
        return 0.5


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.integers(1, 30), splits, chunks)
def test_from_any_step_a_drafter_gets_each_rows_features_and_asks_for_what_the_targets_send(
    per_step, replay, lag, first, split, chunks
):
    train, routing = TrainSettings(rows_per_step=per_step, replay=replay, replay_lag=lag), Routing(split)
    schedule = Schedule(11, train, 0, range(first, 45), 3, 7, np.array(chunks), chunks[:3])
    for rank in range(split.drafters):
        source = Labelling()
        ring = FeatureRing(source, lambda: torch.zeros(3), train, split)
        for step in schedule.steps:
            for batches in (schedule.step(step), schedule.validation(step)):
                mine = [batch for batch in batches if routing.receiver(batch) == rank]
                for batch, features in zip(mine, ring.features(mine), strict=True):
                    assert features.tolist() == [batch.place, batch.held_out, batch.chunk]
                assert source.under_way is None  # An all-reduce follows.
        assert source.asked == [batch for batch in schedule.to_compute() if routing.receiver(batch) == rank]
        assert ring.waited_s == 0.5 * len(source.asked)


@given(splits)
def test_there_is_a_link_for_every_route_and_no_other(split):
    routing, batches = Routing(split), Schedule(5, TrainSettings(), 0, range(1, 30)).to_compute()
    assert {(routing.sender(batch), routing.receiver(batch)) for batch in batches} == set(routing.pairs())
