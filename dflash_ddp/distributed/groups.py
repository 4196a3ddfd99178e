"""The process groups, and the check that data really crosses each link."""

import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.store import BACKSTOP
from dflash_ddp.distributed.topology import Split

Pair = tuple[int, int]  # The sender's rank and the receiver's rank.


@dataclass(frozen=True)
class Groups:
    """The groups that this rank belongs to. Each link has its own, so that one link's wait never holds up another."""

    backend: str
    links: dict[int, dist.ProcessGroup]  # They are keyed by the rank at the other end.
    drafters: dist.ProcessGroup | None  # It is None unless this rank is one of several drafter ranks.
    replica: dist.ProcessGroup | None  # It is None unless this rank holds part of a tensor-parallel target.


class Speeds(NamedTuple):
    """Measured bandwidths, in GB/s."""

    links: dict[Pair, float]
    all_reduce: float | None  # It counts the bytes of the tensor that is summed.


def connect_ranks(job: Job) -> str:
    """Start torch's backend if that has not been done, and return its name. Every rank must call this."""
    if job.launch.world == 1:
        return "none"
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    job.watchdog.enter("connecting to the other ranks", "waiting")
    if dist.is_initialized():
        return backend
    if backend == "gloo" and len(set(job.hosts)) > 1 and "GLOO_SOCKET_IFNAME" not in os.environ and hides_its_address():
        raise UserError(
            f"The name of node {job.launch.node}, {socket.gethostname()}, does not resolve there to an address that "
            "other nodes can reach. Set GLOO_SOCKET_IFNAME to its network interface, or correct /etc/hosts."
        )
    # Nothing is ever sent over the group of all ranks. NCCL then connects nothing for it; gloo connects every pair.
    store = dist.PrefixStore("groups", job.store)
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.launch.world, timeout=BACKSTOP)
    return backend


def make_groups(job: Job, split: Split, pairs: Sequence[Pair] = ()) -> Groups:
    """Create the groups of the drafter ranks, of each replica and of each link. Every rank must call this."""
    backend = connect_ranks(job)

    def new_group(ranks: Sequence[int]) -> dist.ProcessGroup | None:
        """Every rank creates every group in the same order, and keeps only those that it belongs to."""
        if len(ranks) < 2:
            return None
        group = dist.new_group(list(ranks), backend=backend, timeout=BACKSTOP)
        return group if job.rank in ranks else None

    drafters = new_group(split.drafter_ranks)
    replica = None
    for first in split.replicas:
        group = new_group(split.replica_of(first))
        if group:
            replica = group
    links = {}
    for sender, receiver in pairs:
        group = new_group([sender, receiver])
        if group:
            peer = receiver if job.rank == sender else sender
            links[peer] = group
    return Groups(backend, links, drafters, replica)


def watch_collectives(job: Job, decoder: nn.Module, replica: dist.ProcessGroup | None) -> None:
    """Let the watchdog time each pass of a tensor-parallel target, since even the slowest phase must not hang in it."""
    if replica is None:
        return
    ranks = dist.get_process_group_ranks(replica)
    forward = decoder.forward

    @wraps(forward)
    def watched(*arguments: Any, **options: Any) -> Any:
        with job.watchdog.in_collectives(ranks):
            output = forward(*arguments, **options)
            synchronize(job.device)
        return output

    decoder.forward = watched  # type: ignore[method-assign]


def hides_its_address() -> bool:
    """Whether this machine's own name resolves to its loopback address, as on Debian and Ubuntu, or to nothing."""
    try:
        *_, socket_address = socket.getaddrinfo(socket.gethostname(), None)[0]
    except socket.gaierror:
        return True
    return ipaddress.ip_address(socket_address[0]).is_loopback


def finish(work: dist.Work, device: torch.device) -> None:
    """Block until a transfer has ended. NCCL's wait() only orders streams, so the host then waits for its stream."""
    work.wait()
    synchronize(device)


def check_links(job: Job, groups: Groups, pairs: Sequence[Pair], row_bytes: int) -> Speeds:
    """Pass a test pattern over each link in turn, and then all-reduce it in each replica and among the drafter ranks.

    Every rank must call this, before it allocates anything large.
    """
    pattern = torch.arange(min(row_bytes, 2**28) // 4, dtype=torch.int32, device=job.device)
    speeds = {}  # They are keyed by the rank at the other end.
    for index, (sender, receiver) in enumerate(pairs):
        if job.rank not in (sender, receiver):
            continue
        # The watchdog blames a stall on the lowest row. Rising rows below zero make that the first link still waiting.
        row = index - len(pairs) - 2
        job.watchdog.enter(f"checking the link from rank {sender} to rank {receiver}", "waiting", row)
        peer = receiver if job.rank == sender else sender
        speeds[peer] = _check_link(job, sender, receiver, groups.links[peer], pattern)
    if groups.replica:
        job.watchdog.enter("checking the target's all-reduce", "waiting", -2)
        _check_all_reduce(job, "target's", groups.replica, pattern)
    all_reduce_speed = None
    if groups.drafters:
        job.watchdog.enter("checking the drafters' all-reduce", "waiting", -1)
        all_reduce_speed = _check_all_reduce(job, "drafters'", groups.drafters, pattern)
    job.watchdog.enter("checking links", "busy", 0)
    reports = job.gather("the link check", {"links": speeds, "all_reduce": all_reduce_speed})
    # The reports have passed through JSON, which turns their keys into text.
    links = {(sender, receiver): reports[receiver]["links"][str(sender)] for sender, receiver in pairs}
    return Speeds(links, reports[0]["all_reduce"])


def _check_link(job: Job, sender: int, receiver: int, group: dist.ProcessGroup, pattern: Tensor) -> float:
    data = pattern if job.rank == sender else torch.zeros_like(pattern)
    for _ in range(2):  # Only the second transfer is timed, since the first also sets up the connection.
        started = time.perf_counter()
        work = dist.isend(data, receiver, group) if job.rank == sender else dist.irecv(data, sender, group)
        finish(work, job.device)  # type: ignore[arg-type]
    speed = _gigabytes_per_second(pattern, started)
    if not torch.equal(data, pattern):
        raise UserError(f"Data from rank {sender} reached rank {receiver} damaged. Try NCCL_P2P_DISABLE=1.")
    return speed


def _check_all_reduce(job: Job, whose: str, group: dist.ProcessGroup, pattern: Tensor) -> float:
    for _ in range(2):
        total = pattern.clone()
        started = time.perf_counter()
        finish(dist.all_reduce(total, group=group, async_op=True), job.device)
    speed = _gigabytes_per_second(pattern, started)
    if not torch.equal(total, pattern * group.size()):
        raise UserError(f"The {whose} all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1.")
    return speed


def _gigabytes_per_second(data: Tensor, started: float) -> float:
    return data.nbytes / (time.perf_counter() - started) / 1e9
