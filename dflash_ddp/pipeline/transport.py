"""Features between ranks. Both ends of a link walk the schedule in order, so a transfer needs no tag or header."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.config.training import TrainSettings
from dflash_ddp.pipeline.context import Run
from dflash_ddp.pipeline.schedule import Parcel, rows_held
from dflash_ddp.ranks.groups import finish, settle
from dflash_ddp.ranks.topology import Split, compute_dtype
from dflash_ddp.target.capture import Target

RING = 2  # One buffer is filled or read while the other travels.


def feature_buffer(shape: tuple[int, int], device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=compute_dtype(device), device=device)


def drafter_buffers(train: TrainSettings, split: Split) -> int:
    """With replay: the rows that are held, and one for held-out rows to pass through."""
    return rows_held(train, split.drafters) + 1 if train.replay > 1 else min(RING, split.world)


class Outbox:
    """A target's ring. When it is full the target waits, which is all the back-pressure there is."""

    def __init__(self, run: Run) -> None:
        self.job, self.groups = run.job, run.groups
        self.buffers = deque(feature_buffer(run.feature_shape, run.job.device) for _ in range(RING))
        self.sends: deque[tuple[Parcel, dist.Work]] = deque()

    def free_buffer(self) -> Tensor:
        self.drain(leave=RING - 1)
        return self.buffers[0]

    def send(self, parcel: Parcel) -> None:
        """Start sending the buffer that `free_buffer` gave."""
        settle(self.job.device)  # So that a hung card shows as this rank's work, and not as a wait.
        work = dist.isend(self.buffers[0], parcel.receiver, self.groups.links[parcel.receiver])
        self.sends.append((parcel, cast(dist.Work, work)))
        self.buffers.rotate(-1)

    def drain(self, leave: int = 0) -> None:
        while len(self.sends) > leave:
            parcel, work = self.sends.popleft()
            self.job.watch.enter(f"sending row {parcel.place} to rank {parcel.receiver}", "waiting", parcel.place)
            finish(work, self.job.device)


class Source(ABC):
    """A drafter's buffers, and where their features come from."""

    def __init__(self, run: Run) -> None:
        self.run, self.job, self.waited_s = run, run.job, 0.0
        count = drafter_buffers(run.settings.train, run.job.split)
        self.buffers = [feature_buffer(run.feature_shape, run.job.device) for _ in range(count)]

    def buffer(self, parcel: Parcel) -> Tensor:
        replays = self.run.settings.train.replay > 1
        if replays and parcel.held_out:
            return self.buffers[-1]
        return self.buffers[parcel.place // self.job.split.drafters % (len(self.buffers) - replays)]

    @abstractmethod
    def features(self, parcels: Sequence[Parcel]) -> Iterator[Tensor]: ...

    def expect(self, parcels: Sequence[Parcel]) -> None:  # noqa: B027
        """These come next, and no all-reduce comes before them."""


class Inbox(Source):
    """Features from the wire."""

    receive: dist.Work | None = None

    def features(self, parcels: Sequence[Parcel]) -> Iterator[Tensor]:
        """The next row travels while this one is used, and none is pending after the last."""
        for i, parcel in enumerate(parcels):
            self.expect([parcel])
            settle(self.job.device)
            if self.receive:
                self.job.watch.enter(f"receiving row {parcel.place} from rank {parcel.sender}", "waiting", parcel.place)
                started = time.perf_counter()
                finish(self.receive, self.job.device)
                self.receive, self.waited_s = None, self.waited_s + time.perf_counter() - started
            self.expect([each for each in parcels[i + 1 : i + 2] if self.buffer(each) is not self.buffer(parcel)])
            yield self.buffer(parcel)

    def expect(self, parcels: Sequence[Parcel]) -> None:
        if parcels and (parcel := parcels[0]).sent and not self.receive:
            self.receive = dist.irecv(self.buffer(parcel), parcel.sender, self.run.groups.links[parcel.sender])


class OwnTarget(Source):
    """Features from the target in this process."""

    def __init__(self, run: Run, target: Target) -> None:
        super().__init__(run)
        self.target = target

    def features(self, parcels: Sequence[Parcel]) -> Iterator[Tensor]:
        for parcel in parcels:
            if parcel.sent:
                self.job.watch.enter(f"computing row {parcel.place}", "busy", parcel.place)
                self.target.features(self.run.row(parcel), self.buffer(parcel))
            yield self.buffer(parcel)
