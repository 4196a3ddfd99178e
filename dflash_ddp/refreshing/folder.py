"""The folder that `refresh` works in.

Each call that trains makes an update, which is an ordinary run in a numbered folder. Update 0 is a copy of the first
drafter. An update's folder appears atomically with its data, and the update is finished once it holds its result.
"""

from dataclasses import asdict, dataclass, field, fields
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import PARTIAL, read_json, sync, write_json, writing
from dflash_ddp.core.run_dir import ExportDir, FolderEntry, RunDir, has_held_a_run
from dflash_ddp.target.identity import TargetIdentity

FORMAT_VERSION = 1  # of update.json and refresh.json
RECENT_UPDATES = 16


@dataclass(frozen=True)
class RefreshResult:
    """What one call has found. docs/reference.md explains the fields."""

    serve: str
    improved: bool = False
    before: float | None = None
    after: float | None = None
    difference: float | None = None
    interval: list[float] | None = None
    old_traffic: dict[str, Any] | None = None
    new_records: int = 0
    run: str | None = None

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})


@dataclass(frozen=True)
class Beginning:
    """What an update was begun with, as its update.json holds it."""

    target: dict[str, Any]  # the fields of a TargetIdentity
    held_out: list[list[int]] = field(default_factory=list)  # prompts that stand for its traffic from now on
    start: int = 0  # the update whose drafter it fine-tunes
    keys: str = ""  # a digest of the settings that decide its result
    new_records: int = 0
    answers_anew: bool = False  # whether the target has changed, so that the data's answers are replaced
    # Only update 0 has these two.
    first_drafter: str = ""  # a checksum of drafter.init
    first_run: str | None = None  # the folder of the run that made it


class Update(RunDir):
    record = FolderEntry("update.json")
    result = FolderEntry("refresh.json")
    taken = FolderEntry("taken.bin")  # the hashes of the records that were new for it, as little-endian uint64
    new_data = FolderEntry("new.jsonl")
    old_data = FolderEntry("old.jsonl")
    held_out = FolderEntry("held_out.jsonl")

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def is_finished(self) -> bool:
        return self.number == 0 or self.result.is_file()

    def beginning(self) -> Beginning:
        stored = _read(self.record)
        try:
            return Beginning(**stored)
        except TypeError as error:
            raise Damaged(f"{self.record} is missing or damaged. Restore it, or choose another output_dir.") from error

    def target(self) -> TargetIdentity:
        return TargetIdentity(**self.beginning().target)

    def begin(self, beginning: Beginning) -> None:
        write_json(self.record, {"format_version": FORMAT_VERSION, **asdict(beginning)}, indent=None)

    def finish(self, result: RefreshResult) -> None:
        """The checkpoints' tensors go, since each update would add several times the drafter's size."""
        result.write(self.result)
        with writing(self.checkpoints):
            for checkpoint in self.saved_checkpoints():
                checkpoint.weights.unlink(missing_ok=True)
                checkpoint.optimizer.unlink(missing_ok=True)


class RefreshDir:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.result = self.path / "refresh.json"
        self.best = ExportDir(self.path / "best")

    def update(self, number: int) -> Update:
        return Update(self.path / "updates" / str(number))

    def updates(self) -> list[Update]:
        """Return the updates in order. Only the last may be unfinished."""
        return list(takewhile(lambda update: update.path.is_dir(), map(self.update, count())))

    def recent(self, before: int) -> list[Update]:
        """Return the last few updates before that number, without update 0. Their traffic must not be forgotten."""
        return [self.update(number) for number in range(max(1, before - RECENT_UPDATES), before)]

    def best_update(self) -> Update:
        first, *later = self.updates()
        return next((update for update in reversed(later) if _read(update.result).get("improved")), first)

    def check(self) -> None:
        """Refuse a folder that holds something else, or from which an update has gone."""
        if has_held_a_run(RunDir(self.path)):
            raise UserError(f"output_dir={self.path} holds a training run. Give refresh a folder of its own.")
        following = self.update(len(self.updates()))
        if sum(each.name.isdecimal() for each in following.path.parent.glob("*")) > following.number:
            raise UserError(f"{following} is gone, with its list of the records that were taken. Restore it.")
        names = {each.name for each in fields(RefreshResult)}
        is_foreign = {
            self.best.path: self.best.path.exists() and not (self.best.path.is_symlink() and self.updates()),
            self.result: self.result.exists() and not names <= _read(self.result).keys(),
        }
        if foreign := [path.name for path, found in is_foreign.items() if found]:
            raise UserError(
                f"output_dir={self.path} holds {foreign[0]}, which refresh did not write and would overwrite. Move "
                "it, or choose another output_dir."
            )

    def point_at(self, update: Update) -> None:
        """Replace the link in one step, so that it leads to a whole drafter at every moment."""
        link = self.best.path.with_name(f".{self.best.path.name}{PARTIAL}")
        with writing(self.best.path):
            link.unlink(missing_ok=True)
            link.symlink_to(update.export.path.relative_to(self.path))
            link.replace(self.best.path)
            sync(self.path)


def _read(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict):
        return {}
    if stored.pop("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    return stored
