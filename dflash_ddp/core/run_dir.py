"""Where each of a run's files lies. No other module spells these names."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)


class _Entry:
    """A file or folder directly inside a `_Folder`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: _Folder, _: type) -> Path:
        return folder.path / self.name


class ExportDir(_Folder):
    """A drafter as the engines load it."""

    weights = _Entry("model.safetensors")
    config = _Entry("config.json")
    provenance = _Entry("provenance.json")
    model_card = _Entry("README.md")


class CheckpointDir(_Folder):
    weights = _Entry("model.safetensors")
    optimizer = _Entry("optimizer.safetensors")
    state = _Entry("state.json")
    checksums = _Entry("checksums.json")

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step_"))


class RunDir(_Folder):
    """output_dir."""

    config = _Entry("config.yaml")
    log = _Entry("train.log")
    answers = _Entry("answers.jsonl")
    run_prompts = _Entry("run_prompts.json")
    startup = _Entry("startup.json")
    summary = _Entry("summary.json")
    metrics = _Entry("metrics.jsonl")
    evaluation = _Entry("evaluation.json")
    previous_evaluation = _Entry("evaluation.previous.json")
    evaluations = _Entry("evaluations")
    report = _Entry("report.html")
    tensorboard = _Entry("tensorboard")
    corpora = _Entry("corpus")
    checkpoints = _Entry("checkpoints")
    lock = _Entry(".lock")
    stop = _Entry(".stop")  # Each request to end writes a new word into it.

    @property
    def export(self) -> ExportDir:
        return ExportDir(self.path / "drafter")

    @property
    def previous_export(self) -> ExportDir:
        return ExportDir(self.export.path.with_suffix(".previous"))

    def checkpoint(self, step: int | str) -> CheckpointDir:
        return CheckpointDir(self.checkpoints / f"step_{step}")

    def saved_checkpoints(self) -> list[CheckpointDir]:
        """Oldest first."""
        folders = (folder for folder in self.checkpoints.glob("*") if re.fullmatch(r"step_\d+", folder.name))
        return sorted(map(CheckpointDir, folders), key=lambda checkpoint: checkpoint.step)

    def named_evaluation(self, name: str) -> Path:
        return self.evaluations / f"{name}.json"

    def kept_answers(self, key: str) -> Path:
        return self.evaluations / "answers" / f"{key}.json"

    def tracker_id(self, tracker: str) -> Path:
        return self.path / f".{tracker}_run"

    def marker(self, name: str) -> Path:
        """An empty file, by which nodes see that they share this folder."""
        return self.path / f".{name}"
