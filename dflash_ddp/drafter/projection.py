"""The drafter's large matrix products, in the input's dtype or in FP8.

Weights are cast where they are used, so float32 master weights compute in bf16 with no second copy to keep in step.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.core import fp8

STD = 0.02  # the standard deviation of a new matrix's entries

Mode = Literal["plain", "accumulating", "fp8"]


class Projection(nn.Linear):
    """A linear layer that `project` multiplies by. Its `mode` says how, and only `set_mode` changes that.

    - "plain" is an ordinary matmul, for decoding and for ordinary autograd.
    - "accumulating" is for training. The backward pass adds straight into `weight.grad`, which must exist.
    - "fp8" is for training with all three matmuls in FP8.
    """

    mode: Mode = "plain"

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias)


def set_mode(model: nn.Module, mode: Mode) -> None:
    """Sets the mode of every projection in the model."""
    for module in model.modules():
        if isinstance(module, Projection):
            module.mode = mode


def small_linear(inputs: int, outputs: int, std: float = STD, bias: bool = False) -> nn.Linear:
    """An ordinary linear layer, for the few matrices that never run in FP8."""
    linear = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(linear.weight, std=std)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


def project(x: Tensor, *groups: list[Projection]) -> Sequence[Tensor]:
    """One product with `x` for each group. The projections of a group share a matmul, and their outputs are joined."""
    mode = groups[0][0].mode
    weights = [[projection.weight for projection in group] for group in groups]
    if mode == "fp8":
        products = fp8.TrainedLinear.apply(x, *map(_joined, weights))
    elif mode == "accumulating":
        products = [_AccumulatingLinear.apply(x, *group, *(weight.grad for weight in group)) for group in weights]
    else:
        products = [F.linear(x, _joined(group).to(x.dtype)) for group in weights]
    return [_add_bias(product, group) for product, group in zip(products, groups, strict=True)]


def project_reordered(x: Tensor, projection: Projection, weight: Tensor) -> Tensor:
    """Like `project`, where `weight` is a reordered copy of the projection's. Autograd takes its gradient back."""
    if projection.mode == "fp8":
        (product,) = fp8.TrainedLinear.apply(x, weight)
    else:
        product = F.linear(x, weight.to(x.dtype))
    return _add_bias(product, [projection])


def _add_bias(product: Tensor, group: list[Projection]) -> Tensor:
    if group[0].bias is None:
        return product
    return product + _joined([projection.bias for projection in group]).to(product.dtype)


def _joined(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]


class _AccumulatingLinear(torch.autograd.Function):
    """A linear layer whose backward matmuls add into the weights' gradients. It takes x, the weights, and those.

    Autograd would write each gradient out, cast it to float32 and add it, which is three more passes over memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights_and_gradients: Tensor) -> Tensor:
        count = len(weights_and_gradients) // 2
        ctx.gradients = weights_and_gradients[count:]
        weight = _joined([each.to(x.dtype) for each in weights_and_gradients[:count]])
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        parts = grad_output.split([len(gradient) for gradient in ctx.gradients], 1)
        for gradient, part in zip(ctx.gradients, parts, strict=True):
            _add_product(gradient, part.T, x)
        grad_x = grad_output @ weight if ctx.needs_input_grad[0] else None
        return grad_x, *[None] * (2 * len(ctx.gradients))


@torch.library.custom_op("dflash_ddp::add_product", mutates_args=["total"])
def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds a @ b to `total`. It is a custom operator, since the compiler would split it into a product and a sum."""
    if total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b
