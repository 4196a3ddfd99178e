"""Which rank has which role, and on which device it runs."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError


@dataclass(frozen=True)
class Launch:
    """This process's place among those that torchrun started. Plain `python` is a launch of one process."""

    rank: int = 0
    world: int = 1
    node: int = 0
    local_rank: int = 0
    local_world: int = 1

    @classmethod
    def from_environment(cls) -> "Launch":
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            world=int(os.environ.get("WORLD_SIZE", 1)),
            node=int(os.environ.get("GROUP_RANK", 0)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_world=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )


@dataclass(frozen=True)
class Split:
    """The division of ranks into drafter ranks and target ranks.

    A node's first ranks are its drafter ranks, if it has any. The rest form replicas of the target, each of
    `target_gpus` consecutive ranks. The first rank of a replica is its sender, which sends features to drafter ranks.
    """

    world: int
    drafters: int
    target_gpus: int = 1
    has_target: bool = True  # Without a target, every rank is a drafter rank.
    nodes: tuple[int, ...] = ()  # The number of ranks on each node. An empty tuple means one node.

    @classmethod
    def choose(cls, settings: Settings, world: int, nodes: tuple[int, ...] = ()) -> "Split":
        if settings.features.external:
            return cls(world, world, has_target=False)
        asked = settings.topology.drafters
        if asked and asked >= max(world, 2):
            raise UserError(
                f"topology.drafters={asked} leaves no rank for the target among {world}; "
                "lower it, or start more processes with torchrun --nproc_per_node."
            )
        gpus = settings.target.gpus
        drafters = asked or usual_drafters(settings, world)
        target_ranks = world - drafters
        one_rank_does_both = world == 1 and gpus == 1
        forms_whole_replicas = target_ranks > 0 and target_ranks % gpus == 0
        if not one_rank_does_both and not forms_whole_replicas:
            raise UserError(
                f"target.gpus={gpus} does not fit in {counted(world, 'rank')}: at least one rank is a drafter, and the "
                f"rest must be a multiple of {gpus}. Change topology.drafters, target.gpus or the number of processes."
            )
        return cls(world, drafters, gpus, nodes=nodes)

    @cached_property
    def senders(self) -> Sequence[int]:
        """The first rank of each replica of the target. Every node gives about the same share of its ranks to them."""
        if self.world == 1:
            return [0] if self.has_target else []
        sizes = self.nodes or (self.world,)
        free = list(sizes)
        reserved = [0] * len(sizes)
        if self.drafters:
            reserved[0] = 1  # Rank 0 must be a drafter rank.
        senders = []
        replicas = (self.world - self.drafters) // self.target_gpus
        for _ in range(replicas):
            with_room = [node for node in range(len(sizes)) if free[node] - reserved[node] >= self.target_gpus]
            if not with_room:  # A replica has to span nodes, so all replicas simply follow the drafter ranks.
                return list(range(self.drafters, self.world, self.target_gpus))
            # The replica takes the last free ranks of the emptiest node. A later node wins a tie.
            node = max(with_room, key=lambda node: (free[node] / sizes[node], node))
            free[node] -= self.target_gpus
            first_rank_of_node = sum(sizes[:node])
            senders.append(first_rank_of_node + free[node])
        return sorted(senders)

    @cached_property
    def drafter_ranks(self) -> list[int]:
        """The drafter ranks in order. Rank 0 is always the first."""
        if self.world == 1:
            return [0]
        target_ranks: set[int] = set()
        for sender in self.senders:
            target_ranks.update(self.replica_of(sender))
        return [rank for rank in range(self.world) if rank not in target_ranks]

    def node_of(self, rank: int) -> int:
        node_ends = list(accumulate(self.nodes))
        return bisect_right(node_ends, rank)

    def replica_of(self, rank: int) -> range:
        """Return the ranks that hold one replica of the target together with this target rank."""
        first = max(sender for sender in self.senders if sender <= rank)
        return range(first, first + self.target_gpus)

    def role(self, rank: int) -> str:
        if self.world == 1 and self.has_target:
            return "both"
        return "drafter" if rank in self.drafter_ranks else "target"


def usual_drafters(settings: Settings, world: int) -> int:
    """Return the default number of drafter ranks: three in eight, and those that are too few for another replica."""
    if settings.features.external:
        return world
    gpus = settings.target.gpus
    group = 8 if world % 8 == 0 and gpus < 8 else world  # Nodes of eight GPUs are all split alike.
    drafters = max(1, 3 * group // 8)
    left_over = (group - drafters) % gpus
    return (drafters + left_over) * world // group


def claim_device(settings: Settings, launch: Launch) -> torch.device:
    """Make this rank's GPU `cuda:0`, since the index is part of inductor's cache key. Call it before CUDA starts."""
    if settings.device == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()  # This asks the driver's management library, and does not start CUDA.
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
            f"{launch.local_world} ranks were started on a node with {counted(gpus, 'GPU')}; lower --nproc_per_node, "
            "or set distributed.share_gpu=true to try the pipeline on shared GPUs."
        )
    if launch.world == 1:
        return torch.device("cuda", 0)
    visible = visible_gpus(gpus)
    own = launch.local_rank % gpus
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[own:] + visible[:own])  # NCCL needs the peers to be visible.
    os.environ["LOCAL_RANK"] = "0"  # accelerate, transformers and DeviceMesh all move to the GPU of this number.
    # A send that waits for its receive slows the sender's matmuls, and more so with more channels.
    os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", "4")
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    if launch.local_world > gpus:  # NCCL accepts two ranks on one GPU only if it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{launch.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return torch.device("cuda", 0)


def visible_gpus(count: int) -> list[str]:
    """Return the names that CUDA_VISIBLE_DEVICES uses for the first `count` GPUs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed:
        return listed.split(",")[:count]
    return [str(gpu) for gpu in range(count)]


def _machine_has_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))
