"""Matrix products in 8-bit floating point, through torch's scaled matmul. Compile these, so that the casts fuse."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # The kernels need the inner and the output size to be multiples of this.
_MANTISSA = 2**23 - 1  # a float32's


class Scaled(NamedTuple):
    """The matrix `data * scale`."""

    data: Tensor  # [rows, columns] float8
    scale: Tensor  # float32: one number, or [rows, 1]

    def transposed(self) -> "Scaled":
        return Scaled(self.data.T.contiguous(), self.scale)


class Tiled(NamedTuple):
    """A matrix, or a stack of them, as FP8 checkpoints are published: with a scale for each tile."""

    data: Tensor  # [..., rows, columns] float8
    scales: Tensor  # [..., tiles down, tiles across] float32

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        down, across = self.scales.shape[-2:]
        tiles = self.data.float().unflatten(-1, (across, -1)).unflatten(-3, (down, -1))
        return (tiles * self.scales[..., None, :, None]).to(dtype).reshape(self.data.shape)


def cast(x: Tensor, by_row: bool = False, dtype: torch.dtype = torch.float8_e4m3fn) -> Scaled:
    """Scales are powers of two, so dividing by them rounds nothing, in any dtype."""
    # In float32: in bf16 one compiled kernel would see it rounded and another not, and their scales could differ.
    size = x.abs().float()
    largest = size.amax(-1, keepdim=True) if by_row else size.amax()
    # Added, since a clamp compiles to max.NaN, beside which ptxas 12.9 corrupts a transposed cast (core/assembler.py).
    above_zero = largest + 1e-20
    # Rounded up on the bits. Compiled kernels work a scale out again for every entry, where log2 and exp2 would show.
    bits = (above_zero / torch.finfo(dtype).max).view(torch.int32)
    scale = ((bits + _MANTISSA) & ~_MANTISSA).view(torch.float32)
    return Scaled((x * scale.reciprocal().to(x.dtype)).to(dtype), scale)


def saturated(x: Tensor) -> Tensor:
    """With no scale. What is too large becomes the largest number, where a plain cast could give NaN."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-largest, largest).to(torch.float8_e4m3fn)


def cast_within_one(x: Tensor) -> Scaled:
    """For probabilities, in float32. The wide format keeps them down to 3e-10.

    The narrow one stops at 2e-6, and in a large vocabulary a tenth of the mass can lie below that.
    """
    return Scaled((x * 2**15).to(torch.float8_e5m2), x.new_full((), 2**-15))


def matmul(a: Scaled, b: Scaled, dtype: torch.dtype, fast: bool = True) -> Tensor:
    """a @ b.T. `fast` adds up in reduced precision, which suits activations but not long sums of gradients."""
    left, right = a.data, b.data
    if short := -left.shape[1] % ALIGNMENT:
        left, right = (F.pad(each.view(torch.uint8), (0, short)).view(each.dtype) for each in (left, right))
    if a.scale.ndim == b.scale.ndim == 0:
        return torch._scaled_mm(left, right.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=fast)
    # Scales by row go on afterwards, in the next fused kernel: the plain matmul is the one that every FP8 GPU has.
    one = a.scale.new_ones(())
    product = torch._scaled_mm(left, right.T, one, one, out_dtype=dtype, use_fast_accum=fast)
    return (product * a.scale * b.scale.flatten()).to(dtype)


class TrainedLinear(torch.autograd.Function):
    """x @ weight.T for each weight, with all three products in FP8. Gradients take the format with the wider range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        # A copy is one thing that the compiler does not recompute: the backward pass would read the originals again.
        kept = [Scaled(data.new_empty(data.T.shape).copy_(data.T), scale) for data, scale in map(cast, (x, *weights))]
        ctx.save_for_backward(*(part for each in kept for part in each))
        inputs, *casts = (each.transposed() for each in kept)
        return tuple(matmul(inputs, each, x.dtype) for each in casts)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *weights = map(Scaled, ctx.saved_tensors[::2], ctx.saved_tensors[1::2])
        casts, of_x = [cast(each.contiguous(), dtype=torch.float8_e5m2) for each in grad_outputs], None
        if ctx.needs_input_grad[0]:
            parts = [
                matmul(each, weight, grad_outputs[0].dtype, fast=False)
                for each, weight in zip(casts, weights, strict=True)
            ]
            of_x = sum(parts[1:], parts[0])
        return of_x, *(matmul(each.transposed(), inputs, torch.float32, fast=False) for each in casts)
