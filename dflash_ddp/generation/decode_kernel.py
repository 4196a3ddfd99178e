"""Attention of one new token for each sequence, at the speed of the GPU's memory. Importing this needs Triton.

torch's FlashAttention takes spans too, but it works on 128 queries at a time, where a key head here has about four.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ENTRIES = 8192  # of the keys that are read at a time
LEAST = 16  # rows and columns in a product on the tensor cores


def attend(query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """`query` and the result are [slots, kv heads, group, head size]; the cache is [tokens, kv heads, head size]."""
    query, (slots, heads, group, size) = query.contiguous(), query.shape
    rows, columns = (max(LEAST, triton.next_power_of_2(each)) for each in (group, size))
    output, tile = torch.empty_like(query), min(128, max(LEAST, TILE_ENTRIES // columns))
    kernel: Any = _attend[slots * heads,]
    kernel(query, keys, values, starts, lengths, output, scale, heads, group, size, rows, columns, tile)
    return output


@triton.jit
def _attend(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    query,
    keys,
    values,
    starts,
    lengths,
    output,
    scale,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
):
    """One program for each key head of each slot, with a running softmax."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start, length = tl.load(starts + slot), tl.load(lengths + slot).to(tl.int32)
    row, column = tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :]
    own, real = (tl.program_id(0) * group + row) * size + column, (row < group) & (column < size)
    # An FP8 cache is multiplied in float16, which the GPU converts it to in one instruction for each pair.
    dtype: tl.constexpr = tl.float16 if keys.dtype.element_ty == tl.float8e4nv else keys.dtype.element_ty
    asking = tl.load(query + own, real, 0.0).to(dtype)
    peak, total = tl.full([rows], -float("inf"), tl.float32), tl.zeros([rows], tl.float32)
    mixed = tl.zeros([rows, columns], tl.float32)
    for first in range(0, length, tile):
        token = first + tl.arange(0, tile)
        place, seen = (
            ((start + token[:, None]) * heads + head) * size + column,
            (token[:, None] < length) & (column < size),
        )
        scores = tl.dot(asking, tl.trans(tl.load(keys + place, seen, 0.0).to(dtype))) * scale
        scores = tl.where(token[None, :] < length, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, faded = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = mixed * faded[:, None] + tl.dot(weights.to(dtype), tl.load(values + place, seen, 0.0).to(dtype))
        peak, total = higher, total * faded + tl.sum(weights, 1)
    tl.store(output + own, (mixed / total[:, None]).to(output.dtype.element_ty), real)
