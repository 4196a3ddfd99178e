"""Which rank does what, and on which device."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError


@dataclass(frozen=True)
class Launch:
    """This process's place among those that torchrun started. Plain `python` is a launch of one."""

    rank: int = 0
    world: int = 1
    node: int = 0
    local_rank: int = 0
    local_world: int = 1

    @classmethod
    def from_environment(cls) -> "Launch":
        names = {
            "rank": "RANK",
            "world": "WORLD_SIZE",
            "node": "GROUP_RANK",
            "local_rank": "LOCAL_RANK",
            "local_world": "LOCAL_WORLD_SIZE",
        }
        return cls(**{field: int(os.environ[name]) for field, name in names.items() if name in os.environ})


def usual_drafters(settings: Settings, world: int) -> int:
    """Three in eight, and the ranks that are too few for one more target. Nodes of eight are all split alike."""
    if settings.features.external:
        return world
    gpus = settings.target.gpus
    unit = 8 if world % 8 == 0 and gpus < 8 else world
    drafters = max(1, 3 * unit // 8)
    return (drafters + (unit - drafters) % gpus) * world // unit


@dataclass(frozen=True)
class Split:
    """A node's first ranks are its drafters, if it has any. The rest form copies of the target, `target_gpus` each."""

    world: int
    drafters: int
    target_gpus: int = 1
    has_target: bool = True  # Without one, every rank is a drafter.
    nodes: tuple[int, ...] = ()  # the ranks on each. None given is one node.

    @classmethod
    def choose(cls, settings: Settings, world: int, nodes: tuple[int, ...] = ()) -> "Split":
        if settings.features.external:
            return cls(world, world, has_target=False)
        asked, gpus = settings.topology.drafters, settings.target.gpus
        if asked and asked >= max(world, 2):
            raise UserError(
                f"topology.drafters={asked} leaves no rank for the target among {world}; "
                "lower it, or start more processes with torchrun --nproc_per_node."
            )
        drafters = asked or usual_drafters(settings, world)
        if (world > 1 or gpus > 1) and (drafters >= world or (world - drafters) % gpus):
            raise UserError(
                f"target.gpus={gpus} does not fit: of {world} ranks, at least one is a drafter and the rest must be "
                f"a multiple of {gpus}. Change topology.drafters, target.gpus or the number of processes."
            )
        return cls(world, drafters, gpus, nodes=nodes)

    @cached_property
    def senders(self) -> Sequence[int]:
        """The first rank of each copy of the target. Every node gets about the same share of its ranks for those."""
        if self.world == 1:
            return range(self.has_target)
        gpus, sizes = self.target_gpus, self.nodes or (self.world,)
        free, senders = list(sizes), []
        for _ in range((self.world - self.drafters) // gpus):
            roomy = [node for node, left in enumerate(free) if left >= gpus + (node == 0 < self.drafters)]
            if not roomy:  # A copy has to span nodes.
                return range(self.drafters, self.world, gpus)
            node = max(roomy, key=lambda node: (free[node] / sizes[node], node))
            free[node] -= gpus
            senders.append(sum(sizes[:node]) + free[node])
        return sorted(senders)

    @cached_property
    def drafter_ranks(self) -> list[int]:
        """Rank 0 is the first."""
        targets = {rank for sender in self.senders for rank in self.replica_of(sender)} if self.world > 1 else ()
        return [rank for rank in range(self.world) if rank not in targets]

    def node_of(self, rank: int) -> int:
        return bisect_right(list(accumulate(self.nodes)), rank)

    def replica_of(self, rank: int) -> range:
        """The ranks that hold one copy of the target together with this one."""
        first = max(sender for sender in self.senders if sender <= rank)
        return range(first, first + self.target_gpus)

    def role(self, rank: int) -> str:
        return "both" if self.world == 1 and self.has_target else "drafter" if rank in self.drafter_ranks else "target"


def claim_device(settings: Settings, launch: Launch) -> torch.device:
    """Make this rank's GPU `cuda:0`, since the index is part of inductor's cache key. Call it before CUDA starts."""
    if settings.device == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()  # Asks the driver's management library, which leaves CUDA unstarted.
    if gpus == 0:
        hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if settings.device == "cuda" or (_machine_has_gpu() and not hidden_on_purpose):
            raise UserError(
                f"torch {torch.__version__} cannot use a GPU on this machine. Install a build of torch that "
                "matches the driver, or set device=cpu to run on the processor."
            )
        return torch.device("cpu")
    if launch.local_world > gpus and not settings.distributed.share_gpu:
        raise UserError(
            f"{launch.local_world} ranks were started on a node with {gpus} GPUs; lower --nproc_per_node, "
            "or set distributed.share_gpu=true to try the pipeline on shared GPUs."
        )
    if launch.world == 1:
        return torch.device("cuda", 0)
    visible, mine = visible_gpus(gpus), launch.local_rank % gpus
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[mine:] + visible[:mine])  # NCCL needs the peers visible.
    os.environ["LOCAL_RANK"] = "0"  # accelerate, transformers and DeviceMesh move to this GPU.
    # A send that waits for its receive slows the sender's matmuls, and more so with more channels.
    os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", "4")
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    if launch.local_world > gpus:  # NCCL accepts two ranks on a GPU only if it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{launch.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return torch.device("cuda", 0)


def visible_gpus(count: int) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(gpu) for gpu in range(count)]


def _machine_has_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))
