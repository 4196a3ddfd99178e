"""Every collective among the drafter ranks: of gradients, of weights, and of what a checkpoint holds.

With a sharded optimizer each parameter has one owner, which alone gets its summed gradient, steps it, and keeps it in
float32. The other ranks get the new value in the precision that they compute in.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.drafter.optimizer import Optimizer

ALIGNMENT = 16  # Each weight starts at a multiple of this many bytes in the buffer that is gathered.

Named = Iterator[tuple[str, Tensor]]


class Exchange:
    """A lone drafter rank has no group, and then these do nothing.

    Gradients are summed and not averaged, since the trainer divides by the step's total weight afterwards.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._pending: list[dist.Work] = []

    def start_sum(self, tensor: Tensor) -> None:
        """Begin to sum a tensor over the drafter ranks, in place."""
        if self._group:
            self._pending.append(dist.all_reduce(tensor, group=self._group, async_op=True))

    def start_gradient(self, optimizer: Optimizer, gradient: Tensor) -> None:
        """Begin to sum one stage's gradient for the ranks that step it. That moves half as much as an all-reduce."""
        if optimizer.shards == 1:
            self.start_sum(gradient)
            return
        for owner, part in optimizer.parts_by_owner(gradient):
            self._pending.append(dist.reduce(part, group=self._group, group_dst=owner, async_op=True))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()

    def broadcast(self, tensor: Tensor, drafter: int = 0) -> None:
        """Overwrite a tensor with the copy on one drafter rank."""
        if self._group:
            dist.broadcast(tensor.detach(), group=self._group, group_src=drafter)

    @torch.no_grad()
    def share_weights(self, optimizer: Optimizer) -> None:
        """Give every rank the weights of all owners, in one call. The buffer fits where the activations were."""
        shards = range(optimizer.shards)
        owned = [[name for name, owner in optimizer.owners.items() if owner == shard] for shard in shards]
        starts = [[0, *accumulate(_aligned_bytes(optimizer, name) for name in names)] for names in owned]
        gathered = torch.empty(len(shards), max(map(max, starts)), dtype=torch.uint8, device=optimizer.device)

        def weights_and_places(shard: int) -> Iterator[tuple[Tensor, Tensor]]:
            for name, start in zip(owned[shard], starts[shard], strict=False):
                weight = optimizer.parameters[name]
                yield (
                    weight,
                    gathered[shard, start:].view(optimizer.dtype_in_use(name))[: weight.numel()].view_as(weight),
                )

        for weight, place in weights_and_places(optimizer.shard):
            place.copy_(weight)
        dist.all_gather_into_tensor(gathered.flatten(), gathered[optimizer.shard], group=self._group)
        for shard in shards:
            if shard != optimizer.shard:
                for weight, place in weights_and_places(shard):
                    weight.copy_(place)

    def agree_to_save(self, optimizer: Optimizer, saving: bool) -> bool:
        """Return rank 0's decision. Without sharding the other ranks have nothing to save, and nothing is sent."""
        if optimizer.shards == 1:
            return saving
        flag = torch.tensor([saving], dtype=torch.int32, device=optimizer.device)
        self.broadcast(flag)
        return bool(flag)

    def master_weights(self, optimizer: Optimizer) -> Named:
        """Give rank 0 every parameter in float32, as its owner has it."""
        for name, weight in optimizer.parameters.items():
            yield from self._from_owner(optimizer, name, optimizer.parameters, weight.shape, optimizer.owners[name])

    def whole_state(self, optimizer: Optimizer) -> Named:
        """Give rank 0 the optimizer's whole state, a tensor at a time."""
        own = optimizer.state()
        for name, shape in optimizer.state_shapes.items():
            yield from self._from_owner(optimizer, name, own, shape, optimizer.owners[name.rpartition(".")[0]])

    def _from_owner(
        self, optimizer: Optimizer, name: str, own: Mapping[str, Tensor], shape: Sequence[int], owner: int
    ) -> Named:
        """The tensor is broadcast, since sending it would make NCCL open a further link to each drafter rank."""
        if owner != 0:
            tensor = own[name] if owner == optimizer.shard else torch.empty(shape, device=optimizer.device)
            self.broadcast(tensor, owner)
            yield name, tensor
        elif optimizer.shard == 0:
            yield name, own[name]


def _aligned_bytes(optimizer: Optimizer, name: str) -> int:
    size = optimizer.parameters[name].numel() * optimizer.dtype_in_use(name).itemsize
    return size + -size % ALIGNMENT
