"""Which rank computes a micro-batch's features, and which trains on them. It has no bearing on what a run learns."""

from dataclasses import dataclass

from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.micro_batch import MicroBatch


@dataclass(frozen=True)
class Routing:
    """Round robin by place, so every use of a row goes to the drafter that holds it."""

    split: Split

    def sender(self, batch: MicroBatch) -> int:
        return self.split.senders[batch.place % len(self.split.senders)]

    def receiver(self, batch: MicroBatch) -> int:
        return batch.place % self.split.drafters

    def pairs(self) -> list[tuple[int, int]]:
        """Every sender and receiver that features ever pass between."""
        cycle = (MicroBatch(place, row=0) for place in range(len(self.split.senders) * self.split.drafters))
        return sorted({(self.sender(each), self.receiver(each)) for each in cycle}) if self.split.world > 1 else []
