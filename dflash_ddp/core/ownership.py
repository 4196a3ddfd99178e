"""Telling our files from another program's of the same name, which we must never replace or delete.

A run's files are known by their content, since a folder may be copied without its hidden files, or shared later.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, write_text
from dflash_ddp.core.run_dir import RunDir

# Every release has saved all of these, whereas a config that a person writes holds only what it changes.
_SAVED_SECTIONS = {"recipe", "output_dir", "seed", "device", "target", "data", "drafter", "train", "checkpoint"}


def has_held_a_run(run: RunDir) -> bool:
    """Whether `train` has got far enough there to write anything that a later command would use."""
    has_checkpoint = any(each.checksums.is_file() for each in run.saved_checkpoints())
    has_started = run.lock.is_file() and run.log.is_file()
    has_summary = run.summary.is_file() and _is_summary(_text(run.summary))
    return has_checkpoint or has_started or has_summary or run.export.provenance.is_file()


def are_saved_settings(sections: Any) -> bool:
    return isinstance(sections, dict) and sections.keys() >= _SAVED_SECTIONS and "defaults" not in sections


def refuse_foreign_files(run: RunDir, *only: Path) -> None:
    """Before a command's work. `only` has the files that it would write, where it is not `train`."""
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
    present = [path for path in only or is_ours if path.is_dir() or (path.exists() and path.stat().st_size)]
    foreign = [path.name for path in present if not (path.is_file() and is_ours[path](_text(path)))]
    if foreign:
        raise UserError(
            f"output_dir={run} holds files that dflash_ddp did not write, and that this command would overwrite: "
            f"{', '.join(foreign)}. Move them, or choose another output_dir."
        )


@contextmanager
def own_file(path: Path, key: str) -> Iterator[None]:
    """Write `path` inside this. It is for a file whose content could be anyone's, so a checksum is kept beside it."""
    record = path.with_name(f".{path.name}.checksum")
    is_free = not path.exists() or (path.is_file() and not path.stat().st_size)
    if not (is_free or (path.is_file() and record.is_file() and _text(record) == checksum(path))):
        raise UserError(
            f"{key}={path} exists, and no {record.name} beside it shows that dflash_ddp wrote it as it is now. "
            "Remove it, or choose another name."
        )
    yield
    write_text(record, checksum(path))


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Fix that, or choose another place.") from error


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _has_keys(value: Any, *names: str) -> bool:
    return isinstance(value, dict) and all(name in value for name in names)


def _is_config(text: str) -> bool:
    try:
        return are_saved_settings(yaml.safe_load(text))
    except yaml.YAMLError:
        return False


def _is_metrics(text: str, may_be_torn: bool) -> bool:
    """A crash may have left a line short."""
    lines = map(_parsed, text.splitlines())
    return all(may_be_torn if line is None else _has_keys(line, "step", "drafter_wait") for line in lines)


def _is_summary(text: str) -> bool:
    found = _parsed(text)
    return _has_keys(found, "summary", "steps", "data") and _has_keys(found["summary"], "Target", "Drafter")


def _is_startup(text: str) -> bool:
    ranks = _parsed(text)
    return isinstance(ranks, list) and bool(ranks) and all(_has_keys(each, "rank", "role", "pid") for each in ranks)
