"""The schedule of a run whose end is not known when it starts, since it has segments or a budget.

It is still a pure function. What it says of a step depends only on the segments that the step needs, and on the one
length that the budget fixes. A rank that asks too early waits for those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from dflash_ddp.data.segments import Segments
from dflash_ddp.planning.sizes import rows_read_by, steps_known_at
from dflash_ddp.training.budget import Budget
from dflash_ddp.training.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class OpenSchedule(Schedule):
    """The first epoch takes the segments in turn, and shuffles the rows of each. Later epochs shuffle all rows.

    Of `steps`, only the first counts.
    """

    segments: Segments
    budget: Budget | None = None

    def length_at(self, number: int) -> int:
        return self.budget.length_at(number) if self.budget else steps_known_at(self.train, self.segments, number)

    def is_known(self, number: int) -> bool:
        has_length = self.budget is None or self.budget.is_known(number)
        return has_length and self.segments.reaches(rows_read_by(self.train, number))

    def _chunks_of(self, row: int) -> int:
        return self.segments.chunks_of(row)

    def _epoch(self, place: int) -> int:
        self.segments.segment_of(place)  # After this, either the place lies in a segment or all segments are here.
        return place // self.segments.starts[-1]

    def _row(self, place: int) -> int:
        if epoch := self._epoch(place):
            return int(self._order(epoch)[place % self.segments.starts[-1]])
        segment = self.segments.segment_of(place)
        start = self.segments.starts[segment]
        return start + int(self._order_of_segment(segment)[place - start])

    def _shuffled(self, epoch: int) -> np.ndarray:
        chunks = np.concatenate([corpus.chunks for corpus in self.segments.corpora])
        return self._in_order(len(chunks), chunks, epoch * len(chunks), [self.seed, 0, epoch])

    @cached_property
    def _order_of_segment(self) -> Callable[[int], np.ndarray]:
        def shuffled(number: int) -> np.ndarray:
            chunks = self.segments.corpora[number].chunks
            return self._in_order(len(chunks), chunks, self.segments.starts[number], [self.seed, 0, 0, number])

        return lru_cache(maxsize=8)(shuffled)
