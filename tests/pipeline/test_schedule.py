from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.pipeline.schedule import Schedule
from dflash_ddp.ranks.topology import Split

splits = st.builds(lambda targets, drafters: Split(targets + drafters, drafters), st.integers(1, 6), st.integers(1, 4))


def parcels(schedule, steps):
    return [parcel for step in range(1, steps + 1) for parcel in schedule.step(step)]


@given(st.integers(1, 30), st.integers(1, 7), st.integers(0, 9), splits)
def test_each_epoch_uses_each_row_once_with_the_same_anchors_on_any_split(rows, per_step, seed, split):
    spread, alone = Schedule(rows, per_step, seed, split), Schedule(rows, per_step, seed, Split(1, 1))
    ours, theirs = parcels(spread, 2 * rows), parcels(alone, 2 * rows)
    assert [parcel.row for parcel in ours] == [parcel.row for parcel in theirs]
    for epoch in (ours[:rows], ours[rows : 2 * rows]):
        assert sorted(parcel.row for parcel in epoch) == list(range(rows))
    draws = [spread.anchor_random(parcel).random() for parcel in ours]
    assert draws == [alone.anchor_random(parcel).random() for parcel in theirs]
    assert len(set(draws)) == len(draws)
    assert {(parcel.sender, parcel.receiver) for parcel in parcels(spread, 30)} == set(spread.pairs())


def test_order_differs_between_epochs_and_seeds():
    first, second, other = (Schedule(20, 20, seed, Split(1, 1)).step(step) for seed, step in [(0, 1), (0, 2), (1, 1)])
    assert len({tuple(parcel.row for parcel in epoch) for epoch in (first, second, other)}) == 3
