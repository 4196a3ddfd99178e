"""The files of the target's weights: finding them, mapping their tensors, and reading a matrix that is quantized."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_config, loading

MATRIX_NAMES = ("weight", "weight_packed", "qweight")  # What the various formats call a linear layer's main tensor.
# transformers looks for these files in this order.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)  # The value of each e2m1 code.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of eight neighbouring codes lies in an AWQ word.


def fetch(target: TargetSettings, file: str) -> Path | None:
    """Find a file in the target's folder, or download it to the hub's cache. Return None if there is no such file."""
    with loading(target) as name:
        if Path(name).is_dir():
            path = Path(name, file)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(name, file, revision=target.revision))
        except EntryNotFoundError:
            return None


def weight_files(target: TargetSettings) -> list[Path]:
    """Return the files that transformers would load, downloading them if necessary."""
    entry = _entry_file(target)
    if entry.suffix != ".json":
        return [entry]
    with loading(target), ThreadPoolExecutor(8) as pool:
        names = sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))
        files = list(pool.map(lambda name: fetch(target, name), names))
    if None in files:
        raise UserError(f"target.name={target.name} cannot be loaded. It lacks {names[files.index(None)]}.")
    return [file for file in files if file]


def _entry_file(target: TargetSettings) -> Path:
    """Return the one file of weights, or the index of its shards."""
    named_in_config = getattr(load_config(target), "transformers_weights", None)
    for name in [named_in_config] if named_in_config else _ENTRIES:
        file = fetch(target, name)
        if file:
            return file
    raise UserError(f"target.name={target.name} cannot be loaded. It has no {_ENTRIES[0]}, nor an index of shards.")


def stamp_of(files: list[Path]) -> str:
    """Hash the files' paths, sizes and times. While this stamp stays the same, they need not be read again."""
    stats = [(file.resolve(), file.stat()) for file in files]
    return digest([(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])


def map_tensors(target: TargetSettings, file: Path) -> dict[str, Tensor]:
    """Map a file's tensors into memory. They are read from disk only as they are used."""
    with loading(target):
        if file.suffix == ".safetensors":
            return load_file(file)
        return torch.load(file, "cpu", weights_only=True, mmap=True)


def tensor_mapper(target: TargetSettings, file: Path) -> Callable[[str], Tensor]:
    """Return a function that maps one tensor by name. `map_tensors` touches a page of each, which may be megabytes."""
    if file.suffix != ".safetensors":
        return map_tensors(target, file).__getitem__
    with loading(target):
        return safe_open(file, "pt").get_tensor


def quantization_of(config: Any) -> dict[str, Any]:
    """Return a model's quantization_config, which is empty for plain weights."""
    given = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return given or {}


def read_matrix(stored: Mapping[str, Tensor], module: str) -> Tensor:
    """Return a module's matrix as [outputs, inputs], dequantized. A plain matrix keeps its dtype, and is not copied."""

    def part(*names: str) -> Any:
        """Return the first of these tensors that the module has, or None."""
        for name in names:
            if f"{module}.{name}" in stored:
                return stored[f"{module}.{name}"]
        return None

    if part("qweight") is not None:
        return _from_gptq_or_awq(part("qweight"), part("qzeros"), part("scales"), part("g_idx"))
    weight = part("weight", "weight_packed")
    scales = part("weight_scale_inv", "weight_scale")
    if scales is None:
        return weight

    if weight.dtype == torch.uint8:  # NVFP4 and MXFP4 pack two codes in a byte.
        weight = torch.tensor(_FP4_VALUES)[_unpacked(weight, 4).int()]
    elif weight.dtype == torch.int32:
        weight = _from_compressed_tensors(weight, int(part("weight_shape")[1]), part("weight_zero_point"))

    # A scale that is stored in one byte is a power of two, with an exponent bias of 127.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if part("weight_scale_2") is not None:
        scales = scales * part("weight_scale_2")
    if part("weight_global_scale") is not None:
        scales = scales / part("weight_global_scale")
    if scales.ndim != 2:  # There is one scale for each output, or one for the whole matrix.
        scales = scales.reshape(-1, 1)
    tiles = weight.float().unflatten(1, (scales.shape[1], -1)).unflatten(0, (scales.shape[0], -1))
    return (tiles * scales[:, None, :, None]).reshape(weight.shape)


def _from_compressed_tensors(words: Tensor, inputs: int, zero_words: Tensor | None) -> Tensor:
    """Unpack the signed integers of the compressed-tensors format, and subtract their zero points."""
    bits = 32 * words.shape[1] // inputs
    offset = 2 ** (bits - 1)
    weight = _unpacked(words, bits)[:, :inputs].float() - offset
    if zero_words is not None:
        zeros = _unpacked(zero_words.T, bits).T[: len(weight)].float() - offset
        weight -= zeros.repeat_interleave(inputs // zeros.shape[1], 1)
    return weight


def _from_gptq_or_awq(words: Tensor, zero_words: Tensor, scales: Tensor, group_of_input: Tensor | None) -> Tensor:
    """Dequantize either format. Both store the transpose of the matrix."""
    groups, outputs = scales.shape
    bits = 32 * zero_words.shape[1] // outputs
    if words.shape[1] == outputs:  # GPTQ packs along the inputs, and stores each zero point minus one.
        codes = _unpacked(words.T, bits).T
        zeros = _unpacked(zero_words, bits).float() + 1
    else:
        codes = _unpacked_awq(words, bits)
        zeros = _unpacked_awq(zero_words, bits)
    if group_of_input is None:
        group_of_input = torch.arange(len(codes)) * groups // len(codes)
    return ((codes.float() - zeros[group_of_input]) * scales[group_of_input]).T


def _unpacked_awq(words: Tensor, bits: int) -> Tensor:
    return _unpacked(words, bits).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Split each word into codes along the last axis, with the lowest bits first."""
    if bits not in (2, 4, 8):
        raise UserError(f"target.name stores weights of {counted(bits, 'bit')}, which cannot be read; 2, 4 and 8 can.")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    mask = 2**bits - 1
    return ((words.contiguous().view(torch.uint8)[..., None] >> shifts) & mask).flatten(1)
