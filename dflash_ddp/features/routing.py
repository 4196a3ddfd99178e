"""Micro-batches, and which ranks compute and train on each. The routing has no bearing on what a run learns."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from dflash_ddp.core.records import Row
from dflash_ddp.distributed.topology import Split


@dataclass(frozen=True)
class MicroBatch:
    """One use of the features of a row, or of one chunk of a long row."""

    place: int  # This counts the training rows that the target reads over the whole run, or else the held-out rows.
    row: int  # This is the row's index in the corpus, or among its held-out rows.
    replayed_in: int = 0  # If this is not the row's first use, it is the step of this use.
    buffered: bool = False  # This is true if the drafter rank still holds the features from an earlier use.
    held_out: bool = False
    chunk: int = 0
    chunks: int = 1  # A row's chunks come one after another, between the same two ranks.

    def in_chunks(self, count: int) -> list["MicroBatch"]:
        """Splits it into `count` chunks. No drafter rank holds a long row for replay, so no chunk is buffered."""
        if count == 1:
            return [self]
        return [replace(self, buffered=False, chunk=chunk, chunks=count) for chunk in range(count)]


RowOf = Callable[[MicroBatch], Row]


@dataclass(frozen=True)
class Routing:
    """Says which target rank sends a micro-batch's features, and which drafter rank receives them.

    The drafter ranks take turns by place, so every use of a row goes to the rank that holds it.

    Lay the drafter ranks along a line, and the target ranks along another of the same length. Each drafter rank is fed
    by the target ranks that lie across from it, in proportion to their overlap. That needs few links, and none between
    nodes that are alike.
    """

    split: Split

    def sender(self, batch: MicroBatch) -> int:
        """If all ranks have both roles, the two lines are the same, and each rank feeds itself."""
        turn, drafter = divmod(batch.place, self.split.drafters)
        common = math.gcd(len(self.split.senders), self.split.drafters)
        drafter_length = len(self.split.senders) // common
        target_length = self.split.drafters // common
        # Strides of one target's length visit every point, and come to each target at even intervals.
        point = drafter * drafter_length + turn * target_length % drafter_length
        return self.split.senders[point // target_length]

    def receiver(self, batch: MicroBatch) -> int:
        return self.split.drafter_ranks[batch.place % self.split.drafters]

    def pairs(self) -> list[tuple[int, int]]:
        """Returns every sender and receiver that features ever pass between."""
        if self.split.has_both_roles:
            return []
        cycle = (MicroBatch(place, row=0) for place in range(len(self.split.senders) * self.split.drafters))
        return sorted({(self.sender(batch), self.receiver(batch)) for batch in cycle})

    def most_links(self) -> tuple[int, int]:
        """Returns the most links that any target rank has, and the most that any drafter rank has."""
        pairs = self.pairs()
        senders = Counter(sender for sender, _ in pairs)
        receivers = Counter(receiver for _, receiver in pairs)
        return max(senders.values(), default=0), max(receivers.values(), default=0)

    def crosses_nodes(self) -> bool:
        return any(self.split.node_of(sender) != self.split.node_of(receiver) for sender, receiver in self.pairs())
