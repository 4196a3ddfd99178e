from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from drafters import make_learner, make_row, make_spec
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen3Config

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.routing import Routing
from dflash_ddp.planning.auto import auto_values
from dflash_ddp.training.schedule import Schedule


def planned(rows, per_step, seed=0, **train):
    return Schedule(rows, TrainSettings(rows_per_step=per_step, **train), seed, range(1, 61))


def micro_batches(schedule, steps):
    return [batch for step in range(1, steps + 1) for batch in schedule.step(step)]


@given(st.integers(1, 30), st.integers(1, 7), st.integers(0, 9))
def test_each_epoch_uses_each_row_once_with_fresh_anchors(rows, per_step, seed):
    schedule = planned(rows, per_step, seed)
    batches = micro_batches(schedule, 2 * rows)
    for epoch in (batches[:rows], batches[rows : 2 * rows]):
        assert sorted(batch.row for batch in epoch) == list(range(rows))
    assert len({schedule.anchor_random(batch).random() for batch in batches}) == len(batches)


def test_order_differs_between_epochs_and_seeds():
    first, second, other = (planned(20, 20, seed).step(step) for seed, step in [(0, 1), (0, 2), (1, 1)])
    assert len({tuple(batch.row for batch in epoch) for epoch in (first, second, other)}) == 3


def test_replay_reads_each_row_once_and_uses_it_again_with_fresh_anchors():
    schedule = planned(20, 1, replay=3, replay_lag=2)
    uses = micro_batches(schedule, 60)
    assert [batch.place for batch in schedule.to_compute()] == list(range(20))
    assert [batch.place for batch in uses[30:36]] == [10, 8, 6, 11, 9, 7]
    assert {Counter(batch.place for batch in uses)[place] for place in range(5, 16)} == {3}
    assert len({schedule.anchor_random(batch).random() for batch in uses}) == 60


@pytest.mark.parametrize("replay", [2, 3])
def test_with_even_anchors_the_uses_of_a_row_share_out_its_places(replay):
    keys, row = dict(anchors="even", replay=replay, replay_lag=2), make_row([(3, 61)], 64)
    schedule, learner = planned(20, 1, **keys), make_learner(make_spec(), 60 // replay)
    learner.train = replace(learner.train, **keys)
    for place in range(5, 15):
        uses = [batch for batch in micro_batches(schedule, 20 * replay) if batch.place == place]
        drawn = [learner.draw_blocks(row, schedule.anchor_random(use), schedule.turn(use)).anchor for use in uses]
        assert sorted(torch.cat(drawn).tolist()) == list(range(3, 63))


@given(st.lists(st.sampled_from([1, 1, 1, 2, 9]), min_size=1, max_size=60), st.integers(1, 5), st.integers(0, 9))
def test_long_rows_come_whole_and_in_order_and_share_steps_with_their_like(chunks, per_step, seed):
    rows = len(chunks)
    schedule = Schedule(rows, TrainSettings(rows_per_step=per_step), seed, range(1, 999), chunks=np.array(chunks))
    steps = [schedule.step(step) for step in range(1, 1 + -(-2 * rows // per_step))]
    batches = [batch for step in steps for batch in step]
    order = [batch.row for batch in batches if batch.chunk == 0]
    assert sorted(order[:rows]) == sorted(order[rows : 2 * rows]) == list(range(rows))
    assert [(each.row, each.chunk) for each in batches] == [(row, n) for row in order for n in range(chunks[row])]
    assert len({schedule.anchor_random(batch).random() for batch in batches}) == len(batches)
    # In each of two epochs, a step at each of two changes of length; and one where each epoch ends.
    assert sum(len({batch.chunks for batch in step}) > 1 for step in steps) <= 6


@cache
def autos_settings(target_gpus, world):
    asked = Settings().with_values({"target.gpus": target_gpus})
    return asked.with_values(auto_values(asked, ["target.gpus"], Qwen3Config(), Gpu((9, 0), 79 * 2**30), world))


@pytest.mark.parametrize("world", range(1, 65))
def test_under_autos_choices_no_drafter_idles_and_no_rank_has_over_eight_links(world):
    for target_gpus, node in product([1, 2, 4] if world % 8 == 0 else [1], {min(4, world), min(8, world), world}):
        settings = autos_settings(target_gpus, world)
        nodes = tuple(Counter(rank // node for rank in range(world)).values())
        routing = Routing(split := Split.choose(settings, world, nodes))
        schedule = Schedule(1000, settings.train, 0, range(1, 1 + settings.train.replay * len(split.senders)))
        for step in schedule.steps:
            rows = Counter(map(routing.receiver, schedule.step(step)))
            assert sorted(rows) == split.drafter_ranks and len(set(rows.values())) == 1
        used = [(routing.sender(batch), routing.receiver(batch)) for batch in schedule.to_compute()]
        work = Counter(sender for sender, _ in used)
        assert sorted(work) == list(split.senders) and len(set(work.values())) == 1
        assert world == 1 or set(used) == set(routing.pairs())
        assert max(Counter(rank for pair in routing.pairs() for rank in pair).values(), default=0) <= 8
        if node == 8 and world % 8 == 0:
            assert all(sender // 8 == receiver // 8 for sender, receiver in used) and not routing.crosses_nodes()
