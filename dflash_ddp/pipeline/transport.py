"""Features between ranks. Both ends of a link walk the schedule in order, so a transfer needs no tag or header."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.pipeline.schedule import Parcel
from dflash_ddp.ranks.groups import Groups, finish, settle
from dflash_ddp.ranks.job import Job
from dflash_ddp.ranks.topology import compute_dtype

RING = 2  # One buffer is filled or read while the other travels.


def feature_buffer(shape: tuple[int, int], device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=compute_dtype(device), device=device)


class Outbox:
    """A target's ring. When it is full the target waits, which is all the back-pressure there is."""

    def __init__(self, job: Job, groups: Groups, shape: tuple[int, int]) -> None:
        self.job, self.groups = job, groups
        self.buffers = deque(feature_buffer(shape, job.device) for _ in range(RING))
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


class Inbox:
    """A drafter's ring."""

    def __init__(self, job: Job, groups: Groups, shape: tuple[int, int]) -> None:
        self.job, self.groups = job, groups
        self.buffers = [feature_buffer(shape, job.device) for _ in range(RING)]
        self.waited_s = 0.0

    def features(self, parcels: Sequence[Parcel]) -> Iterator[Tensor]:
        """One step's rows. The next one travels while this one is used, and none is pending after the last."""
        receives = deque(self._post(parcel, 0) for parcel in parcels[:1])
        for i, parcel in enumerate(parcels):
            settle(self.job.device)
            self.job.watch.enter(f"receiving row {parcel.place} from rank {parcel.sender}", "waiting", parcel.place)
            started = time.perf_counter()
            finish(receives.popleft(), self.job.device)
            self.waited_s += time.perf_counter() - started
            receives.extend(self._post(following, i + 1) for following in parcels[i + 1 : i + 2])
            yield self.buffers[i % RING]

    def _post(self, parcel: Parcel, turn: int) -> dist.Work:
        return cast(dist.Work, dist.irecv(self.buffers[turn % RING], parcel.sender, self.groups.links[parcel.sender]))
