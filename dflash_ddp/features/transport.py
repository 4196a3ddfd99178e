"""The way of a row's features from a target rank to a drafter rank.

A target rank fills a buffer of its `Sender`. On the drafter rank, `TargetRanks` receives it into a buffer of the
`FeatureRing`. Both ends walk the schedule in order, so a transfer needs no header. Any other `FeatureSource` can take
the place of `TargetRanks`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import torch.distributed as dist
from torch import Tensor

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.groups import finish
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.distributed.watchdog import Watchdog
from dflash_ddp.features.routing import MicroBatch, Routing, RowOf
from dflash_ddp.target.prefill import Target

RING = 2  # One buffer is filled or read while the other travels.

Links = Mapping[int, dist.ProcessGroup]  # The key is the rank at the other end.


class Sender:
    """A target rank's ring of buffers. When it is full the rank waits, which is all the back-pressure there is."""

    def __init__(
        self, job: Job, links: Links, routing: Routing, new_buffer: Callable[[], Tensor], train: TrainSettings
    ) -> None:
        self._job = job
        self._links = links
        self._routing = routing
        self._buffers = deque(new_buffer() for _ in range(target_buffers(train, routing.split)))
        self._sends: deque[tuple[MicroBatch, dist.Work]] = deque()

    def free_buffer(self) -> Tensor:
        """Waits until a buffer may be filled, and returns it."""
        self.drain(leave=len(self._buffers) - 1)
        return self._buffers[0]

    def send(self, batch: MicroBatch) -> None:
        """Starts to send the buffer that `free_buffer` gave."""
        synchronize(self._job.device)  # A hung GPU then shows as this rank's work, and not as a wait for another.
        receiver = self._routing.receiver(batch)
        work = cast(dist.Work, dist.isend(self._buffers[0], receiver, self._links[receiver]))
        self._sends.append((batch, work))
        self._buffers.rotate(-1)

    def drain(self, leave: int = 0) -> None:
        """Waits until at most `leave` sends are under way."""
        while len(self._sends) > leave:
            batch, work = self._sends.popleft()
            phase = f"sending row {batch.place} to rank {self._routing.receiver(batch)}"
            self._job.watchdog.enter(phase, "waiting", batch.place)
            finish(work, self._job.device)


class SourceFailed(UserError):
    """No more features will come, but every rank is still well, so the run can save."""


class FeatureSource(Protocol):
    """Fills a buffer with a micro-batch's features. One is under way at a time, in the order of the schedule."""

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        """Begins, if that can be done in the background. The buffer is free once the work queued so far is done."""

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        """Returns the seconds for which this rank stood idle. Work that is queued after this sees the features."""


class TargetRanks:
    """The feature source that receives what the target ranks send."""

    _receive: dist.Work

    def __init__(self, job: Job, links: Links, routing: Routing) -> None:
        self._job = job
        self._links = links
        self._routing = routing

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        sender = self._routing.sender(batch)
        self._receive = cast(dist.Work, dist.irecv(buffer, sender, self._links[sender]))

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        synchronize(self._job.device)  # The previous row's work must not count as waiting.
        phase = f"receiving row {batch.place} from rank {self._routing.sender(batch)}"
        self._job.watchdog.enter(phase, "waiting", batch.place)
        started = time.perf_counter()
        finish(self._receive, self._job.device)
        return time.perf_counter() - started


def compute_row(watchdog: Watchdog, target: Target, row_of: RowOf, batch: MicroBatch, buffer: Tensor) -> None:
    phase = f"computing row {batch.place}"
    watchdog.enter(phase, "busy", batch.place)
    row = row_of(batch)
    watchdog.enter(phase, "busy", batch.place)  # Looking ahead for images may have entered the wait for a segment.
    target.features(row, buffer)


@dataclass(frozen=True)
class OwnTarget:
    """The feature source that runs the target in the drafter's own process."""

    target: Target
    row_of: RowOf
    watchdog: Watchdog

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        pass

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        compute_row(self.watchdog, self.target, self.row_of, batch, buffer)
        return 0.0


class FeatureRing:
    """A drafter rank's buffers. They add prefetching and replay to any feature source."""

    def __init__(
        self, source: FeatureSource, new_buffer: Callable[[], Tensor], train: TrainSettings, split: Split
    ) -> None:
        self.buffers = [new_buffer() for _ in range(drafter_buffers(train, split))]
        self.waited_s = 0.0  # This is the total since the start.
        self.failure: str | None = None  # Once the source has failed, all features are NaN, and the learner skips them.
        self._source = source
        self._drafters = split.drafters
        self._replays = train.replay > 1
        self._under_way = False

    def features(self, batches: Sequence[MicroBatch]) -> Iterator[Tensor]:
        """Yields each batch's features, and fetches the next ones meanwhile. None are under way after the last."""
        for index, batch in enumerate(batches):
            self.prefetch(batch)
            if not batch.buffered:
                self._finish(batch)
            if index + 1 < len(batches) and self._buffer(batches[index + 1]) is not self._buffer(batch):
                self.prefetch(batches[index + 1])
            yield self._buffer(batch)

    def prefetch(self, batch: MicroBatch) -> None:
        """Starts to fetch `batch`. It must be the next one, and no all-reduce may come before it is used."""
        if not (batch.buffered or self._under_way or self.failure):
            self._source.start(batch, self._buffer(batch))
            self._under_way = True

    def _finish(self, batch: MicroBatch) -> None:
        if not self.failure:
            try:
                self.waited_s += self._source.finish(batch, self._buffer(batch))
            except SourceFailed as error:
                self.failure = str(error)
        if self.failure:
            self._buffer(batch).fill_(math.nan)
        self._under_way = False

    def _buffer(self, batch: MicroBatch) -> Tensor:
        turn = batch.place // self._drafters + batch.chunk
        if not self._replays:
            return self.buffers[turn % len(self.buffers)]
        if batch.held_out or batch.chunks > 1:  # These are never replayed, so they pass through the last buffer.
            return self.buffers[-1]
        return self.buffers[turn % (len(self.buffers) - 1)]


def target_buffers(train: TrainSettings, split: Split) -> int:
    """Returns how many feature buffers a target rank has: one for each row that it owes at once, and one to fill.

    With replay, the drafter ranks take a whole batch in one step, and nothing in the next few.
    """
    if split.target_gpus > 1:  # Such a replica sends each row before it starts the next.
        return 1
    at_once = train.rows_per_step if train.replay > 1 else min(train.rows_per_step, split.drafters)
    return math.ceil(at_once / len(split.senders)) + 1


def drafter_buffers(train: TrainSettings, split: Split) -> int:
    """Returns how many feature buffers a drafter rank has.

    With replay it holds each row between its uses, and has one more buffer for held-out and long rows.
    """
    if train.replay == 1:
        return 1 if split.has_both_roles else RING
    steps_held = (train.replay - 1) * train.replay_lag + 1
    return math.ceil(steps_held * train.rows_per_step / split.drafters) + 1
