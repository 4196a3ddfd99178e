"""Arithmetic that the drafter and the fast target have in common, and how both compile it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dflash_ddp.core.assembler import choose_assembler

_INDUCTOR: dict[str, Any] = {
    "use_fast_math": True,  # The GPU's own exp, good to about 1e-6. The library's makes the head's kernels slow.
    "realize_reads_threshold": 6,  # Or the rotary's gradient is written out in float32.
}


def graph(function: Callable[..., Any], compiled: bool, **options: Any) -> Callable[..., Any]:
    """Compiled whole and for one shape, so that nothing falls back to eager code unseen."""
    if not compiled:
        return function
    choose_assembler()
    return torch.compile(function, dynamic=False, fullgraph=True, options=_INDUCTOR | options)


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions on [tokens, heads, size]. `table` is [2, tokens, 1, pairs]; channels past those stay."""
    (cos, sin), pairs = table, table.shape[-1]
    if 2 * pairs < x.shape[-1]:
        return torch.cat([rotate(x[..., : 2 * pairs], table), x[..., 2 * pairs :]], -1)
    # With no concatenation, so that it compiles into one kernel with the norm before it.
    halves, sign = x.unflatten(-1, (2, pairs)), torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos[..., None, :] + halves.flip(-2) * (sin[..., None, :] * sign)).flatten(-2).to(x.dtype)
