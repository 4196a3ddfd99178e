"""Checkpoints, which are atomic, checked when they are read, free of pickled code, and the same for any split."""

import json
import math
import mmap
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import PARTIAL, atomic_folder, checksum, sync, unused_name, write_json, writing
from dflash_ddp.core.run_dir import CheckpointDir, RunDir
from dflash_ddp.data.inputs import DataInputs
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.identity import TargetIdentity

# Formats 2 to 6 only lack some fields of RunState and DrafterSpec, whose defaults say what those runs did. Up to
# format 5, the weights never hold the feature loss's readouts.
FORMAT_VERSION = 7


@dataclass(frozen=True)
class SampledChecksums:
    """All that format 1 knew of its target's weights."""

    files: str  # empty unless target.name was a folder of safetensors
    vocabulary: str


@dataclass(frozen=True)
class Generated:
    """What a run that generated its own answers made them from."""

    prompts: DataInputs
    keys: dict[str, Any]


@dataclass
class RunState:
    """What a run is and how far it has come, as state.json holds it.

    The order of the rows, the anchors and the learning rate all follow from `step`.
    """

    spec: DrafterSpec
    settings: dict[str, Any]  # the keys that may not change, by dotted name
    corpus: str  # its fingerprint, or that of its first segment
    # A state of format 1 has only the last of these three. Resuming gives it the other two in its place.
    target: TargetIdentity | None = None
    data: DataInputs | None = None
    sampled: SampledChecksums | None = None
    generated: Generated | None = None  # With it, `data` describes the file of answers.
    init: str | None = None  # the drafter that it started from
    warmup_steps: int = 0  # fixed at the start, so that a run made longer does not warm up again
    # A corpus in segments has the number of conversations in each here, and the fingerprints of those that are final.
    segment_sizes: list[int] = field(default_factory=list)
    segments: list[str] = field(default_factory=list)
    gpu_hours: float = 0.0  # spent so far, over all starts
    awaits_timing: bool = False  # whether train.gpu_hours has yet to fix `steps`
    steps: int = 0  # Until the last segment and that timing are in, this is an estimate.
    step: int = 0
    tokens: int = 0
    skipped_rows: int = 0
    skipped_steps: int = 0
    troubled_steps: int = 0  # the latest steps in a row that were skipped, or lost a row
    best_step: int = 0  # the step with the best validation, whose checkpoint is never removed
    best_acceptance: float = 0.0

    @property
    def lacks_segments(self) -> bool:
        return len(self.segments) < len(self.segment_sizes)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RunState":
        records: dict[str, Any] = {
            "spec": DrafterSpec.from_json(fields["spec"]),
            "target": fields["target"] and TargetIdentity(**fields["target"]),
            "data": fields["data"] and DataInputs.from_json(fields["data"]),
            "sampled": fields["sampled"] and SampledChecksums(**fields["sampled"]),
        }
        if generated := fields.get("generated"):
            records["generated"] = Generated(DataInputs.from_json(generated["prompts"]), generated["keys"])
        return cls(**fields | records)


def from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    rest = dict(fields)
    sampled = {"files": rest.pop("target_files", ""), "vocabulary": rest.pop("vocabulary", "")}
    return rest | {"target": None, "data": None, "sampled": sampled}


class Tensors(NamedTuple):
    """The tensors of a checkpoint, by name."""

    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]

    def flat(self) -> list[Tensor]:
        return [*self.weights.values(), *self.optimizer.values()]

    def by_file(self, checkpoint: CheckpointDir) -> dict[Path, Mapping[str, Tensor]]:
        return {checkpoint.weights: self.weights, checkpoint.optimizer: self.optimizer}


def read_state(checkpoint: CheckpointDir) -> RunState:
    """Read state.json, and verify it and the weights. An export needs no more than those two."""
    with _reading(checkpoint):
        fields = json.loads(checkpoint.state.read_bytes())
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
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
    except OSError as error:  # A failing disk or a missing permission does not mean that it is damaged.
        raise UserError(f"Cannot read {checkpoint}: {error}.") from error


def newest_intact(run: RunDir, to_resume: bool) -> tuple[CheckpointDir, RunState] | None:
    """Return the newest usable checkpoint. Its optimizer state counts only for resuming a run that has steps left."""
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
    """Writes checkpoints. Training waits only for a copy to host memory, and a thread writes that copy."""

    def __init__(
        self, run: RunDir, weights: Mapping[str, Tensor], optimizer_shapes: Mapping[str, Sequence[int]], keep: int
    ) -> None:
        self.run = run
        self.keep = keep
        self.weights = weights
        shapes = {name: weight.shape for name, weight in weights.items()}
        pinned = next(iter(weights.values())).is_cuda
        self.copies = Tensors(_on_host(shapes, pinned), _on_host(optimizer_shapes, pinned))
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None

    @torch.no_grad()
    def save(
        self,
        state: RunState,
        parameters: Iterable[tuple[str, Tensor]],
        optimizer_state: Iterable[tuple[str, Tensor]],
    ) -> None:
        """Of the weights that the saver was made with, only those that `parameters` lacks are read."""
        self.wait()
        largest = {}

        def copy(named: Iterable[tuple[str, Tensor]], copies: Mapping[str, Tensor]) -> None:
            for name, live in named:
                largest[name] = torch.linalg.vector_norm(live, torch.inf)
                copies[name].copy_(live)

        copy(parameters, self.copies.weights)
        copy([(name, live) for name, live in self.weights.items() if name not in largest], self.copies.weights)
        copy(optimizer_state, self.copies.optimizer)
        assert len(largest) == len(self.copies.flat())
        if not torch.stack(list(largest.values())).isfinite().all():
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
            first = next(iter(named.values()))  # It starts the block that holds them all.
            if first.is_pinned():
                torch.cuda.cudart().cudaHostUnregister(first.data_ptr())

    def _write_folder(self, state: RunState) -> None:
        with atomic_folder(self.run.checkpoint(state.step).path) as folder:
            scratch = CheckpointDir(folder)
            files = self.copies.by_file(scratch)
            write_json(scratch.state, {"format_version": FORMAT_VERSION, **asdict(state)})

            def write(file: Path) -> tuple[str, str]:
                save_file(dict(files[file]), file)
                shutil.copymode(scratch.state, file)
                sync(file)
                return file.name, checksum(file)

            with ThreadPoolExecutor(len(files)) as pool:  # The GPUs wait for a run's last checkpoint.
                checksums = dict(pool.map(write, files))
            write_json(scratch.checksums, {scratch.state.name: checksum(scratch.state)} | checksums)
        with writing(self.run.checkpoints):
            for old in self.run.saved_checkpoints()[: -self.keep]:
                if old.step != state.best_step:
                    shutil.rmtree(old.path)


def _on_host(shapes: Mapping[str, Sequence[int]], pinned: bool) -> dict[str, Tensor]:
    """Return float32 tensors in one block of memory. It is pinned in place, since torch's pool rounds sizes up."""
    sizes = list(map(math.prod, shapes.values()))
    block = torch.frombuffer(mmap.mmap(-1, 4 * sum(sizes), mmap.MAP_PRIVATE), dtype=torch.float32).zero_()
    if pinned:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0))
    return {name: part.view(shapes[name]) for name, part in zip(shapes, block.split(sizes), strict=True)}
