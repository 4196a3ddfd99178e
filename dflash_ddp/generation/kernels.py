"""The Triton kernels of a decoding step. Importing this module needs Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_ddp.core.fp8 import Scaled

TILE_ENTRIES = 8192  # This many entries of the keys are read at a time.
LEAST = 16  # A product on the tensor cores has at least this many rows and columns.
WARP_ENTRIES = 1024  # The cast gives each warp about this many entries of a row.
MOST_WARPS = 16


def attend(query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """Attends from one new token of each sequence to that sequence's span of the cache, at the speed of the memory.

    `query` and the result are [slots, kv heads, group, head size], and the cache is [tokens, kv heads, head size].
    torch's FlashAttention takes spans too, but it works on 128 queries at a time, and a key head here has about four.
    """
    query = query.contiguous()
    slots, heads, group, size = query.shape
    rows = max(LEAST, triton.next_power_of_2(group))
    columns = max(LEAST, triton.next_power_of_2(size))
    tile = min(128, max(LEAST, TILE_ENTRIES // columns))
    output = torch.empty_like(query)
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
    """Each program handles one key head of one slot, with a running softmax."""
    slot = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    start = tl.load(starts + slot)
    length = tl.load(lengths + slot).to(tl.int32)
    row = tl.arange(0, rows)[:, None]
    column = tl.arange(0, columns)[None, :]
    own = (tl.program_id(0) * group + row) * size + column
    real = (row < group) & (column < size)
    # An FP8 cache is multiplied in float16, which the GPU converts it to in one instruction for each pair.
    dtype: tl.constexpr = tl.float16 if keys.dtype.element_ty == tl.float8e4nv else keys.dtype.element_ty
    queries = tl.load(query + own, real, 0.0).to(dtype)
    peak = tl.full([rows], -float("inf"), tl.float32)
    total = tl.zeros([rows], tl.float32)
    summed = tl.zeros([rows, columns], tl.float32)
    for first in range(0, length, tile):
        token = first + tl.arange(0, tile)
        place = ((start + token[:, None]) * heads + head) * size + column
        seen = (token[:, None] < length) & (column < size)
        scores = tl.dot(queries, tl.trans(tl.load(keys + place, seen, 0.0).to(dtype))) * scale
        scores = tl.where(token[None, :] < length, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        faded = tl.exp(peak - higher)
        summed = summed * faded[:, None] + tl.dot(weights.to(dtype), tl.load(values + place, seen, 0.0).to(dtype))
        peak = higher
        total = total * faded + tl.sum(weights, 1)
    tl.store(output + own, (summed / total[:, None]).to(output.dtype.element_ty), real)


def cast_rows(x: Tensor) -> Scaled:
    """Does `fp8.cast` by row in one kernel, for code that is not compiled."""
    x = x.contiguous()
    rows, width = x.shape
    data = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(rows, 1, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    kernel: Any = _cast_row[rows,]
    kernel(x, data, scale, width, columns, num_warps=min(MOST_WARPS, max(1, columns // WARP_ENTRIES)))
    return Scaled(data, scale)


@triton.jit
def _cast_row(x, data, scales, width: tl.constexpr, columns: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each program reads one row once. The scale is rounded up to a power of two, by arithmetic on its bits."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, columns)
    entries = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    exact = tl.div_rn(tl.max(tl.abs(entries), 0) + 1e-20, 448.0)
    scale = ((exact.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    tl.store(data + row * width + column, (entries * tl.div_rn(1.0, scale)).to(tl.float8e4nv), column < width)
