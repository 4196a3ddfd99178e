"""A Triton kernel for NorMuon's passes that mix float16 and float32, which torch runs at a third of memory speed."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

TILE = 64


def scaled_sum(out: Tensor, matrix: Tensor, by_row: Tensor, kept: float = 0.0) -> None:
    """Sets `out` to `kept * out + by_row * matrix`. `by_row` is [rows, 1], and any of them may have any strides."""
    kernel: Any = _scaled_sum[triton.cdiv(out.shape[1], TILE), triton.cdiv(len(out), TILE)]
    strides = *out.stride(), *matrix.stride(), by_row.stride(0)
    kernel(out, matrix, by_row, kept, *out.shape, *strides, kept != 0, TILE)


@triton.jit
def _scaled_sum(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    out,
    matrix,
    by_row,
    kept,
    rows,
    columns,
    out_down,
    out_across,
    matrix_down,
    matrix_across,
    by_row_down,
    keeps: tl.constexpr,
    tile: tl.constexpr,
):
    row = (tl.program_id(1) * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    column = (tl.program_id(0) * tile + tl.arange(0, tile)).to(tl.int64)[None, :]
    real = (row < rows) & (column < columns)
    place = out + row * out_down + column * out_across
    value = tl.load(matrix + row * matrix_down + column * matrix_across, real).to(tl.float32)
    value *= tl.load(by_row + row * by_row_down, row < rows)
    if keeps:
        value += kept * tl.load(place, real)
    tl.store(place, value.to(out.dtype.element_ty), real)
