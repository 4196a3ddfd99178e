"""The division of a run's conversations into segments, so that training can begin before all have their answers.

A conversation's segment follows from its question alone, so each segment is a fair sample of the data, and repeats meet
in one segment. The held-out conversations are all in the first. A folder beside the answers holds the division, and a
file of answers for each segment. When the last is whole, they are merged into one file in the order of the data.
"""

import heapq
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import read_json, write_json, writing
from dflash_ddp.data.conversation import Conversation, Entry
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.journal_header import JournalHeader, refusal, stored_header
from dflash_ddp.generation.selection import Selection, Task, answers_file, segments_of
from dflash_ddp.generation.writing import Part

FORMAT_VERSION = 1
MOST_SEGMENTS = 64
FEWEST_ROWS = 16  # A segment is expected to fill this many, since its last row is only partly full.
FEWEST_CONVERSATIONS = 4  # that can be trained on, in each segment
LEFT_OUT = -1  # in place of a segment's number


@dataclass(frozen=True)
class Division:
    """What the first start chose. Later starts follow it, even if more data has been appended."""

    segments: int
    share: float  # Only this share of the conversations takes part, if a budget could not nearly pay for them all.
    held_out: list[int]  # their places in the data
    keys: dict[str, Any]  # the settings that it was made for
    gpu_hours: float = 0.0  # that the run had spent when it last finished a segment on all ranks

    @classmethod
    def choose(cls, settings: Settings, selection: Selection, rows: float, share: float) -> "Division | None":
        """Divides a `share` of data that is expected to fill so many `rows`. Returns None if it stays whole."""
        if settings.data.weights or not selection.asked.any():
            return None
        held_out = np.flatnonzero(selection.survey.hold_out(settings.data)).tolist()
        usable = selection.asked | ~selection.anew
        usable[held_out] = False
        segments = segments_for(settings, share * rows)
        while segments > 1 or (segments and share < 1):
            division = cls(segments, share, held_out, keys_of(settings))
            numbers = division.numbers(selection)[usable]
            if np.bincount(numbers[numbers != LEFT_OUT], minlength=segments).min() >= FEWEST_CONVERSATIONS:
                return division
            segments //= 2
        return None

    def numbers(self, selection: Selection) -> np.ndarray:
        """Returns the segment of each conversation."""
        numbers = (selection.survey.lots() / self.share * self.segments).astype(np.int64)
        numbers[numbers >= self.segments] = LEFT_OUT
        numbers[self._is_held_out(selection)] = 0
        return numbers

    def with_held_out(self, selection: Selection) -> Selection:
        return selection.survey.selection(self._is_held_out(selection))

    def _is_held_out(self, selection: Selection) -> np.ndarray:
        return np.isin(np.arange(len(selection.asked)), self.held_out)


def segments_for(settings: Settings, rows: float) -> int:
    """With data.weights there is one, since a small source would be repeated in a few steps, and then not be seen."""
    return 1 if settings.data.weights else max(1, min(MOST_SEGMENTS, int(rows / FEWEST_ROWS)))


def keys_of(settings: Settings) -> dict[str, Any]:
    data = settings.data
    return {"data.holdout": data.holdout, "data.weights": data.weights, "train.gpu_hours": settings.train.gpu_hours}


def earlier_answers(settings: Settings) -> tuple[Path, JournalHeader | None]:
    """Returns where earlier answers lie, in the one file or else in its segments, and their header if there are any."""
    out = answers_file(settings)
    segments = SegmentFolder(out)
    for place, file in ((out, out), (segments.path, segments.answers(0))):
        if header := stored_header(file, settings.target):
            return place, header
    return out, None


class SegmentFolder:
    """The folder beside a run's file of answers."""

    def __init__(self, merged: Path) -> None:
        self.merged = merged
        self.path = segments_of(merged)
        self._division = self.path / "division.json"
        self._tasks = self.path / "tasks"  # Every start writes these again, for the rank that will deal them out.

    def answers(self, number: int) -> Path:
        return self.path / f"{number}.jsonl"

    @property
    def is_merged(self) -> bool:
        """Whether the one file holds anything. If these segments were never begun, it came from elsewhere."""
        return self.merged.is_file() and self.merged.stat().st_size > 0

    def read_division(self) -> Division | None:
        fields = read_json(self._division)
        if not fields:
            return None
        try:
            if fields.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a newer dflash_ddp; upgrade to open it.")
            return Division(**fields)
        except (KeyError, TypeError) as error:
            raise Damaged(f"{self._division} does not hold a division into segments; move it elsewhere.") from error

    def division_for(self, settings: Settings) -> Division | None:
        """Returns the division that answers were begun in. Other settings can use those only once they are merged."""
        has_begun = self.answers(0).is_file() and self.answers(0).stat().st_size > 0
        division = self.read_division() if has_begun else None
        for name, value in keys_of(settings).items():
            if division and division.keys[name] != value:
                if self.is_merged:
                    return None
                raise refusal(self.path, f"was begun with {name}={division.keys[name]}, not {value}")
        return division

    def write_division(self, division: Division) -> None:
        write_json(self._division, {"format_version": FORMAT_VERSION, **asdict(division)}, indent=None)

    def write_tasks(self, tasks: Iterator[Task], numbers: np.ndarray, segments: int) -> None:
        """Sorts the data into the first so many segments in one pass. `numbers` has each conversation's segment."""
        with writing(self._tasks), ExitStack() as stack:
            self._tasks.mkdir(parents=True, exist_ok=True)
            files = [stack.enter_context((self._tasks / str(number)).open("w")) for number in range(segments)]
            for task in tasks:
                if 0 <= numbers[task.place] < segments:
                    print(
                        json.dumps([vars(task.conversation), *task[1:]], default=str), file=files[numbers[task.place]]
                    )

    def part(self, number: int) -> Part:
        tasks = partial(self._read_tasks, number)
        return Part(self.answers(number), [task.asked for task in tasks()], tasks)

    def begin_merged(self, header: JournalHeader) -> None:
        """Leaves an empty file whose journal shows other commands that its generation is unfinished."""
        with closing(AnswerFile(self.merged)) as output:
            if output.header() is None:
                output.begin(header.to_json())

    def merge(self, header: JournalHeader, segments: int, opened: Sequence[AnswerFile]) -> AnswerFile:
        """Writes the first so many segments into the one file, and returns that, closed. Some are `opened` already."""
        with ExitStack() as stack:
            by_path = {output.path: output for output in opened}
            streams = []
            conversations = 0
            for number in range(segments):
                path = self.answers(number)
                output = by_path.get(path) or stack.enter_context(closing(AnswerFile(path)))
                places = [task.place for task in self._read_tasks(number)]
                if sum(1 for _ in output.entries_and_lines()) != len(places):
                    raise UserError(f"{path} no longer holds its segment's answers. Restore it and its journal.")
                streams.append(zip(places, output.entries_and_lines(), strict=True))
                conversations += len(places)
            merged = stack.enter_context(closing(AnswerFile(self.merged)))
            in_order = map(itemgetter(1), heapq.merge(*streams, key=itemgetter(0)))
            merged.rewrite(replace(header, conversations=conversations).to_json(), in_order)
        with writing(self._tasks):
            shutil.rmtree(self._tasks)
        return merged

    def _read_tasks(self, number: int) -> Iterator[Task]:
        with (self._tasks / str(number)).open() as file:
            for line in file:
                fields, *rest = json.loads(line)
                source = fields["source"] and Entry(*fields["source"])
                yield Task(Conversation(**fields | {"source": source, "notes": ()}), *rest)
