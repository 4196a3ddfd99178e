"""The unit of work that both roles count in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dflash_ddp.core.records import Row


@dataclass(frozen=True)
class MicroBatch:
    """One use of a row's features, or of a chunk's."""

    place: int  # counts the training rows that the target reads, over the whole run; or the held-out rows
    row: int  # in the corpus, or among its held-out rows
    replayed_in: int = 0  # the step, where this is not the row's first use
    buffered: bool = False  # whether its drafter still holds the features from an earlier use
    held_out: bool = False
    chunk: int = 0
    chunks: int = 1  # of its row. They come one after another, between the same two ranks.

    def in_chunks(self, count: int) -> list["MicroBatch"]:
        """No drafter holds a long row for replay, so the target reads it at each use."""
        return [self] if count == 1 else [replace(self, buffered=False, chunk=n, chunks=count) for n in range(count)]


RowOf = Callable[[MicroBatch], Row]
