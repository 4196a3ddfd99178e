"""What DFlash2 adds to the model. Its parts start as the identity, so a DFlash drafter can grow."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.drafter.projection import small_linear
from dflash_ddp.drafter.spec import DrafterSpec


class Convolution(nn.Module):
    """Mixes each slot with those before it in its block, on both sides of a sublayer."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.lags, self.groups = spec.conv_lags, spec.hidden_size // spec.conv_group
        only_itself = (torch.arange(self.lags) == 0).float()
        self.base_kernel = nn.Parameter(only_itself[:, None].repeat(2, 1, spec.hidden_size))  # [side, lag, hidden]
        self.kernel_projection = small_linear(2 * self.lags * self.groups, spec.hidden_size, std=0)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is [blocks, slots, hidden]. Both sides take their coefficients from it."""
        change = F.linear(x, self.kernel_projection.weight.to(x.dtype)).unflatten(-1, (2, self.lags, self.groups, 1))
        base = self.base_kernel.unflatten(-1, (self.groups, -1))

        def convolve(values: Tensor, side: int) -> Tensor:
            """A slot's share is weighed before it moves, so the backward pass keeps no moved copy of the values."""
            grouped = values.unflatten(-1, (self.groups, -1))
            terms = [
                _moved((base[side, lag] + _moved(change[:, :, side, lag], -lag)) * grouped, lag)
                for lag in range(self.lags)
            ]
            return sum(terms[1:], terms[0]).flatten(-2).to(x.dtype)

        return convolve(sublayer(convolve(x, 0)), 1)


def _moved(x: Tensor, slots: int) -> Tensor:
    """[blocks, slots, groups, channels], that many slots on in each block, or back if negative. Zeros come in."""
    count = x.shape[1]
    if slots < 0:
        return F.pad(x, (0, 0, 0, 0, 0, -slots))[:, -count:]
    return F.pad(x, (0, 0, 0, 0, slots, 0))[:, :count] if slots else x


class Selector(nn.Module):
    """Scores a slot's top-k tokens again, given the token before it."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.hidden_projection = small_linear(spec.rank, spec.hidden_size)
        self.predecessor_codebook = nn.Parameter(torch.randn(spec.vocab_size, spec.rank) * 0.02)
        self.successor_codebook = nn.Parameter(torch.zeros(spec.vocab_size, spec.rank))

    def codes(self, previous: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Not to be compiled: torch's own backward of a look-up adds in a fixed order, which exact resume needs."""
        return F.embedding(previous, self.predecessor_codebook), F.embedding(candidates, self.successor_codebook)

    def forward(self, hidden: Tensor, predecessor: Tensor, successors: Tensor) -> Tensor:
        """What is added to each candidate's logit, [..., candidates]."""
        asking = predecessor * F.linear(hidden, self.hidden_projection.weight.to(hidden.dtype))
        return (asking[..., None, :].float() * successors).sum(-1)
