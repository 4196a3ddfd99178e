"""Features between ranks, point to point. Both ends walk the schedule in order, so a transfer needs no header."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import cast

import torch.distributed as dist
from torch import Tensor

from dflash_ddp.core.devices import synchronize
from dflash_ddp.distributed.groups import finish
from dflash_ddp.distributed.job import Job
from dflash_ddp.features.micro_batch import MicroBatch
from dflash_ddp.features.ring import RING
from dflash_ddp.features.routing import Routing

Links = Mapping[int, dist.ProcessGroup]  # by the rank at the other end


class Sender:
    """A target's ring. When it is full the target waits, which is all the back-pressure there is."""

    def __init__(self, job: Job, links: Links, routing: Routing, new_buffer: Callable[[], Tensor]) -> None:
        self._job, self._links, self._routing = job, links, routing
        self._buffers = deque(new_buffer() for _ in range(RING))
        self._sends: deque[tuple[MicroBatch, dist.Work]] = deque()

    def free_buffer(self) -> Tensor:
        self.drain(leave=RING - 1)
        return self._buffers[0]

    def send(self, batch: MicroBatch) -> None:
        """Start sending the buffer that `free_buffer` gave."""
        synchronize(self._job.device)  # So that a hung GPU shows as this rank's work, and not as a wait.
        receiver = self._routing.receiver(batch)
        self._sends.append((batch, cast(dist.Work, dist.isend(self._buffers[0], receiver, self._links[receiver]))))
        self._buffers.rotate(-1)

    def drain(self, leave: int = 0) -> None:
        while len(self._sends) > leave:
            batch, work = self._sends.popleft()
            phase = f"sending row {batch.place} to rank {self._routing.receiver(batch)}"
            self._job.watchdog.enter(phase, "waiting", batch.place)
            finish(work, self._job.device)


class TargetRanks:
    """The feature source at the other end."""

    _receive: dist.Work

    def __init__(self, job: Job, links: Links, routing: Routing) -> None:
        self._job, self._links, self._routing = job, links, routing

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        sender = self._routing.sender(batch)
        self._receive = cast(dist.Work, dist.irecv(buffer, sender, self._links[sender]))

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        synchronize(self._job.device)  # The last row's work is no wait.
        phase = f"receiving row {batch.place} from rank {self._routing.sender(batch)}"
        self._job.watchdog.enter(phase, "waiting", batch.place)
        started = time.perf_counter()
        finish(self._receive, self._job.device)
        return time.perf_counter() - started
