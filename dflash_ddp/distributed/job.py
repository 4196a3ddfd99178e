"""Joining a job: a rank's place, its small messages to the other ranks, and how its failure is reported."""

import json
import socket
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import Stopped, UserError
from dflash_ddp.core.pretrained import keeping_tokenizers
from dflash_ddp.core.process_state import start_of_job
from dflash_ddp.distributed.health import ALL_RANKS
from dflash_ddp.distributed.store import agree_on_attempt, break_when_cut, connect, wait_for
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.distributed.watchdog import Watchdog


@dataclass
class Job:
    launch: Launch
    role: str
    to_save_memory: str  # what to tell a user whose rank runs out of it
    device: torch.device
    store: dist.Store  # Its keys belong to this attempt alone.
    lasting_store: dist.Store  # It outlives a restart by torchrun.
    watchdog: Watchdog
    node_of: list[int] = field(default_factory=lambda: [0])  # by rank
    hosts: list[str] = field(default_factory=lambda: [socket.gethostname()])  # by rank
    roles: Sequence[str] = ()  # by rank, where they differ
    started: float = field(default_factory=time.monotonic)

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def gpu_hours(self) -> float:
        """What this attempt has cost so far. Each rank counts as a GPU."""
        return self.launch.world * (time.monotonic() - self.started) / 3600

    @property
    def nodes(self) -> tuple[int, ...]:
        """The number of ranks on each node."""
        return tuple(Counter(self.node_of).values())

    @property
    def peers(self) -> list[int]:
        """The ranks that have this one's role on its node, itself among them."""
        here = (rank for rank, node in enumerate(self.node_of) if node == self.node_of[self.rank])
        return [rank for rank in here if not self.roles or self.roles[rank] == self.role]

    def assign(self, roles: Sequence[str]) -> None:
        """Set every rank's role. Roles depend on the nodes, which are known only once all ranks have met."""
        self.roles = roles
        self.role = roles[self.rank]
        self.watchdog.take_role(self.role)
        # Generators are always at work, which must not hide a stall among the ranks that train.
        is_beside_generators = "generator" in roles and self.role != "generator"
        training = tuple(rank for rank, role in enumerate(roles) if role != "generator")
        self.watchdog.usually_awaits = training if is_beside_generators else ALL_RANKS

    def at_first_attempt(self, topic: str, value: Any) -> Any:
        """Return the first value that was given for this topic since torchrun started, through any restarts."""
        return json.loads(self.lasting_store.compare_set(f"first/{topic}", "", json.dumps(value)))

    def broadcast(self, topic: str, value: Any, source: int = 0) -> Any:
        """Return the value that the `source` rank gave. The other ranks wait for it, and their values are ignored.

        Values travel as JSON through the store, so no GPU is involved. A topic serves for one meeting, and the watchdog
        reports a rank as "waiting for" it.
        """
        if self.rank == source:
            self.post(topic, value)
        return self._read(topic, [source])[0]

    def has_broadcast(self, topic: str, source: int = 0) -> bool:
        """Whether `broadcast` would return without waiting."""
        return self.store.check([f"{topic}/{source}"])

    def gather(self, topic: str, value: Any = None, among: Sequence[int] | None = None) -> list[Any]:
        """Wait until all ranks, or those `among`, have called this, and return the values that they gave."""
        self.post(topic, value)
        return self._read(topic, range(self.launch.world) if among is None else among)

    @contextmanager
    def after(self, first: int, topic: str) -> Iterator[None]:
        """The rank `first` runs the body at once, and every other rank runs it only when that one has finished."""
        if self.rank != first:
            self._read(topic, [first])
        yield
        self.post(topic)

    def post(self, topic: str, value: Any = None) -> None:
        """Give this rank's value to a `broadcast` or a `gather`, without waiting for the other ranks."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def _read(self, topic: str, ranks: Sequence[int]) -> list[Any]:
        """Return what these ranks posted, once they all have."""
        self.watchdog.enter(f"waiting for {topic}", "waiting", awaits=ALL_RANKS)
        values = [json.loads(wait_for(self.store, f"{topic}/{rank}")) for rank in ranks]
        # If the rank still counted as waiting, the watchdog would take any long work that follows for a stalled link.
        self.watchdog.enter(f"going on after {topic}", "slow")
        return values


@contextmanager
def join(settings: Settings, launch: Launch, role: str, to_save_memory: str, owns_process: bool) -> Iterator[Job]:
    """Join the job. Whatever is raised inside, on any rank, ends all ranks with one message.

    A job that does not own its process, as under the Python API, has one rank, leaves signals alone, and ends only by
    raising.
    """
    assert owns_process or launch.world == 1
    started = start_of_job(owns_process)
    job = _connect(settings, launch, role, to_save_memory)
    job.started = started
    with job.watchdog.guarding() if owns_process else nullcontext(), keeping_tokenizers():
        try:
            if launch.world > 1:
                _meet(job, settings.distributed.share_gpu)
            yield job
            if launch.world > 1:
                _leave_together(job)
        except Exception as error:
            if isinstance(error, Stopped) and owns_process:
                job.watchdog.end(error.exit_code, str(error), for_good=True)
            explained = _explain(job, error)
            if launch.world > 1:
                _end_all_ranks(job, error, explained)
            if explained is None or explained is error:
                raise
            raise explained from error


def _connect(settings: Settings, launch: Launch, role: str, to_save_memory: str) -> Job:
    timeout_s = settings.distributed.timeout_s
    device = claim_device(settings, launch)
    store = connect(launch)
    attempt = agree_on_attempt(store, launch, max(timeout_s, 300))  # Importing torch from a network disk takes minutes.
    watchdogs_store = store.clone()  # type: ignore[attr-defined]
    if launch.world > 1:
        watchdogs_store.set_timeout(timedelta(seconds=max(timeout_s, 20)))
        break_when_cut(max(timeout_s, 20))
    watchdog = Watchdog(dist.PrefixStore(attempt, watchdogs_store), launch, role, settings.distributed)
    return Job(launch, role, to_save_memory, device, dist.PrefixStore(attempt, store), store, watchdog)


def _explain(job: Job, error: Exception) -> UserError | None:
    """Return the error in words for the user, or None if it needs its traceback."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return UserError(f"{job.watchdog.describe()} ran out of memory (OOM). {job.to_save_memory}.")
    return error if isinstance(error, UserError) else None


def _end_all_ranks(job: Job, error: Exception, explained: UserError | None) -> NoReturn:
    if explained:
        job.watchdog.end(1, f"Error: {explained}", for_good=explained.would_recur)
    if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
        job.watchdog.await_cause()
    job.watchdog.end(1, f"Error: {job.watchdog.describe()} failed.\n{traceback.format_exc()}")


def _meet(job: Job, may_share_gpu: bool) -> None:
    """Learn where all ranks are. Ranks that landed on one GPU by mistake would run slowly, or run out of memory."""
    job.watchdog.enter("starting its device", "slow")
    gpu = str(torch.cuda.get_device_properties(0).uuid) if job.device.type == "cuda" else None
    ranks = job.gather("the devices", {"gpu": gpu, "node": job.launch.node, "host": socket.gethostname()})
    job.node_of = [rank["node"] for rank in ranks]
    job.hosts = [rank["host"] for rank in ranks]
    gpus = [rank["gpu"] for rank in ranks]
    if any(gpus) and not all(gpus):
        raise UserError(f"Rank {gpus.index(None)} has no GPU while others do; fix its node, or set device=cpu.")
    if gpu and not may_share_gpu and gpus.index(gpu) != job.rank:
        raise UserError(f"Ranks {gpus.index(gpu)} and {job.rank} are on the same GPU; check CUDA_VISIBLE_DEVICES.")


def _leave_together(job: Job) -> None:
    job.gather("the other ranks to finish")
    if dist.is_initialized():
        job.watchdog.enter("closing its links", "busy")
        dist.destroy_process_group()
    job.gather("the other ranks to close their links")
