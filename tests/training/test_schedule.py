from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.config.training_keys import TrainSettings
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
