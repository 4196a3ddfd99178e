"""A run's folder: where each of its files lies, and how to tell them from another program's files.

No other module spells these names. We must never replace or delete another program's file that has one of them. Our
own files are recognized by their content, since a folder may be copied without its hidden files, or be shared later.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, write_text

# Every release has saved all of these, whereas a config that a person writes holds only what it changes.
_SAVED_SECTIONS = {"recipe", "output_dir", "seed", "device", "target", "data", "drafter", "train", "checkpoint"}


@dataclass(frozen=True)
class _Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)


class FolderEntry:
    """A file or folder directly inside a `_Folder`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: _Folder, _: type) -> Path:
        return folder.path / self.name


class ExportDir(_Folder):
    """A drafter as the engines load it."""

    weights = FolderEntry("model.safetensors")
    config = FolderEntry("config.json")
    provenance = FolderEntry("provenance.json")
    model_card = FolderEntry("README.md")


class CheckpointDir(_Folder):
    weights = FolderEntry("model.safetensors")
    optimizer = FolderEntry("optimizer.safetensors")
    state = FolderEntry("state.json")
    checksums = FolderEntry("checksums.json")

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step_"))


class RunDir(_Folder):
    """The folder that output_dir names."""

    config = FolderEntry("config.yaml")
    log = FolderEntry("train.log")
    prompts = FolderEntry("prompts.jsonl")
    answers = FolderEntry("answers.jsonl")
    run_prompts = FolderEntry("run_prompts.json")
    startup = FolderEntry("startup.json")
    summary = FolderEntry("summary.json")
    metrics = FolderEntry("metrics.jsonl")
    evaluation = FolderEntry("evaluation.json")
    previous_evaluation = FolderEntry("evaluation.previous.json")
    evaluations = FolderEntry("evaluations")
    report = FolderEntry("report.html")
    tensorboard = FolderEntry("tensorboard")
    corpora = FolderEntry("corpus")
    checkpoints = FolderEntry("checkpoints")
    lock = FolderEntry(".lock")
    stop = FolderEntry(".stop")  # Each request to stop writes a new random word into this file.

    @property
    def export(self) -> ExportDir:
        return ExportDir(self.path / "drafter")

    @property
    def previous_export(self) -> ExportDir:
        return ExportDir(self.export.path.with_suffix(".previous"))

    def checkpoint(self, step: int | str) -> CheckpointDir:
        return CheckpointDir(self.checkpoints / f"step_{step}")

    def saved_checkpoints(self) -> list[CheckpointDir]:
        """Return the checkpoints in the folder, oldest first."""
        folders = (folder for folder in self.checkpoints.glob("*") if re.fullmatch(r"step_\d+", folder.name))
        return sorted(map(CheckpointDir, folders), key=lambda checkpoint: checkpoint.step)

    def named_evaluation(self, name: str) -> Path:
        return self.evaluations / f"{name}.json"

    def kept_answers(self, key: str) -> Path:
        return self.evaluations / "answers" / f"{key}.json"

    def tracker_id(self, tracker: str) -> Path:
        return self.path / f".{tracker}_run"

    def marker(self, name: str) -> Path:
        """Return the path of a hidden, empty file, such as one by which nodes see that they share this folder."""
        return self.path / f".{name}"


def has_held_a_run(run: RunDir) -> bool:
    """Whether `train` has got far enough in this folder to write anything that a later command would use."""
    has_checkpoint = any(each.checksums.is_file() for each in run.saved_checkpoints())
    has_started = run.lock.is_file() and run.log.is_file()
    has_summary = run.summary.is_file() and _is_summary(_read_text(run.summary))
    return has_checkpoint or has_started or has_summary or run.export.provenance.is_file()


def are_saved_settings(sections: Any) -> bool:
    """Whether a parsed YAML file holds the settings that a run saved, as opposed to a config that a person wrote."""
    return isinstance(sections, dict) and sections.keys() >= _SAVED_SECTIONS and "defaults" not in sections


def refuse_foreign_files(run: RunDir, *only: Path) -> None:
    """Raise if a command would overwrite another program's file. Call it before the command does any work.

    A command other than `train` passes the files that it would write as `only`.
    """
    in_run = has_held_a_run(run)
    is_ours: dict[Path, Callable[[str], bool]] = {
        run.config: lambda text: in_run and _is_config(text),
        run.log: lambda text: in_run or "Starting dflash_ddp" in text,  # The user may send this job's output there.
        run.metrics: lambda text: _is_metrics(text, may_be_torn=in_run),
        run.summary: _is_summary,
        run.startup: _is_startup,
        run.report: lambda text: " · dflash_ddp</title>" in text,
        run.stop: lambda text: bool(re.fullmatch("[0-9a-f]{32}", text)),
    }
    foreign = []
    for path in only or is_ours:
        if _is_missing_or_empty(path):
            continue
        if not path.is_file() or not is_ours[path](_read_text(path)):
            foreign.append(path.name)
    if foreign:
        raise UserError(
            f"output_dir={run} holds files that dflash_ddp did not write, and that this command would overwrite: "
            f"{', '.join(foreign)}. Move them, or choose another output_dir."
        )


@contextmanager
def own_file(path: Path, key: str) -> Iterator[None]:
    """Guard the writing of a file whose content could be anyone's. A checksum beside the file shows that it is ours.

    `key` is the setting that names the file.
    """
    record = path.with_name(f".{path.name}.checksum")
    is_free = not path.exists() or (path.is_file() and not path.stat().st_size)
    if not is_free:
        is_ours = path.is_file() and record.is_file() and _read_text(record) == checksum(path)
        if not is_ours:
            raise UserError(
                f"{key}={path} exists, and no {record.name} beside it shows that dflash_ddp wrote it as it is now. "
                "Remove it, or choose another name."
            )
    yield
    write_text(record, checksum(path))


def _is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or (not path.is_dir() and path.stat().st_size == 0)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Fix that, or choose another place.") from error


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _has_keys(value: Any, *names: str) -> bool:
    return isinstance(value, dict) and all(name in value for name in names)


def _is_config(text: str) -> bool:
    import yaml  # It is imported late, since a command's first line of output waits for this module.

    try:
        return are_saved_settings(yaml.safe_load(text))
    except yaml.YAMLError:
        return False


def _is_metrics(text: str, may_be_torn: bool) -> bool:
    for line in map(_json_or_none, text.splitlines()):
        if line is None and may_be_torn:  # A crash may have cut a line short.
            continue
        if not _has_keys(line, "step", "drafter_wait"):
            return False
    return True


def _is_summary(text: str) -> bool:
    found = _json_or_none(text)
    return _has_keys(found, "summary", "steps", "data") and _has_keys(found["summary"], "Target", "Drafter")


def _is_startup(text: str) -> bool:
    ranks = _json_or_none(text)
    return isinstance(ranks, list) and bool(ranks) and all(_has_keys(each, "rank", "role", "pid") for each in ranks)
