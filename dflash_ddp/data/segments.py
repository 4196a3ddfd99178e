"""A run's corpus as a list of segments, of which the later ones may still be waiting for their answers.

Each segment is a whole `Corpus`, and never changes. The first has the held-out rows. Rows are numbered through all
segments in order. Data that came with its answers is a single segment.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from dflash_ddp.core.records import Row
from dflash_ddp.data.corpus import Corpus

_SUMMED = ("read", "repeats", "kept", "held_out", "trained", "sequences", "added_by_splitting", "answer_tokens_lost")


class Arrivals(Protocol):
    """The segments that another rank is making."""

    def has(self, number: int) -> bool: ...

    def take(self, number: int) -> Corpus:
        """Wait for a segment, and open it."""


class Segments:
    """What a method returns depends only on its arguments, and never on how many segments have arrived."""

    def __init__(self, corpora: Sequence[Corpus], sizes: Sequence[int] = (), arrivals: Arrivals | None = None) -> None:
        """`sizes` counts the conversations of every segment, made or not. It is empty if there is just one corpus."""
        self.corpora = list(corpora)
        self.sizes = list(sizes)
        self._arrivals = arrivals

    @property
    def is_whole(self) -> bool:
        return len(self.corpora) >= len(self.sizes)

    @property
    def fingerprints(self) -> list[str]:
        """Those of the segments that have arrived. The list is empty if there is just one corpus."""
        return [corpus.fingerprint for corpus in self.corpora] if self.sizes else []

    @property
    def starts(self) -> list[int]:
        """The number of the first row in each segment that has arrived, followed by the number of their rows."""
        return [0, *accumulate(map(len, self.corpora))]

    def reaches(self, row: int) -> bool:
        """Whether `segment_of` would return without waiting."""
        while row >= self.starts[-1] and not self.is_whole:
            if not (self._arrivals and self._arrivals.has(len(self.corpora))):
                return False
            self._take_next()
        return True

    def segment_of(self, row: int) -> int:
        """Wait for the segment that holds this row, and return its number. Past the last row, that is the last one."""
        while row >= self.starts[-1] and not self.is_whole:
            self._take_next()
        return min(bisect_right(self.starts, row), len(self.corpora)) - 1

    def wait_for_all(self) -> None:
        while not self.is_whole:
            self._take_next()

    def estimated_rows(self, row: int) -> int:
        """Return the rows of all segments, as judged from those up to the one that holds this row."""
        seen = self.segment_of(row) + 1
        rows = self.starts[seen]
        unseen = self.sizes[seen:]
        return rows + max(len(unseen), round(rows * sum(unseen) / sum(self.sizes[:seen]))) if unseen else rows

    def row(self, number: int) -> Row:
        segment = self.segment_of(number)
        return self.corpora[segment].row(number - self.starts[segment])

    def chunks_of(self, number: int) -> int:
        segment = self.segment_of(number)
        return int(self.corpora[segment].chunks[number - self.starts[segment]])

    def report(self) -> dict[str, Any]:
        """Return what became of the data in the segments that have arrived, in the form of one corpus's report."""
        reports = [corpus.manifest["report"] for corpus in self.corpora]
        tokens = sum(corpus.tokens for corpus in self.corpora)
        room = sum(corpus.tokens / corpus.fullness for corpus in self.corpora)
        sizes = {"tokens": tokens, "rows": self.starts[-1], "fullness": tokens / room}
        return (_joined(reports) if len(reports) > 1 else reports[0]) | sizes

    def _take_next(self) -> None:
        assert self._arrivals, "only a run with generators lacks a segment that it needs"
        self.corpora.append(self._arrivals.take(len(self.corpora)))


def _joined(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """The median and the 95th percentile of the lengths are the medians of the segments' own."""
    joined = reports[0] | {name: sum(report[name] for report in reports) for name in _SUMMED}
    shortest, median, high, longest = np.array([report["lengths"] for report in reports]).T
    joined["lengths"] = [int(each) for each in (shortest.min(), np.median(median), np.median(high), longest.max())]
    for kind in ("skipped", "noted"):
        joined[kind] = [f"In segment {number}, {line}" for number, each in enumerate(reports) for line in each[kind]]
    sources: dict[str, Counter[str]] = defaultdict(Counter)
    for report in reports:
        for source in report["sources"]:
            sources[source["name"]].update({key: count for key, count in source.items() if key != "name"})
    joined["sources"] = [{"name": name, **counts} for name, counts in sources.items()]
    return joined
