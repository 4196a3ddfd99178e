"""Checkpoints: whole or absent, checked when read, free of pickled code, and the same for any split."""

import json
import mmap
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dflash_ddp.console import log
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.errors import UserError
from dflash_ddp.files import PARTIAL, checksum, whole_folder, write_json, writing

FORMAT_VERSION = 1
WEIGHTS, OPTIMIZER, STATE, CHECKSUMS = "model.safetensors", "optimizer.safetensors", "state.json", "checksums.json"

Tensors = Mapping[str, Mapping[str, Tensor]]  # by file, then by name


@dataclass
class RunState:
    """What a run is, and how far it has come. Row order, anchors and learning rate all follow from `step`."""

    spec: DrafterSpec
    settings: dict[str, Any]  # the keys that may not change, by dotted name
    corpus: str  # its fingerprint
    target_files: str = ""  # a checksum that follows a target's folder when it moves; empty for a hub name
    vocabulary: str = ""  # a checksum of the target's embedding and head
    init: str | None = None  # the drafter that it started from
    warmup_steps: int = 0  # fixed at the start, so that a run made longer does not warm up again
    steps: int = 0
    step: int = 0
    tokens: int = 0
    skipped_rows: int = 0
    skipped_steps: int = 0
    troubled_steps: int = 0  # the latest steps in a row that were skipped, or lost a row
    best_step: int = 0  # by validation; its checkpoint stays
    best_acceptance: float = 0.0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RunState":
        return replace(cls(**fields), spec=DrafterSpec(**fields["spec"]))


class Damaged(UserError):
    pass


def read_state(folder: Path) -> RunState:
    """Check every file of a checkpoint, and return its state."""
    try:
        fields = json.loads((folder / STATE).read_bytes())
        if fields.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer dflash_ddp; upgrade to open it.")
        expected = json.loads((folder / CHECKSUMS).read_bytes())
        for name in (STATE, WEIGHTS, OPTIMIZER):
            if checksum(folder / name) != expected[name]:
                raise Damaged(f"{folder} is damaged: {name} is not as it was written.")
    except FileNotFoundError as error:
        raise Damaged(f"{folder} is damaged: {Path(error.filename).name} is missing.") from error
    except (ValueError, KeyError) as error:
        raise Damaged(f"{folder} is damaged: {STATE} or {CHECKSUMS} cannot be read.") from error
    except OSError as error:  # The disk's trouble, or a permission: no reason to give up on the checkpoint.
        raise UserError(f"Cannot read {folder}: {error}.") from error
    return RunState.from_json(fields)


def saved_steps(root: Path) -> list[Path]:
    """Oldest first."""
    folders = (folder for folder in root.glob("step_*") if re.fullmatch(r"step_\d+", folder.name))
    return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step_")))


def newest_whole(root: Path) -> tuple[Path, RunState] | None:
    for folder in reversed(saved_steps(root)):
        try:
            return folder, read_state(folder)
        except Damaged as damage:
            log.warning(f"{damage} Passing over it.")
    return None


def clear_after(root: Path, step: int) -> None:
    """Make way for a run that goes on from `step`. Damaged later checkpoints are kept under another name."""
    with writing(root):
        for partial in root.glob(f"step_*{PARTIAL}"):
            log.warning(f"{partial} was left half-written; removing it.")
            shutil.rmtree(partial)
        for folder in saved_steps(root):
            if int(folder.name.removeprefix("step_")) > step:
                shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
                folder.rename(folder.with_suffix(".damaged"))


@torch.no_grad()
def load_into(tensors: Tensors, folder: Path) -> None:
    for file, named in tensors.items():
        with safe_open(folder / file, "pt") as saved:
            for name, tensor in named.items():
                tensor.copy_(saved.get_tensor(name))


class Saver:
    """Training waits only for a copy to host memory; a thread writes that copy."""

    def __init__(self, root: Path, tensors: Tensors, keep: int) -> None:
        self.root, self.keep, self.live = root, keep, tensors
        self.copies = {file: _host_twins(named) for file, named in tensors.items()}
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None

    @torch.no_grad()
    def save(self, state: RunState) -> None:
        self.wait()
        pairs = [(self.copies[file][name], live) for file, named in self.live.items() for name, live in named.items()]
        if not torch.nn.utils.get_total_norm([live for _, live in pairs], torch.inf).isfinite():
            raise UserError(f"The weights overflowed by step {state.step}, and were not saved. Lower train.lr.")
        for copy, live in pairs:
            copy.copy_(live)
        self._write = self._writer.submit(self._write_folder, asdict(state))

    def wait(self) -> None:
        if self._write:
            self._write.result()

    def is_writing(self) -> bool:
        return self._write is not None and not self._write.done()

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()
        for named in self.copies.values():
            if (first := next(iter(named.values()))).is_pinned():
                torch.cuda.cudart().cudaHostUnregister(first.data_ptr())

    def _write_folder(self, state: dict[str, Any]) -> None:
        with whole_folder(self.root / f"step_{state['step']}") as folder:
            write_json(folder / STATE, {"format_version": FORMAT_VERSION, **state})
            for file, named in self.copies.items():
                save_file(named, folder / file)
                shutil.copymode(folder / STATE, folder / file)
            write_json(folder / CHECKSUMS, {name: checksum(folder / name) for name in (STATE, *self.copies)})
        with writing(self.root):
            for old in saved_steps(self.root)[: -self.keep]:
                if old.name != f"step_{state['best_step']}":
                    shutil.rmtree(old)


def _host_twins(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Float32 tensors of the same shapes, in one block that is pinned in place: torch's pinned pool rounds sizes up."""
    sizes = [tensor.numel() for tensor in named.values()]
    block = torch.frombuffer(mmap.mmap(-1, 4 * sum(sizes), mmap.MAP_PRIVATE), dtype=torch.float32).zero_()
    if next(iter(named.values())).is_cuda:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0))
    return {name: part.view(named[name].shape) for name, part in zip(named, block.split(sizes), strict=True)}
