"""Identifying a target by its content: by all that decides its hidden states, and never by its name or place."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest, read_json
from dflash_ddp.core.pretrained import ADAPTER, base_of, load_config, load_tokenizer
from dflash_ddp.target.checkpoint_files import fetch, map_tensors, stamp_of, weight_files
from dflash_ddp.target.loading import merged

# No hidden state depends on these keys of config.json.
_INCIDENTAL = {
    "transformers_version",
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "initializer_range",
}
_RECURRENT = ("linear_conv", "mamba_", "conv_L_cache")  # The keys that size recurrent layers start like this.
_checksums: dict[str, str] = {}  # The weights' checksums by their files' stamp, so that a process reads them once.


@dataclass(frozen=True)
class TargetIdentity:
    commit: str | None  # The commit on the hub. A folder has none.
    config: dict[str, Any]  # The content of config.json.
    code: dict[str, str]  # A checksum of each Python file that the model runs.
    weights: str  # A checksum of all tensors, however they are divided into files.
    stamp: str  # The stamp of the files that this identity was made from.

    @property
    def fingerprint(self) -> str:
        """A hash that stands for the target in records that are only compared or published. It names no file."""
        return digest([self.weights, sorted(_flattened(self.config).items()), sorted(self.code.items())])

    @property
    def is_hybrid(self) -> bool:
        """Whether some of the target's layers are recurrent."""
        return any(name.rpartition(".")[2].startswith(_RECURRENT) for name in _flattened(self.config))


def pinned(target: TargetSettings) -> TargetSettings:
    """Return the target with its revision set to the commit that it means now. A folder is returned unchanged."""
    load_config(target)  # This comes first, since it gives a clearer message for a wrong name.
    if _is_folder(target):
        return target
    if fetch(target, ADAPTER):
        raise UserError(f"target.name={target.name} holds an adapter. Download it, and give its folder.")
    return replace(target, revision=_config_file(target).parent.name)  # The hub's cache names a folder by its commit.


def identify(target: TargetSettings, known: TargetIdentity | None = None) -> TargetIdentity:
    """Identify a pinned target. All its weights are read, unless they are the files that `known` was made from."""
    target = merged(target)
    commit = None if _is_folder(target) else target.revision
    if known and commit and commit == known.commit:
        return known
    files = weight_files(target)
    config_file = _config_file(target)
    stamp = stamp_of(files)
    if known:
        _checksums.setdefault(known.stamp, known.weights)
    if stamp not in _checksums:
        log.info(f"Fingerprinting the weights of {target.name}.")
        _checksums[stamp] = _weights_checksum(target, files)
    config = json.loads(config_file.read_bytes())
    code = {}
    if target.trust_remote_code and "auto_map" in config:
        code = {module.name: checksum(module) for module in config_file.parent.glob("*.py")}
    return TargetIdentity(commit, config, code, _checksums[stamp], stamp)


def difference(then: TargetIdentity, now: TargetIdentity, target: TargetSettings) -> str | None:
    """Say in words how the target has changed, or return None if both versions give the same hidden states."""
    if now.weights != then.weights:
        return f"its weights have changed (checksum {then.weights}, now {now.weights})"
    for name in sorted(then.code.keys() & now.code.keys()):
        if then.code[name] != now.code[name]:
            return f"its {name} has changed"
    if now.config == then.config:
        return None
    # Both configs pass through the installed transformers, since another release may have spelled a key differently.
    config_class = type(load_config(merged(target)))

    def normalized(config: dict[str, Any]) -> dict[str, Any]:
        own_copy = json.loads(json.dumps(config))
        return _flattened(config_class.from_dict(own_copy).to_dict())

    old = normalized(then.config)
    new = normalized(now.config)
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            return f"{name} in its config.json has changed from {old.get(name)} to {new.get(name)}"
    return None


def stop_tokens(target: TargetSettings) -> list[int]:
    """Return every token that ends an answer. Chat models often name their end of turn in only one of their files.

    Answers depend on these tokens but hidden states do not, so a record of answers keeps them beside the identity.
    """
    config = load_config(target)
    found = {load_tokenizer(target).eos_token_id}
    file = fetch(target, "generation_config.json") or fetch(base_of(target), "generation_config.json")
    generation_config = read_json(file) if file else vars(config)
    for keys in (generation_config, vars(config.get_text_config())):
        ids = keys.get("eos_token_id")
        found.update(ids if isinstance(ids, list) else [ids])
    return sorted(found - {None})


def version_of(target: TargetSettings) -> str:
    """Return the hash by which stored evaluation answers of format 1 name their target.

    Unlike a fingerprint, it also changes when the target's folder is copied.
    """
    plain = merged(pinned(target))
    config_checksum = checksum(_config_file(plain))
    weights_version = stamp_of(weight_files(plain)) if _is_folder(plain) else plain.revision
    return digest([config_checksum, weights_version])


def _is_folder(target: TargetSettings) -> bool:
    return Path(target.name).expanduser().is_dir()


def _config_file(target: TargetSettings) -> Path:
    file = fetch(target, "config.json")
    assert file, "load_config has read it"
    return file


def _weights_checksum(target: TargetSettings, files: list[Path]) -> str:
    def describe_tensors(file: Path) -> list[tuple[str, str, tuple[int, ...], str]]:
        described = []
        for name, tensor in map_tensors(target, file).items():
            data = tensor.flatten().view(torch.uint8).numpy().data
            described.append((name, str(tensor.dtype), tuple(tensor.shape), xxhash.xxh3_64_hexdigest(data)))
        return described

    # With a total, the last file is always announced. That is not worth a line for a small model.
    progress = Progress("Checked the target's files:", len(files) if len(files) > 20 else None)
    tensors = []
    with ThreadPoolExecutor(8) as pool:
        for described in pool.map(describe_tensors, files):
            tensors += described
            progress.advance()
    return digest(sorted(tensors))


def _flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the keys that matter, with the names of nested keys joined by dots."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}.")
        elif name not in _INCIDENTAL:
            flat[f"{prefix}{name}"] = value
    return flat
