"""The process groups, and the check that data really crosses each link."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dflash_ddp.core.console import log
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


def finish(work: dist.Work, device: torch.device) -> None:
    """NCCL's wait() only orders streams, so the host must then wait for its stream."""
    work.wait()
    synchronize(device)


def make_groups(job: Job, split: Split, pairs: Sequence[Pair] = ()) -> Groups:
    if job.launch.world == 1:
        return Groups("none", {}, None, None)
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    job.watchdog.enter("connecting to the other ranks", "waiting")
    store = dist.PrefixStore("groups", job.store)
    dist.init_process_group("gloo", store=store, rank=job.rank, world_size=split.world, timeout=BACKSTOP)

    def group_of(ranks: Sequence[int]) -> dist.ProcessGroup | None:
        # Every rank makes every group, in the same order.
        group = dist.new_group(list(ranks), backend=backend, timeout=BACKSTOP) if len(ranks) > 1 else None
        return group if job.rank in ranks else None

    drafters = group_of(range(split.drafters))
    replicas = [group for sender in split.senders if (group := group_of(split.replica_of(sender)))]
    links = {}
    for sender, receiver in pairs:
        if group := group_of([sender, receiver]):
            links[receiver if job.rank == sender else sender] = group
    return Groups(backend, links, drafters, replicas[0] if replicas else None)


def check_links(job: Job, split: Split, groups: Groups, pairs: Sequence[Pair], row_bytes: int) -> None:
    """Pass a pattern over each link in turn, then reduce among the drafters, before anything large is allocated."""
    pattern = torch.arange(min(row_bytes, 2**28) // 4, dtype=torch.int32, device=job.device)
    rates = []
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
        rates.append(pattern.nbytes / (time.perf_counter() - started) / 1e9)
        if not torch.equal(passed, pattern):
            raise UserError(f"Data from rank {sender} reached rank {receiver} damaged. Try NCCL_P2P_DISABLE=1.")
    if groups.drafters:
        job.watchdog.enter("checking the drafters' all-reduce", "waiting", -1)
        total = pattern.clone()
        dist.all_reduce(total, group=groups.drafters)
        if not torch.equal(total, pattern * split.drafters):
            raise UserError("The drafters' all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1.")
    job.watchdog.enter("checking links", "busy", 0)
    received = [rate for each in job.gather("the link check", rates)[: split.drafters] for rate in each]
    if received:
        log.info(
            f"Links ({groups.backend}): {len(received)} checked, at {min(received):.2g} to {max(received):.2g} GB/s."
        )
