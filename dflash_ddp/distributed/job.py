"""The one distributed start-up: a rank's place, its small messages to the others, and how its failure is told."""

import json
import socket
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import Stopped, UserError
from dflash_ddp.distributed.store import agree_on_attempt, break_when_cut, connect
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.distributed.watchdog import Watchdog


@dataclass
class Job:
    launch: Launch
    role: str
    to_save_memory: str  # what to tell a user whose rank runs out of it
    device: torch.device
    store: dist.Store  # this attempt's
    lasting_store: dist.Store  # It outlives a restart by torchrun.
    watchdog: Watchdog
    node_of: list[int] = field(default_factory=lambda: [0])  # by rank
    hosts: list[str] = field(default_factory=lambda: [socket.gethostname()])  # by rank
    roles: Sequence[str] = ()  # by rank, where they differ

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def nodes(self) -> tuple[int, ...]:
        """How many ranks each has."""
        return tuple(Counter(self.node_of).values())

    @property
    def peers(self) -> list[int]:
        """The ranks that have this one's role on its node, itself among them."""
        here = (rank for rank, node in enumerate(self.node_of) if node == self.node_of[self.rank])
        return [rank for rank in here if not self.roles or self.roles[rank] == self.role]

    def assign(self, roles: Sequence[str]) -> None:
        """For roles that depend on the nodes, which are known only once all ranks have met."""
        self.roles, self.role = roles, roles[self.rank]
        self.watchdog.take_role(self.role)

    def at_first_attempt(self, topic: str, value: Any) -> Any:
        """The value that this was given first since torchrun started."""
        return json.loads(self.lasting_store.compare_set(f"first/{topic}", "", json.dumps(value)))

    def post(self, topic: str, value: Any = None) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def read(self, topic: str, ranks: Sequence[int]) -> list[Any]:
        """What these ranks posted, once they all have."""
        self.watchdog.enter(f"waiting for {topic}", "waiting")
        return [json.loads(self.store.get(f"{topic}/{rank}")) for rank in ranks]

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """A barrier of all ranks, which also tells each what the others brought."""
        self.post(topic, value)
        return self.read(topic, range(self.launch.world))


@contextmanager
def join(settings: Settings, launch: Launch, role: str, to_save_memory: str, owns_process: bool) -> Iterator[Job]:
    """Whatever is raised inside, on any rank, ends all ranks with one message.

    Unless it `owns_process`, a job has one rank, leaves signals alone, and ends only by raising.
    """
    assert owns_process or launch.world == 1
    device, store, timeout_s = claim_device(settings, launch), connect(launch), settings.distributed.timeout_s
    patience_s = max(timeout_s, 300)  # Importing torch from a cold network disk takes minutes.
    attempt = agree_on_attempt(store, launch, patience_s)
    own_connection = store.clone()  # type: ignore[attr-defined]
    if launch.world > 1:
        own_connection.set_timeout(timedelta(seconds=max(timeout_s, 20)))
        break_when_cut(max(timeout_s, 20))
    watchdog = Watchdog(dist.PrefixStore(attempt, own_connection), launch, role, settings.distributed)
    job = Job(launch, role, to_save_memory, device, dist.PrefixStore(attempt, store), store, watchdog)
    with watchdog.guarding() if owns_process else nullcontext():
        try:
            if launch.world > 1:
                _meet(job, settings.distributed.share_gpu)
            yield job
            if launch.world > 1:
                _leave_together(job)
        except Exception as error:
            known = error if isinstance(error, UserError) else None
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                known = UserError(f"{watchdog.describe()} ran out of memory (OOM). {job.to_save_memory}.")
            if isinstance(error, Stopped) and owns_process:
                watchdog.end(error.exit_code, str(error), for_good=True)
            if launch.world == 1:
                if known is None or known is error:
                    raise
                raise known from error
            if known is None and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                watchdog.await_cause()
            cause = known or f"{watchdog.describe()} failed.\n{traceback.format_exc()}"
            watchdog.end(1, f"Error: {cause}", for_good=known is not None and known.would_recur)


def _meet(job: Job, may_share: bool) -> None:
    """Learn where all ranks are. Ranks that landed on one GPU by mistake would run slowly, or out of memory."""
    job.watchdog.enter("starting its device", "slow")
    own = str(torch.cuda.get_device_properties(0).uuid) if job.device.type == "cuda" else None
    found = job.gather("the devices", [own, job.launch.node, socket.gethostname()])
    gpus, job.node_of, job.hosts = map(list, zip(*found, strict=True))
    if any(gpus) and not all(gpus):
        raise UserError(f"Rank {gpus.index(None)} has no GPU while others do; fix its node, or set device=cpu.")
    if own and not may_share and gpus.index(own) != job.rank:
        raise UserError(f"Ranks {gpus.index(own)} and {job.rank} are on the same GPU; check CUDA_VISIBLE_DEVICES.")


def _leave_together(job: Job) -> None:
    job.gather("the other ranks to finish")
    if dist.is_initialized():
        job.watchdog.enter("closing its links", "busy")
        dist.destroy_process_group()
    job.gather("the other ranks to close their links")
