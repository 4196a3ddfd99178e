"""All that the drafter ranks do together. Every one of them makes the same calls, in the same order."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.drafter.optimizer import Optimizer


class GradientSync:
    """Sums, not means: the loop divides by the step's weight afterwards. A lone drafter has no group, and no work."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._pending: list[dist.Work] = []

    def start(self, tensor: Tensor) -> None:
        """Begin to sum it over the drafters, in place."""
        if self._group:
            self._pending.append(dist.all_reduce(tensor, group=self._group, async_op=True))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()

    def broadcast(self, tensor: Tensor, drafter: int = 0) -> None:
        """Overwrite it with that drafter's."""
        if self._group:
            dist.broadcast(tensor.detach(), group=self._group, group_src=drafter)

    def share_weights(self, optimizer: Optimizer) -> None:
        """After a step of a sharded optimizer: each parameter comes from the drafter that stepped it."""
        for name, parameter in optimizer.parameters.items():
            self.broadcast(parameter, optimizer.owners[name])

    def agree_to_save(self, optimizer: Optimizer, saving: bool) -> bool:
        """Whether rank 0 is `saving`. The others need to know only if they hold a part of the state."""
        if optimizer.shards == 1:
            return saving
        self.broadcast(flag := torch.tensor([saving], dtype=torch.int32, device=optimizer.device))
        return bool(flag)

    def whole_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        """Rank 0 gets all of it, a tensor at a time. Broadcasts, since a send would open a link to each drafter."""
        own = optimizer.state()
        for name, shape in optimizer.state_shapes.items():
            if owner := optimizer.owners[name.rpartition(".")[0]]:
                tensor = own[name] if name in own else torch.empty(shape, device=optimizer.device)
                self.broadcast(tensor, owner)
                yield name, tensor
            elif name in own:
                yield name, own[name]
