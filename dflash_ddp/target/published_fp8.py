"""Keeping a published FP8 checkpoint in FP8, inside transformers' own model.

transformers renames and joins the tensors only once it has dequantized them. So each matrix is rounded again as its
publisher did it, and is kept that way only where this loses nothing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dflash_ddp.core.fp8 import Tiled
from dflash_ddp.target.piecewise import Keeping
from dflash_ddp.target.taps import decoder_of

ROUNDING = 2**-6  # A few times bf16's, and a quarter of the least step between two FP8 numbers.


class Dequantizing(nn.Module):
    """A parametrization: the owner's code sees a plain matrix, which exists only while it is used."""

    scales: Tensor

    def __init__(self, scales: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scales", scales)
        self.dtype = dtype

    def forward(self, data: Tensor) -> Tensor:
        return Tiled(data, self.scales).dequantized(self.dtype)


class KeptInFp8:
    def __init__(self, quantization: dict[str, Any]) -> None:
        self._tile = quantization.get("weight_block_size")
        self._powers_of_two = quantization.get("scale_fmt") == "ue8m0"
        self._kept: dict[tuple[nn.Module, str], Dequantizing] = {}

    def keeping(self, model: Any) -> Keeping:
        return {
            (owner, name): partial(self._rounded, owner, name)
            for owner in decoder_of(model).layers.modules()
            for name, weight in owner.named_parameters(recurse=False)
            if weight.ndim > 1
        }

    def finish(self) -> None:
        for (owner, name), dequantizing in self._kept.items():
            parametrize.register_parametrization(owner, name, dequantizing, unsafe=True)

    def _rounded(self, owner: nn.Module, name: str, weight: Tensor) -> Tensor:
        rows, columns = self._tile or weight.shape[-2:]
        if weight.shape[-2] % rows or weight.shape[-1] % columns:
            return weight
        tiles = weight.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
        scales = tiles.abs().amax((-3, -1), keepdim=True).float().clamp_min(1e-20) / 448
        scales = scales.log2().ceil().exp2() if self._powers_of_two else scales
        exact = tiles / scales
        data = exact.to(torch.float8_e4m3fn)
        if (data.float().sub_(exact).abs_() > exact.abs_().mul_(ROUNDING)).any():
            return weight
        self._kept[owner, name] = Dequantizing(scales[..., 0, :, 0], weight.dtype)
        return data.reshape(weight.shape)


def as_stored(owner: Any, name: str = "weight") -> Tensor | Tiled:
    if not parametrize.is_parametrized(owner, name):
        return getattr(owner, name).detach()
    kept = owner.parametrizations[name]
    return Tiled(kept.original.detach(), kept[0].scales)
