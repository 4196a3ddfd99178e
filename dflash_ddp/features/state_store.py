"""A folder of hidden states: a manifest, and a safetensors shard for each row that `capture` packed.

A conversation is found by a hash of its token ids, so any packing, order or mix of the same ones can be trained on.
A shard has each layer apart, so a subset of them costs only its own bytes.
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
from dflash_ddp.core.tensor_file import Entry, bytes_of, read_header, read_rows, read_whole
from dflash_ddp.distributed.watchdog import Pace
from dflash_ddp.features.read_ahead import Staged
from dflash_ddp.target.identity import TargetIdentity

FORMAT_VERSION = 1
MANIFEST = "states.json"
_SHARD = re.compile(r"states-[0-9a-f]{16}\.safetensors")


@dataclass(frozen=True)
class Manifest:
    target_name: str
    target: TargetIdentity
    hidden_size: int
    layers: list[int]  # the taps, then the target's last layer, for its state after the final norm
    in_fp8: list[int]  # those of them that are not in bf16

    def parts(self, layers: Sequence[int]) -> dict[str, tuple[int, torch.dtype]]:
        """The tensors that hold these layers, by name: the entries of each for a token, and their dtype."""
        parts = {}
        for layer in layers:
            parts[f"layer.{layer}"] = self.hidden_size, torch.float8_e4m3fn if layer in self.in_fp8 else torch.bfloat16
            parts |= {f"scale.{layer}": (1, torch.float32)} if layer in self.in_fp8 else {}
        return parts

    @property
    def token_bytes(self) -> int:
        return sum(width * dtype.itemsize for width, dtype in self.parts(self.layers).values())

    def write(self, folder: Path) -> None:
        write_json(
            folder / MANIFEST, {"format_version": FORMAT_VERSION, "checksum": digest(asdict(self))} | asdict(self)
        )

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (fields := read_json(folder / MANIFEST)):
            raise UserError(f"features.path={folder} has no {MANIFEST}; python -m dflash_ddp.capture fills a folder.")
        if not isinstance(fields, dict):
            raise UserError(f"{folder / MANIFEST} is another program's file; choose another features.path.")
        if isinstance(version := fields.pop("format_version", None), int) and version > FORMAT_VERSION:
            raise UserError(f"{folder} holds hidden states of format {version}, from a newer dflash_ddp; upgrade.")
        if fields.pop("checksum", None) != digest(fields):
            raise Damaged(f"{folder / MANIFEST} is damaged. Restore it, or capture into another folder.")
        return cls(target=TargetIdentity(**fields.pop("target")), **fields)


class Shard(NamedTuple):
    path: Path
    entries: dict[str, Entry]
    keys: list[int]  # of its conversations
    starts: list[int]  # where each starts among its tokens, then their number
    checksums: Tensor  # [conversations, parts] int64


def key_of(token_ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(token_ids, "<u4").tobytes()) >> 1


def shard_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _SHARD.fullmatch(path.name))


def remove_half_written(folder: Path) -> None:
    for path in folder.glob(f"*{PARTIAL}"):
        if _SHARD.fullmatch(path.stem) and path.is_dir():
            shutil.rmtree(path)
        elif _SHARD.fullmatch(path.stem):
            path.unlink()


class StateStore:
    threads = 8
    pace: Pace = "busy"

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._parts = self.manifest.parts(self.manifest.layers)
        self.notes: list[str] = []
        self._found: dict[int, tuple[Shard, int]] = {}

    def open_shard(self, path: Path) -> Shard:
        """From now on its conversations are found."""
        try:
            with path.open("rb") as file:
                entries = read_header(file.fileno())
                keys, starts, checksums = (
                    read_whole(file.fileno(), entries[n]) for n in ("keys", "starts", "checksums")
                )
            if checksums.shape != (len(keys), len(self._parts)) or len(starts) != len(keys) + 1:
                raise ValueError("it is of another folder")
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged(path, error) from error
        shard = Shard(path, entries, keys.tolist(), starts.tolist(), checksums)
        self._found.update({key: (shard, place) for place, key in enumerate(shard.keys)})
        return shard

    def verify(self, path: Path) -> list[int]:
        """Read all of a shard. Returns its conversations' keys."""
        shard = self.open_shard(path)
        for place, tokens in enumerate(np.diff(shard.starts).tolist()):
            if not 0 < tokens * self.manifest.token_bytes <= path.stat().st_size:
                raise self._damaged(path, ValueError("its index is wrong"))
            self._read(shard, place, self.staging(self.manifest.layers, tokens, pinned=False))
        return shard.keys

    def __contains__(self, token_ids: np.ndarray) -> bool:
        return key_of(token_ids) in self._found

    def staging(self, layers: Sequence[int], tokens: int, pinned: bool) -> Staged:
        parts = self.manifest.parts(layers).items()
        return {name: torch.empty(tokens, width, dtype=dtype, pin_memory=pinned) for name, (width, dtype) in parts}

    def read(self, token_ids: np.ndarray, into: Staged) -> None:
        self._read(*self._found[key_of(token_ids)], into)

    def unpack(self, staged: Staged, layers: Sequence[int], out: Tensor) -> None:
        for layer, column in zip(layers, out.unbind(1), strict=True):
            column.copy_(staged[f"layer.{layer}"].to(out.device, non_blocking=True))
            if layer in self.manifest.in_fp8:  # Scales are powers of two, so this rounds nothing.
                column.mul_(staged[f"scale.{layer}"].to(out.device, non_blocking=True))

    def close(self) -> None:
        pass

    def pack(self, row: Row, features: Tensor) -> Staged:
        """A row's features as they are stored. They reach the host with the work that is queued on their device."""
        parts, layers = {}, self.manifest.layers
        for layer, column in zip(layers, features[: row.tokens].chunk(len(layers), 1), strict=True):
            if layer in self.manifest.in_fp8:
                parts[f"layer.{layer}"], parts[f"scale.{layer}"] = fp8.cast(column, by_row=True)
            else:
                parts[f"layer.{layer}"] = column.to(torch.bfloat16, copy=True)
        return {name: part.contiguous().to("cpu", non_blocking=True) for name, part in parts.items()}

    def write(self, row: Row, packed: Staged) -> None:
        keys = [key_of(ids.numpy()) for ids in row.token_ids[: row.tokens].split(row.lengths)]
        checksums = [
            [self._checksum(key, name, each) for key, each in zip(keys, packed[name].split(row.lengths), strict=True)]
            for name in self._parts
        ]
        index = {"keys": keys, "starts": np.cumsum([0, *row.lengths]), "checksums": np.transpose(checksums).copy()}
        path = self.folder / f"states-{digest(keys)}.safetensors"
        # In a folder of its own, since safetensors' temporary file has a name that any program's may have.
        partial = path.with_name(path.name + PARTIAL) / path.name
        with writing(path):
            partial.parent.mkdir(exist_ok=True)
            save_file(packed | {name: torch.tensor(each) for name, each in index.items()}, partial)
            sync(partial)
            partial.rename(path)
            partial.parent.rmdir()

    def _read(self, shard: Shard, place: int, into: Staged) -> None:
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
        """It also tells another target's, layer's or conversation's states from these."""
        seed = xxhash.xxh3_64_intdigest(f"{self.manifest.target.weights} {name} {key}".encode())
        return xxhash.xxh3_64_intdigest(bytes_of(states).data, seed) >> 1

    def _damaged(self, path: Path, error: Exception) -> UserError:
        if isinstance(error, OSError):
            return UserError(f"Cannot read {path}: {error.strerror}.")
        return Damaged(f"{path} is damaged ({error}). Run the same capture again, which replaces it.")
