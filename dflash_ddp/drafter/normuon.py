"""NorMuon (arXiv 2510.05491): Muon, with each output's row of the update scaled by its own running size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Four Newton-Schulz steps, in two pairs. Each is the best odd quintic for the range that the one before leaves, with
# 2% to spare above for rounding. Together they take singular values from 0.002..1 into 0.64..1.36.
STEPS = (
    ((8.0931, -22.1512, 15.6111), (3.9803, -2.7681, 0.4957)),
    ((3.6843, -2.6488, 0.4956), (2.8204, -2.0356, 0.4320)),
)
UPDATE_RMS = 0.2  # as AdamW's, so that one learning rate suits both
ROW_DECAY = 0.95
CONVOLUTION_RATE = 0.25  # Their coefficients multiply the activations, and start at zero.
STACK_ENTRIES = 2**26  # Small matrices of one shape are stacked up to this, to spare the host its kernel launches.


def orthogonalized(matrices: Tensor) -> Tensor:
    """[count, rows, columns], with singular values near 1.

    Each pair of steps runs on the small Gram matrix, so the large one is multiplied four times and not eight. That
    squares its condition number, which float16 bears and bf16 does not.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = torch.empty_like(matrices, dtype=torch.float16 if matrices.is_cuda else torch.float32)
    _scaled_sums(x.unbind(), matrices, _norms(matrices).reciprocal().expand(-1, x.shape[1], 1))

    def factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        return polynomial

    for first, second in STEPS:
        gram = x @ x.mT
        # The Gram matrix gives a closer bound on the largest singular value than the first division had.
        bound = _norms(gram).clamp_min(1e-4).to(x.dtype) if first is STEPS[0][0] else None
        one = factor(gram if bound is None else gram.div_(bound), *first)
        both = factor(one @ gram @ one, *second) @ one
        x = (both if bound is None else both.mul_(bound.rsqrt())) @ x
    return x


def flops_of_matrix(weight: Tensor) -> int:
    """Of a step's matmuls: for each pair, two with the matrix and five among Gram matrices."""
    short, long = sorted(weight.shape)
    return len(STEPS) * 2 * short**2 * (2 * long + 5 * short)


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp_min(1e-20)


def _scaled_sums(outs: Sequence[Tensor], matrices: Tensor, by_row: Tensor, kept: float = 0.0) -> None:
    """Each of `outs` becomes `kept` times itself, plus its matrix with scaled rows."""
    for out, matrix, scale in zip(outs, matrices, by_row, strict=True):
        if out.is_cuda:
            from dflash_ddp.drafter.normuon_kernel import scaled_sum

            scaled_sum(out, matrix, scale, kept)
        elif kept:
            out.mul_(kept).addcmul_(matrix, scale)
        else:
            torch.mul(matrix, scale, out=out)


class _Stack(NamedTuple):
    weights: list[Tensor]
    rate: float
    momentum: Tensor  # [count, rows, columns]
    row_power: Tensor  # [count, rows, 1]


class NorMuon:
    def __init__(self, matrices: Mapping[str, Tensor], momentum: float, weight_decay: float) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay
        alike, self._stacks = defaultdict(list), []
        for name, weight in matrices.items():
            alike[weight.shape, CONVOLUTION_RATE if "kernel_projection" in name else 1.0].append(weight)
        for (shape, rate), weights in alike.items():
            count = max(1, STACK_ENTRIES // shape.numel())
            for part in (weights[start : start + count] for start in range(0, len(weights), count)):
                zeros = part[0].new_zeros
                self._stacks.append(_Stack(part, rate, zeros(len(part), *shape), zeros(len(part), shape[0], 1)))
        self.state = {
            weight: {"momentum_buffer": momentum, "row_power": row_power}
            for stack in self._stacks
            for weight, momentum, row_power in zip(stack.weights, stack.momentum, stack.row_power, strict=True)
        }

    def flops(self) -> int:
        return sum(map(flops_of_matrix, self.state))

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Uses up the gradients."""
        for weights, rate, momentum, row_power in self._stacks:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            gradient = torch.stack(gradients) if len(weights) > 1 else gradients[0][None]
            momentum.lerp_(gradient, 1 - self.momentum)
            update = orthogonalized(gradient.lerp_(momentum, self.momentum))  # Nesterov's

            power = torch.linalg.vector_norm(update, dim=2, keepdim=True, dtype=torch.float32).square()
            by_row = (row_power.lerp_(power, 1 - ROW_DECAY) + 1e-20).rsqrt()
            rms = ((power * by_row.square()).mean(1, True) / update.shape[2] + 1e-20).sqrt()
            by_row *= -lr * rate * UPDATE_RMS / rms
            _scaled_sums(weights, update, by_row, kept=1 - lr * self.weight_decay)
