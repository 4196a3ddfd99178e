"""The target's files, read without building the model."""

import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from dflash_ddp.config.target_keys import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts, load_config, loading
from dflash_ddp.core.vocabulary import Vocabulary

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


def read_vocabulary(target: TargetSettings, facts: TargetFacts) -> Vocabulary:
    """On the host, in the dtype that they are stored in. Families name them variously, so they are found by shape."""
    matrices: dict[str, Tensor] = {}
    for file in weight_files(target):
        stored = map_tensors(target, file)
        for name, tensor in stored.items():
            # Layers that predict further tokens may have copies of their own.
            if tensor.shape == (facts.vocab_size, facts.hidden_size) and not {"layers", "mtp"} & set(name.split(".")):
                matrices[name] = _dequantized(tensor, stored.get(f"{name}_scale_inv"))
    names = sorted(matrices, key=lambda name: "head" in name or not ("embed" in name or "wte" in name))
    if len(names) not in (1, 2):
        raise UserError(
            f"target.name={target.name} stores {len(names)} matrices of {facts.vocab_size} by {facts.hidden_size}, "
            "where an embedding and perhaps a head were expected. docs/targets.md lists the families that work."
        )
    embedding, head = matrices[names[0]], matrices[names[-1]]  # A tied head is stored once.
    return Vocabulary(embedding, head, facts.embedding_scale, facts.logit_scale, facts.logit_cap)


def read_layer(target: TargetSettings, index: int, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Those of a layer's tensors that have these names within the layer, and these shapes. They stay on the host."""
    found: dict[str, Tensor] = {}
    for file in weight_files(target):
        stored = map_tensors(target, file)
        for name, tensor in stored.items():
            model, _, within = name.partition(f"layers.{index}.")
            if tensor.shape == shapes.get(within) and not re.search("vis|audio|mtp", model):  # Those have layers too.
                found[within] = _dequantized(tensor, stored.get(f"{name}_scale_inv"))
    return found


def _dequantized(weight: Tensor, scales: Tensor | None) -> Tensor:
    """Published FP8 has a scale for each tile."""
    if scales is None:
        return weight
    tiles = weight.float().unflatten(1, (scales.shape[1], -1)).unflatten(0, (scales.shape[0], -1))
    return (tiles * scales[:, None, :, None]).view(weight.shape)
