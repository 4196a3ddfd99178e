"""The files of a model's weights, and the tensors in them."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_config, loading

# In the order in which transformers looks for them.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def fetch(target: TargetSettings, file: str) -> Path | None:
    """From the target's folder, or through the hub's cache. None where the target has no such file."""
    with loading(target) as name:
        if Path(name).is_dir():
            return Path(name, file) if Path(name, file).is_file() else None
        try:
            return Path(hf_hub_download(name, file, revision=target.revision))
        except EntryNotFoundError:
            return None


def weight_files(target: TargetSettings) -> list[Path]:
    """Those that transformers would load."""
    own_name = getattr(load_config(target), "transformers_weights", None)
    entry = next(filter(None, (fetch(target, name) for name in ([own_name] if own_name else _ENTRIES))), None)
    if entry is None:
        raise UserError(f"target.name={target.name} cannot be loaded. It has no {_ENTRIES[0]}, nor an index of shards.")
    if entry.suffix != ".json":
        return [entry]
    with loading(target), ThreadPoolExecutor(8) as pool:
        names = sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))
        files = list(pool.map(lambda name: fetch(target, name), names))
    if None in files:
        raise UserError(f"target.name={target.name} cannot be loaded. It lacks {names[files.index(None)]}.")
    return [file for file in files if file]


def map_tensors(target: TargetSettings, file: Path) -> dict[str, Tensor]:
    """They are read from disk only as they are used."""
    with loading(target):
        return (
            load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True, mmap=True)
        )


def tensor_mapper(target: TargetSettings, file: Path) -> Callable[[str], Tensor]:
    """By name. `map_tensors` touches a page of every tensor, and a page may be megabytes."""
    if file.suffix != ".safetensors":
        return map_tensors(target, file).__getitem__
    with loading(target):
        return safe_open(file, "pt").get_tensor


def stamp_of(files: list[Path]) -> str:
    """Of their places, sizes and times: while it stays, they need not be read again."""
    stats = [(file.resolve(), file.stat()) for file in files]
    return digest([(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])
