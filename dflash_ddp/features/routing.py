"""Which rank computes a micro-batch's features, and which trains on them. It has no bearing on what a run learns."""

import math
from collections import Counter
from dataclasses import dataclass

from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.micro_batch import MicroBatch


@dataclass(frozen=True)
class Routing:
    """Drafters take turns by place, so every use of a row goes to the one that holds it.

    Lay the drafters along a line, and the targets along one of the same length: each drafter is fed by the targets
    that lie across from it, in proportion to their overlap. That needs few links, and none between equal nodes.
    """

    split: Split

    def sender(self, batch: MicroBatch) -> int:
        turn, drafter = divmod(batch.place, self.split.drafters)
        common = math.gcd(len(self.split.senders), self.split.drafters)
        drafter_length, target_length = len(self.split.senders) // common, self.split.drafters // common
        # Strides of one target's length visit every point, and come to each target at even intervals.
        point = drafter * drafter_length + turn * target_length % drafter_length
        return self.split.senders[point // target_length]

    def receiver(self, batch: MicroBatch) -> int:
        return self.split.drafter_ranks[batch.place % self.split.drafters]

    def pairs(self) -> list[tuple[int, int]]:
        """Every sender and receiver that features ever pass between."""
        cycle = (MicroBatch(place, row=0) for place in range(len(self.split.senders) * self.split.drafters))
        return sorted({(self.sender(each), self.receiver(each)) for each in cycle}) if self.split.world > 1 else []

    def most_links(self) -> tuple[int, int]:
        """That a target has, and that a drafter has."""
        senders, receivers = (Counter(pair[end] for pair in self.pairs()) for end in (0, 1))
        return max(senders.values(), default=0), max(receivers.values(), default=0)

    def crosses_nodes(self) -> bool:
        return any(self.split.node_of(sender) != self.split.node_of(receiver) for sender, receiver in self.pairs())
