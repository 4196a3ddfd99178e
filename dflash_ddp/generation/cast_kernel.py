"""`fp8.cast` by row as one kernel, for code that is not compiled. Importing this needs Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_ddp.core.fp8 import Scaled

WARP_ENTRIES, MOST_WARPS = 1024, 16


def cast_rows(x: Tensor) -> Scaled:
    x, (rows, width) = x.contiguous(), x.shape
    data, scale = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(rows, 1, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    kernel: Any = _cast_row[rows,]
    kernel(x, data, scale, width, columns, num_warps=min(MOST_WARPS, max(1, columns // WARP_ENTRIES)))
    return Scaled(data, scale)


@triton.jit
def _cast_row(x, data, scales, width: tl.constexpr, columns: tl.constexpr):  # type: ignore[no-untyped-def]
    """One program for each row, which it reads once. The scale is rounded up to a power of two, on its bits."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, columns)
    entries = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    exact = tl.div_rn(tl.max(tl.abs(entries), 0) + 1e-20, 448.0)
    scale = ((exact.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    tl.store(data + row * width + column, (entries * tl.div_rn(1.0, scale)).to(tl.float8e4nv), column < width)
