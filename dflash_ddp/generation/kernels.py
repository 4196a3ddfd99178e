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
STATE_BYTES = 128  # One program updates this much of each row of a recurrent state, with so many warps.
STATE_WARPS = 8


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    order: Tensor,
) -> Tensor:
    """Attends from one new token of each sequence to that sequence's span of the cache, at the speed of the memory.

    `query` and the result are [slots, kv heads, group, head size], and the cache is [tokens, kv heads, head size].
    torch's FlashAttention takes spans too, but it works on 128 queries at a time, and a key head here has about four.
    The slots are begun in `order`. With the longest first, the GPU is not left waiting for a few long ones at the end.
    """
    query = query.contiguous()
    slots, heads, group, size = query.shape
    rows = max(LEAST, triton.next_power_of_2(group))
    columns = max(LEAST, triton.next_power_of_2(size))
    tile = min(128, max(LEAST, TILE_ENTRIES // columns))
    output = torch.empty_like(query)
    kernel: Any = _attend[slots * heads,]
    kernel(query, keys, values, starts, lengths, order, output, scale, heads, group, size, rows, columns, tile)
    return output


@triton.jit
def _attend(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    query,
    keys,
    values,
    starts,
    lengths,
    order,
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
    slot = tl.load(order + tl.program_id(0) // heads)
    head = tl.program_id(0) % heads
    start = tl.load(starts + slot)
    length = tl.load(lengths + slot).to(tl.int32)
    row = tl.arange(0, rows)[:, None]
    column = tl.arange(0, columns)[None, :]
    own = ((slot * heads + head) * group + row) * size + column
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


def delta_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, step_size: Tensor
) -> Tensor:
    """Applies the gated delta rule to one new token in each slot, and returns the output [slots, heads, value size].

    `state` is [slots, heads, key size, value size]. It is read and written once, in place, which is nearly all of a
    hybrid's traffic while it decodes. fla's kernel writes a new state, which would have to be copied back.
    """
    slots, heads, key_size, value_size = state.shape
    output = torch.empty_like(value)
    rows = triton.next_power_of_2(key_size)
    columns = min(STATE_BYTES // state.itemsize, triton.next_power_of_2(value_size))
    group = heads // key.shape[1]
    kernel: Any = _delta_step[slots * heads, triton.cdiv(value_size, columns)]
    sizes = group, key_size, value_size, rows, columns
    kernel(state, query, key, value, log_decay, step_size, output, *sizes, num_warps=STATE_WARPS)
    return output


@triton.jit
def _delta_step(  # type: ignore[no-untyped-def]
    states,
    queries,
    keys,
    values,
    log_decays,
    step_sizes,
    output,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
):
    """Each program updates some columns of one head's state in one slot."""
    head = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, rows)[:, None]
    column = tl.program_id(1) * columns + tl.arange(0, columns)[None, :]
    in_state = (head * key_size + row) * value_size + column
    in_key = head // group * key_size + row
    in_value = head * value_size + column
    real = (row < key_size) & (column < value_size)
    state = tl.load(states + in_state, real, 0.0).to(tl.float32) * tl.exp(tl.load(log_decays + head))
    key = tl.load(keys + in_key, row < key_size, 0.0).to(tl.float32)
    query = tl.load(queries + in_key, row < key_size, 0.0).to(tl.float32) * key_size**-0.5
    value = tl.load(values + in_value, column < value_size, 0.0).to(tl.float32)
    state += key * ((value - tl.sum(key * state, 0, keep_dims=True)) * tl.load(step_sizes + head).to(tl.float32))
    tl.store(states + in_state, state.to(states.dtype.element_ty), real)
    read = tl.sum(query * state, 0, keep_dims=True)
    tl.store(output + in_value, read.to(output.dtype.element_ty), column < value_size)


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
