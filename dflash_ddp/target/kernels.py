"""The fast path's two attention kernels, softmax and linear. Each stays within a conversation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Bounds(NamedTuple):
    starts: Tensor  # [conversations + 1] int32 on the GPU: where each starts, then the row's length
    starts_on_host: Tensor
    longest: int


def attention(inputs: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """Causal attention of queries, keys and values, each [tokens, its heads, head size]."""
    # The operator behind torch's varlen_attn, whose own arguments differ between the versions that we support.
    flash = torch.ops.aten._flash_attention_forward
    return flash(*inputs, bounds.starts, bounds.starts, bounds.longest, bounds.longest, 0.0, True, False)[0]


def delta_rule(inputs: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """Of unit queries and keys, values, log decay and step size, each [tokens, its heads, ...]."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    batched = (each[None] for each in inputs)
    return chunk_gated_delta_rule(*batched, cu_seqlens=bounds.starts, cu_seqlens_cpu=bounds.starts_on_host)[0][0]
