"""Checkpoints: atomic, checked when read, free of pickled code, and the same for any split."""

import json
import math
import mmap
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import PARTIAL, atomic_folder, checksum, unused_name, write_json, writing
from dflash_ddp.core.run_dir import CheckpointDir, RunDir
from dflash_ddp.training.run_state import FORMAT_VERSION, RunState, from_format_1


class Tensors(NamedTuple):
    """By name."""

    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]

    def flat(self) -> list[Tensor]:
        return [*self.weights.values(), *self.optimizer.values()]

    def by_file(self, checkpoint: CheckpointDir) -> dict[Path, Mapping[str, Tensor]]:
        return {checkpoint.weights: self.weights, checkpoint.optimizer: self.optimizer}


def read_state(checkpoint: CheckpointDir) -> RunState:
    """Checks the state and the weights, which is all that an export needs."""
    with _reading(checkpoint):
        fields = json.loads(checkpoint.state.read_bytes())
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer dflash_ddp; upgrade to open it.")
    verify(checkpoint, checkpoint.state, checkpoint.weights)
    return RunState.from_json(from_format_1(fields) if version == 1 else fields)


def verify(checkpoint: CheckpointDir, *files: Path) -> None:
    with _reading(checkpoint):
        expected = json.loads(checkpoint.checksums.read_bytes())
        for file in files:
            if checksum(file) != expected[file.name]:
                raise Damaged(f"{checkpoint} is damaged: {file.name} is not as it was written.")


@contextmanager
def _reading(checkpoint: CheckpointDir) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(f"{checkpoint} is damaged: {Path(error.filename).name} is missing.") from error
    except (ValueError, KeyError) as error:
        unread = f"{checkpoint.state.name} or {checkpoint.checksums.name}"
        raise Damaged(f"{checkpoint} is damaged: {unread} cannot be read.") from error
    except OSError as error:  # The disk's trouble, or a permission: no reason to give up on the checkpoint.
        raise UserError(f"Cannot read {checkpoint}: {error}.") from error


def newest_intact(run: RunDir, to_resume: bool) -> tuple[CheckpointDir, RunState] | None:
    """Only a run that has steps left needs its optimizer state."""
    for checkpoint in reversed(run.saved_checkpoints()):
        try:
            state = read_state(checkpoint)
            if to_resume and state.step < state.steps:
                verify(checkpoint, checkpoint.optimizer)
            return checkpoint, state
        except Damaged as damage:
            log.warning(f"{damage} Passing over it.")
    return None


def half_written(run: RunDir) -> list[Path]:
    named_as_ours = (path for path in run.checkpoints.glob(f"*{PARTIAL}") if re.fullmatch(r"step_\d+", path.stem))
    return [path for path in named_as_ours if path.is_dir()]


def clear_after(run: RunDir, step: int) -> None:
    """Make way for a run that goes on from `step`. Damaged later checkpoints are kept under another name."""
    with writing(run.checkpoints):
        for partial in half_written(run):
            log.warning(f"{partial} was left half-written; removing it.")
            shutil.rmtree(partial)
        for checkpoint in run.saved_checkpoints():
            if checkpoint.step > step:
                aside = checkpoint.path.rename(unused_name(checkpoint.path.with_suffix(".damaged")))
                log.warning(f"{checkpoint} is set aside as {aside.name}.")


@torch.no_grad()
def load_into(tensors: Tensors, checkpoint: CheckpointDir) -> None:
    for file, named in tensors.by_file(checkpoint).items():
        with safe_open(file, "pt") as saved:
            for name, tensor in named.items():
                tensor.copy_(saved.get_tensor(name))


class Saver:
    """Training waits only for a copy to host memory; a thread writes that copy."""

    def __init__(
        self, run: RunDir, weights: Mapping[str, Tensor], optimizer_shapes: Mapping[str, Sequence[int]], keep: int
    ) -> None:
        self.run, self.keep, self.weights = run, keep, weights
        shapes, pinned = {name: each.shape for name, each in weights.items()}, next(iter(weights.values())).is_cuda
        self.copies = Tensors(_on_host(shapes, pinned), _on_host(optimizer_shapes, pinned))
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None

    @torch.no_grad()
    def save(self, state: RunState, optimizer_state: Iterable[tuple[str, Tensor]]) -> None:
        self.wait()
        largest = []
        for copies, named in zip(self.copies, (self.weights.items(), optimizer_state), strict=True):
            for name, live in named:
                largest.append(torch.linalg.vector_norm(live, torch.inf))
                copies[name].copy_(live)
        assert len(largest) == len(self.copies.flat())
        if not torch.stack(largest).isfinite().all():
            raise UserError(f"The weights overflowed by step {state.step}, and were not saved. Lower train.lr.")
        self._write = self._writer.submit(self._write_folder, replace(state))

    def wait(self) -> None:
        if self._write:
            self._write.result()

    def is_writing(self) -> bool:
        return self._write is not None and not self._write.done()

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()
        for named in self.copies:
            if (first := next(iter(named.values()))).is_pinned():
                torch.cuda.cudart().cudaHostUnregister(first.data_ptr())

    def _write_folder(self, state: RunState) -> None:
        with atomic_folder(self.run.checkpoint(state.step).path) as folder:
            scratch = CheckpointDir(folder)
            files = self.copies.by_file(scratch)
            write_json(scratch.state, {"format_version": FORMAT_VERSION, **asdict(state)})
            for file, named in files.items():
                save_file(dict(named), file)
                shutil.copymode(scratch.state, file)
            write_json(scratch.checksums, {file.name: checksum(file) for file in (scratch.state, *files)})
        with writing(self.run.checkpoints):
            for old in self.run.saved_checkpoints()[: -self.keep]:
                if old.step != state.best_step:
                    shutil.rmtree(old.path)


def _on_host(shapes: Mapping[str, Sequence[int]], pinned: bool) -> dict[str, Tensor]:
    """Float32 tensors in one block, which is pinned in place: torch's pinned pool rounds sizes up."""
    sizes = list(map(math.prod, shapes.values()))
    block = torch.frombuffer(mmap.mmap(-1, 4 * sum(sizes), mmap.MAP_PRIVATE), dtype=torch.float32).zero_()
    if pinned:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0))
    return {name: part.view(shapes[name]) for name, part in zip(shapes, block.split(sizes), strict=True)}
