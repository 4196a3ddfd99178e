"""Reading part of a safetensors file straight into a buffer, which the safetensors library cannot do."""

import json
import math
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LENGTH_BYTES = 8  # A file starts with the length of its JSON header, in this many bytes.
_LARGEST_HEADER_BYTES = 2**24
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
}


class Entry(NamedTuple):
    """One tensor, as the file's header describes it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # in bytes, from the start of the file

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def read_header(descriptor: int) -> dict[str, Entry]:
    """Return the file's tensors by name. Raise ValueError if the file is cut short, or is not a safetensors file."""
    file_bytes = os.fstat(descriptor).st_size
    header_bytes = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
    data_start = _LENGTH_BYTES + header_bytes
    try:
        header = json.loads(os.pread(descriptor, min(header_bytes, _LARGEST_HEADER_BYTES), _LENGTH_BYTES))
        entries = {
            name: Entry(_DTYPES[each["dtype"]], tuple(each["shape"]), data_start + each["data_offsets"][0])
            for name, each in header.items()
            if name != "__metadata__"
        }
        data_end = max(each.offset + each.shape[0] * each.row_bytes for each in entries.values())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("its header is damaged") from error
    if file_bytes < data_end:
        raise ValueError("it is cut short")
    return entries


def read_rows(descriptor: int, entry: Entry, first: int, out: Tensor) -> Tensor:
    """Fill `out`, which must be contiguous, from index `first` of the stored tensor's first axis onwards."""
    same_layout = out.dtype == entry.dtype and out.shape[1:] == entry.shape[1:]
    if not same_layout or not 0 <= first <= entry.shape[0] - len(out):
        raise ValueError(f"it has {list(entry.shape)} of {entry.dtype}, not {list(out.shape)} of {out.dtype}")
    unfilled = bytes_of(out)
    offset = entry.offset + first * entry.row_bytes
    while len(unfilled):
        count = os.preadv(descriptor, [unfilled.data], offset)
        if not count:
            raise ValueError("it is cut short")
        unfilled = unfilled[count:]
        offset += count
    return out


def read_whole(descriptor: int, entry: Entry) -> Tensor:
    return read_rows(descriptor, entry, 0, torch.empty(entry.shape, dtype=entry.dtype))


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Return a view of a contiguous CPU tensor's memory."""
    return tensor.view(-1).view(torch.uint8).numpy()
