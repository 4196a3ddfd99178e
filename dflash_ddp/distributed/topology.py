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
from dflash_ddp.distributed.gpu_order import order_gpus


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
    """The division of ranks into roles.

    A node's first ranks are its drafter ranks, if it has any. The rest form replicas of the target, each of
    `target_gpus` consecutive ranks. The last replicas may be generators, which answer prompts. In each of the others,
    the first rank is the sender, which sends features to drafter ranks. If all ranks are drafter ranks, each runs the
    target too.
    """

    world: int
    drafters: int
    target_gpus: int = 1
    has_target: bool = True  # Without a target, every rank is only a drafter rank.
    nodes: tuple[int, ...] = ()  # The number of ranks on each node. An empty tuple means one node.
    generators: int = 0  # This counts ranks, and not replicas.

    @classmethod
    def choose(cls, settings: Settings, world: int, nodes: tuple[int, ...] = ()) -> "Split":
        """Return the split that topology.drafters states, or else the usual one. Refuse keys that no split can meet.

        It has no generators. Whether a run needs them, and which split is fastest, is for `planning` to say.
        """
        asked = settings.topology.drafters
        generators = settings.topology.generators or 0
        gpus = settings.target.gpus
        if settings.features.external:
            split = cls(world, world, has_target=False)
        elif asked == "all":
            if gpus > 1:
                raise UserError(f"topology.drafters=all puts a whole target on each GPU, but target.gpus={gpus}.")
            split = cls(world, world, nodes=nodes)
        elif isinstance(asked, int):
            split = cls(world, asked, gpus, nodes=nodes)
            if asked >= max(world, 2):
                raise UserError(
                    f"topology.drafters={asked} leaves no rank for the target among {world}; lower it, set it to all, "
                    "or start more processes with torchrun --nproc_per_node."
                )
        else:
            drafters = usual_drafters(settings, world)
            if generators and generators % gpus == 0 and world > generators + gpus:
                drafters = min(drafters, world - generators - gpus)
            split = cls(world, drafters, gpus, nodes=nodes)

        target_ranks = world - split.drafters
        if split.has_target and gpus > 1 and (target_ranks <= 0 or target_ranks % gpus):
            raise UserError(
                f"target.gpus={gpus} does not fit in {counted(world, 'rank')}: at least one rank is a drafter, and the "
                f"rest must be a multiple of {gpus}. Change topology.drafters, target.gpus or the number of processes."
            )
        if generators not in split.possible_generators:
            raise UserError(
                f"topology.generators={generators} does not fit: {counted(split.drafters, 'drafter rank')} of {world} "
                f"and one copy of the target leave room for {' or '.join(map(str, split.possible_generators))}. "
                "Change topology.generators, topology.drafters or the number of processes."
            )
        return split

    @property
    def has_both_roles(self) -> bool:
        """Whether every rank runs the target and the drafter in turn."""
        return self.has_target and self.world in (1, self.drafters)

    @property
    def possible_generators(self) -> range:
        """The numbers of generators that leave at least one replica to send features."""
        return range(0, max(1, self.world - self.drafters), self.target_gpus)

    @cached_property
    def replicas(self) -> Sequence[int]:
        """The first rank of each replica, in the order of placing. Any first few are spread evenly over the nodes."""
        if self.has_both_roles:
            return range(self.world)
        sizes = self.nodes or (self.world,)
        free = list(sizes)
        reserved = [0] * len(sizes)
        if self.drafters:
            reserved[0] = 1  # Rank 0 must be a drafter rank.
        firsts = []
        for _ in range((self.world - self.drafters) // self.target_gpus):
            with_room = [node for node in range(len(sizes)) if free[node] - reserved[node] >= self.target_gpus]
            if not with_room:  # A replica has to span nodes, so all replicas simply follow the drafter ranks.
                return range(self.drafters, self.world, self.target_gpus)[::-1]
            # The replica takes the last free ranks of the emptiest node. A later node wins a tie.
            node = max(with_room, key=lambda node: (free[node] / sizes[node], node))
            free[node] -= self.target_gpus
            first_rank_of_node = sum(sizes[:node])
            firsts.append(first_rank_of_node + free[node])
        return firsts

    @cached_property
    def senders(self) -> Sequence[int]:
        """The first rank of each replica that computes features."""
        return sorted(self.replicas[self.generators // self.target_gpus :])

    @cached_property
    def generator_ranks(self) -> list[int]:
        return self._ranks_of(self.replicas[: self.generators // self.target_gpus])

    @cached_property
    def drafter_ranks(self) -> list[int]:
        """The drafter ranks in order. Rank 0 is always the first."""
        target_ranks = set() if self.has_both_roles else set(self._ranks_of(self.replicas))
        return [rank for rank in range(self.world) if rank not in target_ranks]

    def node_of(self, rank: int) -> int:
        node_ends = list(accumulate(self.nodes))
        return bisect_right(node_ends, rank)

    def replica_of(self, rank: int) -> range:
        """Return the ranks that hold one replica of the target together with this rank."""
        first = max(first for first in self.replicas if first <= rank)
        return range(first, first + self.target_gpus)

    def role(self, rank: int) -> str:
        if self.has_both_roles:
            return "both"
        if rank in self.drafter_ranks:
            return "drafter"
        return "generator" if rank in self.generator_ranks else "target"

    def _ranks_of(self, replicas: Sequence[int]) -> list[int]:
        return [first + place for first in sorted(replicas) for place in range(self.target_gpus)]


def usual_drafters(settings: Settings, world: int) -> int:
    """Return the usual number of drafter ranks: three in eight, and those that are too few for another replica."""
    if settings.features.external:
        return world
    gpus = settings.target.gpus
    group = 8 if world % 8 == 0 and gpus < 8 else world  # Nodes of eight GPUs are all split alike.
    drafters = max(1, 3 * group // 8)
    left_over = (group - drafters) % gpus
    return (drafters + left_over) * world // group


def claim_device(settings: Settings, launch: Launch) -> torch.device:
    """Return this rank's device, which in a command is `cuda:0` on a GPU, and set NCCL's defaults."""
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
    if launch.world == 1:  # A program that calls the API may have chosen its GPU.
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    order_gpus(launch.local_rank, gpus)  # A command has done this already, unless the GPUs are not NVIDIA's.
    os.environ["LOCAL_RANK"] = "0"  # accelerate, transformers and DeviceMesh all move to the GPU of this number.
    # A send that waits for its receive slows the sender's matmuls, and more so with more channels.
    os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", "4")
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    if launch.local_world > gpus:  # NCCL accepts two ranks on one GPU only if it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{launch.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return torch.device("cuda", 0)


def _machine_has_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))
