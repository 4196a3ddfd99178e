"""All experts' matmuls in one kernel, in bf16 or FP8. Importing this module needs Triton.

The kernel gathers its inputs and scatters its outputs itself. torch's grouped matmul needs both to be sorted by expert,
and copying them takes about as long as multiplying them. `kernels.grouped_matmul` describes the arguments.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_ddp.core.fp8 import Scaled

# The shape of a tile. Of fifteen that were timed on an H100, this was the fastest for both products, in bf16 and FP8.
ROWS = 128
COLUMNS = 256
DEPTH_BYTES = 128
WARPS = 8
STAGES = 4


def multiply(x: Tensor | Scaled, weights: Tensor | Scaled, pairs: Tensor, starts: Tensor, gated: bool) -> Tensor:
    x, x_scales = x if isinstance(x, Scaled) else (x, None)
    weights, weight_scales = weights if isinstance(weights, Scaled) else (weights, None)
    experts, width, depth = weights.shape
    out = x.new_empty(len(pairs), width // 2 if gated else width, dtype=torch.bfloat16)
    gpu: Any = torch.cuda.get_device_properties(x.device)
    stages = min(STAGES, gpu.shared_memory_per_block_optin // ((ROWS + COLUMNS) * DEPTH_BYTES))
    # This is an upper bound, since each expert's last tile may be nearly empty. The surplus programs do nothing.
    tiles_down = len(pairs) // ROWS + experts
    kernel: Any = _multiply[tiles_down * triton.cdiv(width, COLUMNS),]
    kernel(
        x.contiguous(),
        x_scales,
        weights.contiguous(),
        weight_scales,
        out,
        pairs,
        starts,
        experts=experts,
        padded_experts=triton.next_power_of_2(experts),
        pairs_per_input=len(pairs) // len(x),
        width=width,
        depth=depth,
        gated=gated,
        rows=ROWS,
        columns=COLUMNS,
        step=DEPTH_BYTES // x.itemsize,
        num_warps=WARPS,
        num_stages=stages,
    )
    return out


@triton.jit
def _multiply(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    x,
    x_scales,
    weights,
    weight_scales,
    out,
    pairs,
    starts,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    pairs_per_input: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    gated: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
):
    """Each program computes one tile: `rows` of one expert's pairs, by `columns` of that expert's outputs."""
    # Find the expert that this tile belongs to.
    across: tl.constexpr = (width + columns - 1) // columns
    tile = tl.program_id(0) // across
    first_column = tl.program_id(0) % across * columns
    each = tl.arange(0, padded_experts)
    firsts = tl.load(starts + each, each < experts, 0)
    ends = tl.load(starts + each + 1, each < experts, 0)
    tiles = (ends - firsts + rows - 1) // rows
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= experts:
        return

    # Find the tile's inputs, and its part of the expert's matrix.
    end = tl.load(starts + expert + 1)
    place = tl.load(starts + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * rows + tl.arange(0, rows)
    pair = tl.load(pairs + tl.minimum(place, end - 1))
    source = pair // pairs_per_input
    column = (first_column + tl.arange(0, columns)) % width
    if gated:  # Make each gate and its up projection neighbours, so that one thread holds both.
        column = column // 2 + column % 2 * (width // 2)
    column = column + expert.to(tl.int64) * width

    # Multiply them.
    inner = tl.arange(0, step)[None, :]
    left = x + source[:, None] * depth + inner
    right = weights + column[:, None] * depth + inner
    total = tl.zeros([rows, columns], tl.float32)
    for done in range(0, depth, step):
        if depth % step == 0:
            total = tl.dot(tl.load(left + done), tl.load(right + done).T, total)
        else:
            inside = inner < depth - done
            total = tl.dot(tl.load(left + done, inside, 0.0), tl.load(right + done, inside, 0.0).T, total)
    if x_scales is not None:
        total *= tl.load(x_scales + source)[:, None] * tl.load(weight_scales + column)[None, :]

    # Apply SwiGLU if it was asked for, and store each pair's result under its number.
    halved: tl.constexpr = 2 if gated else 1
    if gated:
        gate, up = tl.split(tl.reshape(total, [rows, columns // 2, 2]))
        total = gate * tl.sigmoid(gate) * up
    output = first_column // halved + tl.arange(0, columns // halved)[None, :]
    real = (place < end)[:, None] & (output < width // halved)
    tl.store(out + pair[:, None] * (width // halved) + output, total.to(tl.bfloat16), real)
