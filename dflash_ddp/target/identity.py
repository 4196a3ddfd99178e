"""A target by its content: all that decides its hidden states, and nothing of its name or place."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.files import checksum, digest, read_json
from dflash_ddp.core.pretrained import base_of, load_config, load_tokenizer
from dflash_ddp.target.checkpoint_files import fetch, map_tensors, stamp_of, weight_files
from dflash_ddp.target.merging import merged, refuse_adapter_on_the_hub

# Keys of config.json that no hidden state depends on.
_INCIDENTAL = {"transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"}
_RECURRENT = ("linear_conv", "mamba_", "conv_L_cache")  # how the keys that size recurrent layers begin
_checksums: dict[str, str] = {}  # of weights, by the stamp of their files, so that a process reads them once


@dataclass(frozen=True)
class TargetIdentity:
    commit: str | None  # on the hub; None for a folder
    config: dict[str, Any]  # its config.json
    code: dict[str, str]  # a checksum of each Python file that it runs
    weights: str  # a checksum of every tensor, however they are divided into files
    stamp: str  # of the files that it was made from

    @property
    def fingerprint(self) -> str:
        """Stands for the target in a record that is only compared or published. It names no file and no commit."""
        return digest([self.weights, sorted(_flat(self.config).items()), sorted(self.code.items())])

    @property
    def is_hybrid(self) -> bool:
        return any(name.rpartition(".")[2].startswith(_RECURRENT) for name in _flat(self.config))


def pinned(target: TargetSettings) -> TargetSettings:
    """With the commit that its revision means now. A folder has none."""
    load_config(target)  # A wrong name gets a clearer message there.
    if Path(target.name).expanduser().is_dir():
        return target
    refuse_adapter_on_the_hub(target)
    return replace(target, revision=_config_file(target).parent.name)


def identify(target: TargetSettings, known: TargetIdentity | None = None) -> TargetIdentity:
    """`target` is pinned. Its weights are read whole, unless they are the very files that `known` was made from."""
    target = merged(target)
    commit = None if Path(target.name).expanduser().is_dir() else target.revision
    if known and commit and commit == known.commit:
        return known
    files, config_file = weight_files(target), _config_file(target)
    stamp = stamp_of(files)
    if known:
        _checksums.setdefault(known.stamp, known.weights)
    if stamp not in _checksums:
        log.info(f"Fingerprinting the weights of {target.name}.")
        _checksums[stamp] = _weights_checksum(target, files)
    weights = _checksums[stamp]
    config = json.loads(config_file.read_bytes())
    modules = config_file.parent.glob("*.py") if target.trust_remote_code and "auto_map" in config else ()
    return TargetIdentity(commit, config, {module.name: checksum(module) for module in modules}, weights, stamp)


def stop_tokens(target: TargetSettings) -> list[int]:
    """Every token that ends an answer. Chat models often name their end of turn in only one of these places.

    Answers depend on them, whereas hidden states do not, so a record of answers keeps them beside the identity.
    """
    config, found = load_config(target), {load_tokenizer(target).eos_token_id}
    file = fetch(target, "generation_config.json") or fetch(base_of(target), "generation_config.json")
    for named in (read_json(file) if file else vars(config), vars(config.get_text_config())):
        ids = named.get("eos_token_id")
        found.update(ids if isinstance(ids, list) else [ids])
    return sorted(found - {None})


def version_of(target: TargetSettings) -> str:
    """What kept answers of format 1 knew their target by. It changes with the files, and when a folder is copied."""
    plain = merged(pinned(target))
    is_folder = Path(plain.name).expanduser().is_dir()
    return digest([checksum(_config_file(plain)), stamp_of(weight_files(plain)) if is_folder else plain.revision])


def difference(then: TargetIdentity, now: TargetIdentity, target: TargetSettings) -> str | None:
    """In words. None where both give the same hidden states."""
    if now.weights != then.weights:
        return f"its weights have changed (checksum {then.weights}, now {now.weights})"
    if changed := [name for name in then.code.keys() & now.code.keys() if then.code[name] != now.code[name]]:
        return f"its {min(changed)} has changed"
    if now.config == then.config:
        return None
    # Both through today's transformers, which may spell a setting otherwise than the one that wrote the file.
    kind = type(load_config(merged(target)))
    old, new = (_flat(kind.from_dict(json.loads(json.dumps(each.config))).to_dict()) for each in (then, now))
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            return f"{name} in its config.json has changed from {old.get(name)} to {new.get(name)}"
    return None


def _config_file(target: TargetSettings) -> Path:
    file = fetch(target, "config.json")
    assert file, "load_config has read it"
    return file


def _weights_checksum(target: TargetSettings, files: list[Path]) -> str:
    def of_tensors(file: Path) -> list[tuple[str, str, tuple[int, ...], str]]:
        return [
            (
                name,
                str(each.dtype),
                tuple(each.shape),
                xxhash.xxh3_64_hexdigest(each.flatten().view(torch.uint8).numpy().data),
            )
            for name, each in map_tensors(target, file).items()
        ]

    tensors, progress = [], Progress("Checked the target's files:", len(files) if len(files) > 20 else None)
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(of_tensors, files):
            tensors += found
            progress.advance()
    return digest(sorted(tensors))


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        elif name not in _INCIDENTAL:
            flat[f"{prefix}{name}"] = value
    return flat
