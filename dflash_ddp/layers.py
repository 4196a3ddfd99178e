"""Arithmetic that the drafter and the fast target have in common."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions on [tokens, heads, size]. `table` is [2, tokens, 1, pairs]; channels past those stay."""
    (cos, sin), pairs = table, table.shape[-1]
    if 2 * pairs < x.shape[-1]:
        return torch.cat([rotate(x[..., : 2 * pairs], table), x[..., 2 * pairs :]], -1)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
