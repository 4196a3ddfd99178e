"""What DFlash2 and DSpark add to the model. DFlash2's parts start as the identity, so a DFlash drafter can grow."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.drafter.spec import DrafterSpec


def _matrix(outputs: int, inputs: int, std: float = 0.02, bias: bool = False) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(linear.weight, std=std)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


class Convolution(nn.Module):
    """DFlash2: mixes each slot with those before it in its block, on both sides of a sublayer."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.lags, self.groups = spec.conv_lags, spec.hidden_size // spec.conv_group
        only_itself = (torch.arange(self.lags) == 0).float()
        self.base_kernel = nn.Parameter(only_itself[:, None].repeat(2, 1, spec.hidden_size))  # [side, lag, hidden]
        self.kernel_projection = _matrix(2 * self.lags * self.groups, spec.hidden_size, std=0)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is [blocks, slots, hidden]. Both sides take their coefficients from it."""
        change = F.linear(x, self.kernel_projection.weight.to(x.dtype)).unflatten(-1, (2, self.lags, self.groups, 1))
        base = self.base_kernel.unflatten(-1, (self.groups, -1))

        def convolve(values: Tensor, side: int) -> Tensor:
            grouped = values.unflatten(-1, (self.groups, -1))
            earlier = [F.pad(grouped, (0, 0, 0, 0, lag, 0))[:, : x.shape[1]] for lag in range(self.lags)]
            terms = [(base[side, lag] + change[:, :, side, lag]) * earlier[lag] for lag in range(self.lags)]
            return sum(terms[1:], terms[0]).flatten(-2).to(x.dtype)

        return convolve(sublayer(convolve(x, 0)), 1)


class Selector(nn.Module):
    """DFlash2: scores a slot's likeliest tokens again, given the token before it."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.hidden_projection = _matrix(spec.rank, spec.hidden_size)
        self.predecessor_codebook = nn.Parameter(torch.randn(spec.vocab_size, spec.rank) * 0.02)
        self.successor_codebook = nn.Parameter(torch.zeros(spec.vocab_size, spec.rank))

    def codes(self, previous: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Not to be compiled: torch's own backward of a look-up adds in a fixed order, which exact resume needs."""
        return F.embedding(previous, self.predecessor_codebook), F.embedding(candidates, self.successor_codebook)

    def forward(self, hidden: Tensor, predecessor: Tensor, successors: Tensor) -> Tensor:
        """What is added to each candidate's logit, [..., candidates]."""
        asking = predecessor * F.linear(hidden, self.hidden_projection.weight.to(hidden.dtype))
        return (asking[..., None, :].float() * successors).sum(-1)


class MarkovHead(nn.Module):
    """DSpark: a low-rank term on all logits, from the token before. Both matrices are [vocabulary, rank]."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = _matrix(spec.vocab_size, spec.rank), _matrix(spec.vocab_size, spec.rank)

    def code(self, previous: Tensor) -> Tensor:
        return F.embedding(previous, self.markov_w1.weight)


class ConfidenceHead(nn.Module):
    """DSpark: the log-odds that a draft is accepted, by which an engine may shorten a block."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.proj = _matrix(1, spec.confidence_inputs, bias=True)

    def forward(self, hidden: Tensor, code: Tensor | None) -> Tensor:
        with_code = code is not None and self.proj.in_features > hidden.shape[-1]
        inputs = torch.cat([hidden, code], -1) if with_code else hidden  # type: ignore[list-item]
        return (inputs.float() * self.proj.weight[0]).sum(-1) + self.proj.bias
