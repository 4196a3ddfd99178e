"""The drafter's large matrix products, in the input's dtype or in FP8.

Weights are cast where they are used, so float32 masters compute in bf16 with no second copy to keep in step.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.core import fp8

STD = 0.02  # of a new matrix


class Projection(nn.Linear):
    in_fp8 = False  # The learner sets it.

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias)


def small_linear(outputs: int, inputs: int, std: float = STD, bias: bool = False) -> nn.Linear:
    """For the few matrices that never run in FP8."""
    linear = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(linear.weight, std=std)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


def project(x: Tensor, *groups: list[Projection]) -> Sequence[Tensor]:
    """One matmul for each group."""
    return [with_bias(product, group) for product, group in zip(_products(x, groups), groups, strict=True)]


def with_bias(product: Tensor, group: list[Projection]) -> Tensor:
    if group[0].bias is None:
        return product
    return product + _joined([each.bias for each in group]).to(product.dtype)


def _products(x: Tensor, groups: Sequence[list[Projection]]) -> Sequence[Tensor]:
    weights = [[each.weight for each in group] for group in groups]
    if groups[0][0].in_fp8:
        return fp8.TrainedLinear.apply(x, *map(_joined, weights))
    if weights[0][0].grad is None:  # Not in training.
        return [F.linear(x, _joined(group).to(x.dtype)) for group in weights]
    return [_AddingLinear.apply(x, *group, *(each.grad for each in group)) for group in weights]


def linear(x: Tensor, weight: Tensor, in_fp8: bool) -> Tensor:
    """For a weight that is worked out from a parameter, and so has no gradient of its own to add to."""
    return fp8.TrainedLinear.apply(x, weight)[0] if in_fp8 else F.linear(x, weight.to(x.dtype))


def _joined(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]


class _AddingLinear(torch.autograd.Function):
    """Takes x, weights, and then their gradients, to which the backward pass's own matmuls add.

    Autograd would write each gradient out, cast it to float32 and add it: three more passes over memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *tensors: Tensor) -> Tensor:
        weights, ctx.gradients = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        weight = _joined([each.to(x.dtype) for each in weights])
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for gradient, part in zip(
            ctx.gradients, grad_output.split([len(each) for each in ctx.gradients], 1), strict=True
        ):
            _add_product(gradient, part.T, x)
        return grad_output @ weight if ctx.needs_input_grad[0] else None, *[None] * (2 * len(ctx.gradients))


@torch.library.custom_op("dflash_ddp::add_product", mutates_args=["total"])
def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """An operator, since the compiler would split it into a product and a sum again."""
    if total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b
