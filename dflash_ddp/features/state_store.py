"""A folder of hidden states: a manifest, and a safetensors shard for each row that `capture` packed.

A conversation is found by a hash of its token ids, so a run can pack, order or mix the conversations in any way.
A shard keeps each layer apart, so a run that needs only some layers reads only their bytes.
"""

import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from safetensors.torch import save_file
from torch import Tensor

from dflash_ddp.core import fp8
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import PARTIAL, digest, read_json, sync, write_json, writing
from dflash_ddp.core.records import Row
from dflash_ddp.distributed.health import Pace
from dflash_ddp.features.tensor_file import Entry, bytes_of, read_header, read_rows, read_whole
from dflash_ddp.images.marks import has_images
from dflash_ddp.target.identity import TargetIdentity

FORMAT_VERSION = 1
MANIFEST = "states.json"
_SHARD = re.compile(r"states-[0-9a-f]{16}\.safetensors")


@dataclass(frozen=True)
class Manifest:
    """Says whose states a folder holds, and in what layout."""

    target_name: str
    target: TargetIdentity
    hidden_size: int
    layers: list[int]  # These are the taps, and then the last layer, which stands for the state after the final norm.
    in_fp8: list[int]  # These layers are stored in FP8, and the others in bf16.

    def parts(self, layers: Sequence[int]) -> dict[str, tuple[int, torch.dtype]]:
        """Returns the width and the dtype of each tensor that holds these layers, by the tensor's name."""
        parts = {}
        for layer in layers:
            if layer in self.in_fp8:
                parts[f"layer.{layer}"] = (self.hidden_size, torch.float8_e4m3fn)
                parts[f"scale.{layer}"] = (1, torch.float32)
            else:
                parts[f"layer.{layer}"] = (self.hidden_size, torch.bfloat16)
        return parts

    @property
    def token_bytes(self) -> int:
        return sum(width * dtype.itemsize for width, dtype in self.parts(self.layers).values())

    def write(self, folder: Path) -> None:
        fields = asdict(self)
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "checksum": digest(fields)} | fields)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        fields = read_json(folder / MANIFEST)
        if not fields:
            raise UserError(f"features.path={folder} has no {MANIFEST}; python -m dflash_ddp.capture fills a folder.")
        if not isinstance(fields, dict):
            raise UserError(f"{folder / MANIFEST} is another program's file; choose another features.path.")
        version = fields.pop("format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{folder} holds hidden states of format {version}, from a newer dflash_ddp; upgrade.")
        checksum = fields.pop("checksum", None)
        if checksum != digest(fields):
            raise Damaged(f"{folder / MANIFEST} is damaged. Restore it, or capture into another folder.")
        return cls(target=TargetIdentity(**fields.pop("target")), **fields)


class Shard(NamedTuple):
    """The index of one file of states."""

    path: Path
    entries: dict[str, Entry]
    keys: list[int]  # Each conversation has one, from `key_of`.
    starts: list[int]  # These are the conversations' first tokens, followed by the number of tokens.
    checksums: Tensor  # [conversations, parts] int64


def key_of(token_ids: np.ndarray) -> int:
    """An image's id needs 64 bits. It covers the image's bytes and the processor's settings."""
    stored = np.asarray(token_ids, "<i8" if has_images(token_ids) else "<u4")
    return xxhash.xxh3_64_intdigest(stored.tobytes()) >> 1


def shard_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _SHARD.fullmatch(path.name))


def remove_half_written(folder: Path) -> None:
    for path in folder.glob(f"*{PARTIAL}"):
        if _SHARD.fullmatch(path.stem) and path.is_dir():
            shutil.rmtree(path)
        elif _SHARD.fullmatch(path.stem):
            path.unlink()


class StateStore:
    """The `HostStates` of a folder. `capture` also writes shards through it."""

    threads = 8
    pace: Pace = "busy"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self._parts = self.manifest.parts(self.manifest.layers)
        self.notes: list[str] = []
        self._found: dict[int, tuple[Shard, int]] = {}

    def open_shard(self, path: Path) -> Shard:
        """Reads a shard's index, so that its conversations can be found from now on."""
        try:
            with path.open("rb") as file:
                entries = read_header(file.fileno())
                keys = read_whole(file.fileno(), entries["keys"])
                starts = read_whole(file.fileno(), entries["starts"])
                checksums = read_whole(file.fileno(), entries["checksums"])
            if checksums.shape != (len(keys), len(self._parts)) or len(starts) != len(keys) + 1:
                raise ValueError("it is of another folder")
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged(path, error) from error
        shard = Shard(path, entries, keys.tolist(), starts.tolist(), checksums)
        self._found.update({key: (shard, place) for place, key in enumerate(shard.keys)})
        return shard

    def verify(self, path: Path) -> list[int]:
        """Reads and checks all of a shard, and returns its conversations' keys."""
        shard = self.open_shard(path)
        for place, tokens in enumerate(np.diff(shard.starts).tolist()):
            if not 0 < tokens * self.manifest.token_bytes <= path.stat().st_size:
                raise self._damaged(path, ValueError("its index is wrong"))
            self._read(shard, place, self.staging(self.manifest.layers, tokens, pinned=False))
        return shard.keys

    def __contains__(self, token_ids: np.ndarray) -> bool:
        return key_of(token_ids) in self._found

    def staging(self, layers: Sequence[int], tokens: int, pinned: bool) -> dict[str, Tensor]:
        parts = self.manifest.parts(layers).items()
        return {name: torch.empty(tokens, width, dtype=dtype, pin_memory=pinned) for name, (width, dtype) in parts}

    def read(self, token_ids: np.ndarray, into: dict[str, Tensor]) -> None:
        shard, place = self._found[key_of(token_ids)]
        self._read(shard, place, into)

    def unpack(self, staged: dict[str, Tensor], layers: Sequence[int], out: Tensor) -> None:
        for layer, column in zip(layers, out.unbind(1), strict=True):
            column.copy_(staged[f"layer.{layer}"].to(out.device, non_blocking=True))
            if layer in self.manifest.in_fp8:  # Scales are powers of two, so this rounds nothing.
                column.mul_(staged[f"scale.{layer}"].to(out.device, non_blocking=True))

    def close(self) -> None:
        pass

    def pack(self, row: Row, features: Tensor) -> dict[str, Tensor]:
        """Returns a row's features as they are stored. They reach the host once their device's queued work is done."""
        layers = self.manifest.layers
        parts = {}
        for layer, column in zip(layers, features[: row.tokens].chunk(len(layers), 1), strict=True):
            if layer in self.manifest.in_fp8:
                parts[f"layer.{layer}"], parts[f"scale.{layer}"] = fp8.cast(column, by_row=True)
            else:
                parts[f"layer.{layer}"] = column.to(torch.bfloat16, copy=True)
        return {name: part.contiguous().to("cpu", non_blocking=True) for name, part in parts.items()}

    def write(self, row: Row, packed: dict[str, Tensor]) -> None:
        keys = [key_of(ids.numpy()) for ids in row.token_ids[: row.tokens].split(row.lengths)]
        checksums = []
        for name in self._parts:
            by_conversation = zip(keys, packed[name].split(row.lengths), strict=True)
            checksums.append([self._checksum(key, name, states) for key, states in by_conversation])
        index = {"keys": keys, "starts": np.cumsum([0, *row.lengths]), "checksums": np.transpose(checksums).copy()}
        path = self.folder / f"states-{digest(keys)}.safetensors"
        # The shard is written in a folder of its own, since the name of safetensors' temporary file does not say
        # that it is ours to remove.
        partial = path.with_name(path.name + PARTIAL) / path.name
        with writing(path):
            partial.parent.mkdir(exist_ok=True)
            save_file(packed | {name: torch.tensor(each) for name, each in index.items()}, partial)
            sync(partial)
            partial.rename(path)
            partial.parent.rmdir()

    def _read(self, shard: Shard, place: int, into: dict[str, Tensor]) -> None:
        expected = dict(zip(self._parts, shard.checksums[place].tolist(), strict=True))
        try:
            with shard.path.open("rb") as file:
                for name, part in into.items():
                    read_rows(file.fileno(), shard.entries[name], shard.starts[place], part)
                    if self._checksum(shard.keys[place], name, part) != expected[name]:
                        raise ValueError(f"the checksum of {name} is wrong")
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged(shard.path, error) from error

    def _checksum(self, key: int, name: str, states: Tensor) -> int:
        """The seed makes the checksum differ for the states of another target, layer or conversation."""
        seed = xxhash.xxh3_64_intdigest(f"{self.manifest.target.weights} {name} {key}".encode())
        return xxhash.xxh3_64_intdigest(bytes_of(states).data, seed) >> 1

    def _damaged(self, path: Path, error: Exception) -> UserError:
        if isinstance(error, OSError):
            return UserError(f"Cannot read {path}: {error.strerror}.")
        return Damaged(f"{path} is damaged ({error}). Run the same capture again, which replaces it.")
