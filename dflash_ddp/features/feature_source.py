"""What a drafter's loop needs of whatever supplies its features; and the simplest such thing."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.watchdog import Watchdog
from dflash_ddp.features.micro_batch import MicroBatch, RowOf
from dflash_ddp.target.prefill import Target


class SourceFailed(UserError):
    """No more features will come, but every rank is still well, so the run can save."""


class FeatureSource(Protocol):
    """Fills a buffer with a micro-batch's features. One is under way at a time, in the order of the schedule."""

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        """Begin, if that can be done in the background. The buffer is free once the work queued so far is done."""

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        """Work queued after this sees the features. Returns the seconds for which this rank stood idle."""


@dataclass(frozen=True)
class OwnTarget:
    """The target in this process."""

    target: Target
    row_of: RowOf
    watchdog: Watchdog

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        pass

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        self.watchdog.enter(f"computing row {batch.place}", "busy", batch.place)
        self.target.features(self.row_of(batch), buffer)
        return 0.0
