"""All that the drafter ranks do together. Every one of them makes the same calls, in the same order."""

import torch.distributed as dist
from torch import Tensor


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

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with rank 0's."""
        if self._group:
            dist.broadcast(tensor.detach(), 0, self._group)
