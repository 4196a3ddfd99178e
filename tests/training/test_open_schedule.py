"""The schedule over segments that arrive late, against one that has them all from the start."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.data.segments import Segments
from dflash_ddp.training.open_schedule import OpenSchedule


@dataclass
class Rows:
    """All that a schedule reads of a corpus."""

    chunks: np.ndarray

    def __len__(self):
        return len(self.chunks)


@dataclass
class Late:
    """A segment comes only once it is waited for."""

    corpora: list
    waits: int = 0

    def has(self, number):
        return False

    def take(self, number):
        self.waits += 1
        return self.corpora[number]


segments = st.lists(
    st.tuples(st.lists(st.sampled_from([1, 1, 1, 3]), min_size=1, max_size=9), st.integers(1, 40)),
    min_size=1,
    max_size=6,
)
trains = st.builds(
    TrainSettings,
    epochs=st.integers(1, 3),
    min_steps=st.sampled_from([0, 20]),
    rows_per_step=st.integers(1, 7),
    replay=st.integers(1, 3),
    replay_lag=st.integers(1, 3),
)


def schedule_of(train, segments, first=1):
    return OpenSchedule(0, train, 0, range(first, first + 1), 1, 1000, segments=segments)


def walk(schedule, late=None):
    """Each step's length, rows and anchors. A step that is said to be known must not wait."""
    steps = []
    for number in schedule.numbers():
        waits, is_known = late and late.waits, schedule.is_known(number)
        batches = schedule.step(number) + schedule.validation(number)
        rows = [
            (each.place, each.row, each.chunk, each.held_out, schedule.anchor_random(each).random()) for each in batches
        ]
        steps.append((schedule.length_at(number), rows))
        assert not late or is_known == (late.waits == waits)
    return steps


@given(segments, trains, st.floats(0, 1))
def test_it_does_not_matter_when_segments_arrive_or_where_a_run_resumes(made, train, resumed_at):
    corpora, sizes = [Rows(np.array(chunks)) for chunks, _ in made], [size for _, size in made]
    whole = walk(schedule_of(train, Segments(corpora, sizes)))
    first = 1 + int(resumed_at * (len(whole) - 1))
    late = Late(corpora)
    assert walk(schedule_of(train, Segments(corpora[:1], sizes, late), first), late) == whole[first - 1 :]


@given(segments, trains)
def test_every_row_is_read_once_an_epoch_and_the_run_ends_where_its_last_step_says(made, train):
    corpora = [Rows(np.array(chunks)) for chunks, _ in made]
    steps = walk(schedule_of(train, Segments(corpora, [size for _, size in made])))
    assert steps[-1][0] == len(steps) and all(length > number for number, (length, _) in enumerate(steps[:-1], 1))
    assert [any(held_out for *_, held_out, _ in rows) for _, rows in steps] == [False] * (len(steps) - 1) + [True]

    chunks = np.concatenate([corpus.chunks for corpus in corpora])
    read = {(place, row, chunk) for _, rows in steps for place, row, chunk, held_out, _ in rows if not held_out}
    for epoch in range(train.epochs):
        counts = Counter(row for place, row, _ in read if place // len(chunks) == epoch)
        assert counts == dict(enumerate(chunks))
