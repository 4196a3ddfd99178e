from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.config.training import TrainSettings
from dflash_ddp.pipeline.balance import advice
from dflash_ddp.pipeline.schedule import Schedule
from dflash_ddp.pipeline.transport import Inbox
from dflash_ddp.ranks.topology import Split

splits = st.builds(lambda targets, drafters: Split(targets + drafters, drafters), st.integers(1, 6), st.integers(1, 4))
ALONE = Split(1, 1)


def planned(rows, per_step, seed=0, split=ALONE, **train):
    return Schedule(rows, TrainSettings(rows_per_step=per_step, **train), seed, split, range(1, 61))


def parcels(schedule, steps):
    return [parcel for step in range(1, steps + 1) for parcel in schedule.step(step)]


@given(st.integers(1, 30), st.integers(1, 7), st.integers(0, 9), splits)
def test_each_epoch_uses_each_row_once_with_the_same_anchors_on_any_split(rows, per_step, seed, split):
    spread, alone = planned(rows, per_step, seed, split), planned(rows, per_step, seed)
    ours, theirs = parcels(spread, 2 * rows), parcels(alone, 2 * rows)
    assert [parcel.row for parcel in ours] == [parcel.row for parcel in theirs]
    for epoch in (ours[:rows], ours[rows : 2 * rows]):
        assert sorted(parcel.row for parcel in epoch) == list(range(rows))
    draws = [spread.anchor_random(parcel).random() for parcel in ours]
    assert draws == [alone.anchor_random(parcel).random() for parcel in theirs]
    assert len(set(draws)) == len(draws)
    assert {(parcel.sender, parcel.receiver) for parcel in parcels(spread, 30)} == set(spread.pairs())


def test_order_differs_between_epochs_and_seeds():
    first, second, other = (planned(20, 20, seed).step(step) for seed, step in [(0, 1), (0, 2), (1, 1)])
    assert len({tuple(parcel.row for parcel in epoch) for epoch in (first, second, other)}) == 3


def test_replay_reads_each_row_once_and_uses_it_again_with_fresh_anchors():
    schedule = planned(20, 1, replay=3, replay_lag=2)
    uses = parcels(schedule, 60)
    assert [parcel.place for parcel in schedule.sent_by(0)] == list(range(20))
    assert [parcel.place for parcel in uses[30:36]] == [10, 8, 6, 11, 9, 7]
    assert {Counter(parcel.place for parcel in uses)[place] for place in range(5, 16)} == {3}
    assert len({schedule.anchor_random(parcel).random() for parcel in uses}) == 60


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.integers(1, 30), splits)
def test_from_any_step_a_drafter_holds_or_is_sent_each_row_that_it_needs(per_step, replay, lag, first, split):
    schedule = planned(11, per_step, 0, split, replay=replay, replay_lag=lag)
    schedule = replace(schedule, steps=range(first, 45), held_out_rows=3, validate_every=7)
    job = SimpleNamespace(split=split, device=torch.device("cpu"))
    inbox, held = Inbox(SimpleNamespace(job=job, settings=schedule, feature_shape=(1, 1))), {}
    for step in schedule.steps:
        for parcel in schedule.step(step) + schedule.validation(step):
            buffer, contents = (parcel.receiver, id(inbox.buffer(parcel))), (parcel.place, parcel.held_out)
            assert parcel.sent or held[buffer] == contents
            held[buffer] = contents


@pytest.mark.parametrize(
    ("drafters", "waits", "said"),
    [
        (3, (0.8, 0.0), "topology.drafters=1 should be 1.40x"),
        (1, (0.0, 0.7), "topology.drafters=3"),
        (1, (0.6, 0.0), "train.replay=2"),
        (3, (0.05, 0.1), None),
    ],
)
def test_a_role_that_waits_gets_the_better_split_named(drafters, waits, said):
    advised = advice(Split(8, drafters), 6, 1, *waits)
    assert advised is None if said is None else said in advised
