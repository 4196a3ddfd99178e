"""Reading part of a safetensors file straight into a buffer, which the library cannot do."""

import json
import math
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32}


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # in the file

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def read_header(descriptor: int) -> dict[str, Entry]:
    """Raises ValueError for a file that is cut short, or is something else."""
    size, length = os.fstat(descriptor).st_size, int.from_bytes(os.pread(descriptor, 8, 0), "little")
    try:
        header = json.loads(os.pread(descriptor, min(length, 2**24), 8))
        entries = {
            name: Entry(_DTYPES[each["dtype"]], tuple(each["shape"]), 8 + length + each["data_offsets"][0])
            for name, each in header.items()
            if name != "__metadata__"
        }
        needed = max(each.offset + each.shape[0] * each.row_bytes for each in entries.values())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("its header is damaged") from error
    if size < needed:
        raise ValueError("it is cut short")
    return entries


def read_rows(descriptor: int, entry: Entry, first: int, out: Tensor) -> Tensor:
    """Fill `out`, which is contiguous, from that index of the first axis on."""
    if (out.dtype, out.shape[1:]) != (entry.dtype, entry.shape[1:]) or not 0 <= first <= entry.shape[0] - len(out):
        raise ValueError(f"it has {list(entry.shape)} of {entry.dtype}, not {list(out.shape)} of {out.dtype}")
    left, offset = bytes_of(out), entry.offset + first * entry.row_bytes
    while len(left):
        if not (count := os.preadv(descriptor, [left.data], offset)):
            raise ValueError("it is cut short")
        left, offset = left[count:], offset + count
    return out


def read_whole(descriptor: int, entry: Entry) -> Tensor:
    return read_rows(descriptor, entry, 0, torch.empty(entry.shape, dtype=entry.dtype))


def bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy()
