"""Matrix products in 8-bit floating point. Call these from compiled code, so that the casts fuse into other kernels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.core.torch_internals import scaled_mm

ALIGNMENT = 16  # The kernels need the inner size and the output size to be multiples of this.
_MANTISSA = 2**23 - 1  # The mantissa bits of a float32.


class Scaled(NamedTuple):
    """The matrix `data * scale`."""

    data: Tensor  # [rows, columns] float8
    scale: Tensor  # float32: one number, or [rows, 1]

    def transposed(self) -> "Scaled":
        return Scaled(self.data.T.contiguous(), self.scale)


class Tiled(NamedTuple):
    """A matrix, or a stack of matrices, with a scale for each tile. FP8 checkpoints are published in this form."""

    data: Tensor  # [..., rows, columns] float8
    scales: Tensor  # [..., tiles down, tiles across] float32

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        down, across = self.scales.shape[-2:]
        tiles = self.data.float().unflatten(-1, (across, -1)).unflatten(-3, (down, -1))
        return (tiles * self.scales[..., None, :, None]).to(dtype).reshape(self.data.shape)


def cast(x: Tensor, by_row: bool = False, dtype: torch.dtype = torch.float8_e4m3fn) -> Scaled:
    """Quantize a matrix to FP8. The scales are powers of two, so dividing by them rounds nothing in any dtype."""
    # In bf16, one compiled kernel would see this rounded and another would not, and their scales could differ.
    size = x.abs().float()
    largest = size.amax(-1, keepdim=True) if by_row else size.amax()
    # A clamp would compile to max.NaN, beside which ptxas 12.9 corrupts a transposed cast (see core/devices.py).
    above_zero = largest + 1e-20
    # Round up on the bits. Compiled kernels recompute the scale for every entry, where log2 and exp2 would be slow.
    bits = (above_zero / torch.finfo(dtype).max).view(torch.int32)
    scale = ((bits + _MANTISSA) & ~_MANTISSA).view(torch.float32)
    return Scaled((x * scale.reciprocal().to(x.dtype)).to(dtype), scale)


def saturated(x: Tensor) -> Tensor:
    """Cast to FP8 with no scale. Too large a value becomes the largest number, where a plain cast may give NaN."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-largest, largest).to(torch.float8_e4m3fn)


def cast_within_one(x: Tensor) -> Scaled:
    """Quantize float32 probabilities to e5m2, which keeps them down to 3e-10.

    e4m3 stops at 2e-6, and in a large vocabulary a tenth of the probability mass can lie below that.
    """
    return Scaled((x * 2**15).to(torch.float8_e5m2), x.new_full((), 2**-15))


def matmul(a: Scaled, b: Scaled, dtype: torch.dtype, fast: bool = True) -> Tensor:
    """Return a @ b.T. `fast` accumulates in reduced precision, which suits activations but not sums of gradients."""
    left = a.data
    right = b.data
    padding = -left.shape[1] % ALIGNMENT
    if padding:
        left = _pad_columns(left, padding)
        right = _pad_columns(right, padding)
    if a.scale.ndim == b.scale.ndim == 0:
        return scaled_mm(left, right.T, a.scale, b.scale, dtype, fast)
    # Row scales are applied afterwards, in the next fused kernel, since not every FP8 GPU has a matmul that takes them.
    one = a.scale.new_ones(())
    product = scaled_mm(left, right.T, one, one, dtype, fast)
    return (product * a.scale * b.scale.flatten()).to(dtype)


def _pad_columns(data: Tensor, count: int) -> Tensor:
    return F.pad(data.view(torch.uint8), (0, count)).view(data.dtype)


class TrainedLinear(torch.autograd.Function):
    """Computes x @ weight.T for each weight, with the forward product and both backward products in FP8.

    Gradients use e5m2, the format with the wider range.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        # The compiler does not recompute a copy. Without one, the backward pass would read the originals again.
        kept = [Scaled(data.new_empty(data.T.shape).copy_(data.T), scale) for data, scale in map(cast, (x, *weights))]
        ctx.save_for_backward(*(part for each in kept for part in each))
        inputs, *cast_weights = (each.transposed() for each in kept)
        return tuple(matmul(inputs, weight, x.dtype) for weight in cast_weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *weights = map(Scaled, ctx.saved_tensors[::2], ctx.saved_tensors[1::2])
        grads = [cast(each.contiguous(), dtype=torch.float8_e5m2) for each in grad_outputs]
        grad_x = None
        if ctx.needs_input_grad[0]:
            parts = [
                matmul(grad, weight, grad_outputs[0].dtype, fast=False)
                for grad, weight in zip(grads, weights, strict=True)
            ]
            grad_x = sum(parts[1:], parts[0])
        return grad_x, *(matmul(grad.transposed(), inputs, torch.float32, fast=False) for grad in grads)
