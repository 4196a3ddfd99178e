"""The process groups, and the check that data really crosses each link."""

import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.store import BACKSTOP
from dflash_ddp.distributed.topology import Split

Pair = tuple[int, int]  # sender, receiver


@dataclass(frozen=True)
class Groups:
    """Those that this rank belongs to. Each pair has its own, so that one pair's wait never holds up another's."""

    backend: str
    links: dict[int, dist.ProcessGroup]  # by the rank at the other end
    drafters: dist.ProcessGroup | None  # None for a lone drafter
    replica: dist.ProcessGroup | None  # None for a target on one rank


class Speeds(NamedTuple):
    """In GB/s."""

    links: dict[Pair, float]
    all_reduce: float | None  # of what is summed


def finish(work: dist.Work, device: torch.device) -> None:
    """NCCL's wait() only orders streams, so the host must then wait for its stream."""
    work.wait()
    synchronize(device)


def hides_its_address() -> bool:
    """Whether this machine's own name leads to its loopback, as on Debian and Ubuntu, or nowhere."""
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except socket.gaierror:
        return True


def make_groups(job: Job, split: Split, pairs: Sequence[Pair] = ()) -> Groups:
    if job.launch.world == 1:
        return Groups("none", {}, None, None)
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    job.watchdog.enter("connecting to the other ranks", "waiting")
    if backend == "gloo" and len(set(job.hosts)) > 1 and "GLOO_SOCKET_IFNAME" not in os.environ and hides_its_address():
        raise UserError(
            f"The name of node {job.launch.node}, {socket.gethostname()}, does not resolve there to an address that "
            "other nodes can reach. Set GLOO_SOCKET_IFNAME to its network interface, or correct /etc/hosts."
        )
    # Nothing is ever sent to all ranks. NCCL then connects nothing, whereas gloo would connect every pair.
    store = dist.PrefixStore("groups", job.store)
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=split.world, timeout=BACKSTOP)

    def group_of(ranks: Sequence[int]) -> dist.ProcessGroup | None:
        # Every rank makes every group, in the same order.
        group = dist.new_group(list(ranks), backend=backend, timeout=BACKSTOP) if len(ranks) > 1 else None
        return group if job.rank in ranks else None

    drafters = group_of(split.drafter_ranks)
    replicas = [group for sender in split.senders if (group := group_of(split.replica_of(sender)))]
    links = {}
    for sender, receiver in pairs:
        if group := group_of([sender, receiver]):
            links[receiver if job.rank == sender else sender] = group
    return Groups(backend, links, drafters, replicas[0] if replicas else None)


def check_links(job: Job, split: Split, groups: Groups, pairs: Sequence[Pair], row_bytes: int) -> Speeds:
    """Pass a pattern over each link in turn, then reduce among the drafters, before anything large is allocated."""
    pattern = torch.arange(min(row_bytes, 2**28) // 4, dtype=torch.int32, device=job.device)
    rates, reduced = {}, None
    for place, (sender, receiver) in enumerate(pairs):
        if job.rank not in (sender, receiver):
            continue
        # Rows below zero, so that the watchdog blames a stall on the first pair that is still waiting.
        job.watchdog.enter(
            f"checking the link from rank {sender} to rank {receiver}", "waiting", place - len(pairs) - 1
        )
        passed = pattern if job.rank == sender else torch.zeros_like(pattern)
        transfer, peer = (dist.isend, receiver) if job.rank == sender else (dist.irecv, sender)
        for _ in range(2):  # The first transfer also sets up the connection.
            started = time.perf_counter()
            finish(transfer(passed, peer, groups.links[peer]), job.device)  # type: ignore[arg-type]
        rates[peer] = pattern.nbytes / (time.perf_counter() - started) / 1e9
        if not torch.equal(passed, pattern):
            raise UserError(f"Data from rank {sender} reached rank {receiver} damaged. Try NCCL_P2P_DISABLE=1.")
    if groups.drafters:
        job.watchdog.enter("checking the drafters' all-reduce", "waiting", -1)
        for _ in range(2):
            total, started = pattern.clone(), time.perf_counter()
            finish(dist.all_reduce(total, group=groups.drafters, async_op=True), job.device)
        reduced = pattern.nbytes / (time.perf_counter() - started) / 1e9
        if not torch.equal(total, pattern * split.drafters):
            raise UserError("The drafters' all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1.")
    job.watchdog.enter("checking links", "busy", 0)
    found = job.gather("the link check", [rates, reduced])
    return Speeds({(sender, receiver): found[receiver][0][str(sender)] for sender, receiver in pairs}, found[0][1])
