"""What the journal beside a file of generated answers tells a reader of that file. `generation` writes both."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.folders import say_once

# Why a server gave no answer. Journals hold these words.
REFUSALS = REFUSED, FILTERED, EMPTY = "the server refused it", "the server filtered it", "the answer stayed empty"


@dataclass
class _Progress:
    done: int = 0  # conversations
    asked: int = 0
    refused: int = 0
    limits: list[int] = field(default_factory=list)  # the data.max_length of each conversation that had no room
    interrupted: bool = False  # in the middle of a write
    edited: bool = False  # The file is no longer what the journal describes.


def journal_of(answers: Path) -> Path:
    return answers.with_name(f".{answers.name}.journal")


def line_digest(line: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(line)


def was_refused(entry: dict) -> bool:
    return entry.get("problem", "").endswith(REFUSALS)


def header_of(answers: Path) -> dict[str, Any]:
    """The first line of the file's journal. It is empty where there is no journal, or a damaged one."""
    with suppress(OSError, ValueError, TypeError), journal_of(answers).open("rb") as journal:
        return dict(json.loads(journal.readline()))
    return {}


def generated_among(files: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each file that has a journal, with the journal's first line. A link stands for the file that it points to."""
    for file in files:
        answers = file.resolve() if file.is_symlink() and not journal_of(file).exists() else file
        if header := header_of(answers):
            yield answers, header


def refuse_unfinished(files: Iterable[Path], max_length: int | None = None) -> None:
    """Given `max_length`, it also warns of answers that were left out for a lower one."""
    for answers, header in generated_among(files):
        progress, total = _progress(answers), header.get("conversations")
        if max_length and (lower := [limit for limit in progress.limits if limit < max_length]):
            say_once(
                f"{answers} lacks answers in {len(lower):,} conversations, which had no room in "
                f"data.max_length={max(lower)}. The command that began it adds them, under a higher limit."
            )
        if not (missing := _what_is_missing(progress, total)):
            if total is None:
                say_once(
                    f"{answers} is from an earlier release, which did not record whether generation was finished. Its "
                    f"journal has {progress.done:,} conversations. If the data had more, the command that began it "
                    "answers the rest."
                )
        elif progress.edited:
            say_once(f"The generation of {answers} was unfinished ({missing}), and the file has been changed since.")
        else:
            began = f" with data.path={header['data']}" if header.get("data") else ""
            raise UserError(
                f"The generation of {answers} is unfinished: {missing}. To finish it, run the regenerate or train "
                f"command that began it{began} again, or let that command end. To use only the answers that are "
                "there, copy the file to another name and give the copy."
            )


def _what_is_missing(progress: _Progress, total: int | None) -> str | None:
    """Journals of format 1 have no `total`."""
    if total is not None and progress.done < total:
        return f"{progress.done:,} of {total:,} conversations are done"
    if progress.interrupted:
        return f"it was interrupted after {progress.done:,} conversations"
    if 2 * progress.refused > progress.asked:
        return f"the server refused {progress.refused:,} of {progress.asked:,} conversations"
    return None


def _progress(answers: Path) -> _Progress:
    progress = _Progress()
    with journal_of(answers).open("rb") as journal, answers.open("rb") as file:
        journal.readline()
        for line in journal:
            try:
                entry = dict(json.loads(line))
            except (ValueError, TypeError):
                progress.interrupted = True
                break
            if entry.get("row") and not progress.edited:
                record = file.readline()
                if not record.endswith(b"\n") and line_digest(record + b"\n") != entry["row"]:
                    progress.interrupted = True
                    break
                progress.edited = line_digest(record) != entry["row"]
            progress.done += 1
            progress.asked += not entry.get("kept")
            progress.refused += was_refused(entry)
            if "max_length" in entry:
                progress.limits.append(entry["max_length"])
        progress.edited |= file.readline().endswith(b"\n")
    return progress
