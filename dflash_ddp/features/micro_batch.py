"""The unit of work that both roles count in."""

from collections.abc import Callable
from dataclasses import dataclass

from dflash_ddp.core.row import Row


@dataclass(frozen=True)
class MicroBatch:
    """One use of a row's features."""

    place: int  # counts the training rows that the target reads, over the whole run; or the held-out rows
    row: int  # in the corpus, or among its held-out rows
    replayed_in: int = 0  # the step, where this is not the row's first use
    buffered: bool = False  # whether its drafter still holds the features from an earlier use
    held_out: bool = False


RowOf = Callable[[MicroBatch], Row]
