"""Matrix products in 8-bit floating point, through torch's scaled matmul. Compile these, so that the casts fuse."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # The kernels need the inner and the output size to be multiples of this.


class Scaled(NamedTuple):
    """The matrix `data * scale`."""

    data: Tensor  # [rows, columns] float8
    scale: Tensor  # float32: one number, or [rows, 1]

    def transposed(self) -> "Scaled":
        return Scaled(self.data.T.contiguous(), self.scale)


def cast(x: Tensor, by_row: bool = False, dtype: torch.dtype = torch.float8_e4m3fn) -> Scaled:
    """Scales are powers of two, so dividing by them rounds nothing, in any dtype."""
    largest = x.abs().amax(-1, keepdim=True) if by_row else x.abs().amax()
    scale = (largest.float().clamp_min(1e-20) / torch.finfo(dtype).max).log2().ceil().exp2()
    return Scaled((x * scale.reciprocal().to(x.dtype)).to(dtype), scale)


def cast_within_one(x: Tensor) -> Scaled:
    """For float32 entries that are known to lie in [-1, 1]."""
    most = torch.finfo(torch.float8_e4m3fn).max
    return Scaled((x * most).to(torch.float8_e4m3fn), x.new_full((), 1 / most))


def matmul(a: Scaled, b: Scaled, dtype: torch.dtype, fast: bool = True) -> Tensor:
    """a @ b.T. `fast` adds up in reduced precision, which suits activations but not long sums of gradients."""
    left, right = a.data, b.data
    if short := -left.shape[1] % ALIGNMENT:
        left, right = (F.pad(each.view(torch.uint8), (0, short)).view(each.dtype) for each in (left, right))
    if a.scale.ndim == b.scale.ndim == 0:
        return torch._scaled_mm(left, right.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=fast)
    # Scales by row go on afterwards, in the next fused kernel: the plain matmul is the one that every FP8 card has.
    one = a.scale.new_ones(())
    product = torch._scaled_mm(left, right.T, one, one, out_dtype=dtype, use_fast_accum=fast)
    return (product * a.scale * b.scale.flatten()).to(dtype)


class TrainedLinear(torch.autograd.Function):
    """x @ weight.T with all three products in FP8. Gradients take the format with the wider range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        inputs, weights = cast(x), cast(weight)
        ctx.save_for_backward(*inputs.transposed(), *weights.transposed())
        return matmul(inputs, weights, x.dtype)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, Tensor]:
        saved, slopes = ctx.saved_tensors, cast(slope.contiguous(), dtype=torch.float8_e5m2)
        inputs, weights = Scaled(saved[0], saved[1]), Scaled(saved[2], saved[3])
        of_x = matmul(slopes, weights, slope.dtype, fast=False) if ctx.needs_input_grad[0] else None
        return of_x, matmul(slopes.transposed(), inputs, torch.float32, fast=False)
