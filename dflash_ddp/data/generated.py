"""What `regenerate` stores beside the text of its answers, as a reader of those answers needs it.

The journal, a hidden file beside the answers, says whether generation is finished. Each record also holds the token
ids that the target generated, under keys that say whether the ids still fit. The `generation` package writes both.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import xxhash

from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.data.conversation import MODEL_WRITTEN, Conversation
from dflash_ddp.data.readers.containers import MAX_RECORD_SIZE
from dflash_ddp.data.readers.fields import without_nulls
from dflash_ddp.data.readers.paths import warn_once
from dflash_ddp.data.templates.chat_template import DATE, Template
from dflash_ddp.data.templates.probes import ASK

_KEY_FORMAT = 1  # This version is hashed into every answer's key.

# These are the reasons why a server gave no answer. Stored journals hold these very words.
REFUSED = "the server refused it"
FILTERED = "the server filtered it"
EMPTY = "the answer stayed empty"
REFUSALS = (REFUSED, FILTERED, EMPTY)


def vocabulary_checksum(tokenizer: Any) -> str:
    """Return a checksum of the tokens and their ids, which no upgrade of a library changes."""
    return digest(sorted(tokenizer.get_vocab().items()))


class AnswerKeys:
    """Makes the keys of generated ids. A key changes with the tokenizer, the template, its variables or the answer."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._cached_setup_digest = lru_cache(maxsize=64)(self._setup_digest)

    def key(self, variables: dict[str, Any], turn: int, answer: dict) -> str:
        """Return the key of one answer. `variables` are its conversation's own variables for the template."""
        setup = self._cached_setup_digest(json.dumps(variables, default=str))
        calls = [without_nulls(call["function"]) for call in answer.get("tool_calls", [])]
        return digest([setup, turn, [answer["content"], answer.get("reasoning_content", ""), calls]])

    def token_ids(self, conversation: Conversation, turns: list[int]) -> dict[int, list[int]]:
        """Return the stored ids of those turns whose keys still match."""
        stored = conversation.generated
        if not stored:
            return {}
        keys = {turn: self.key(conversation.variables, turn, conversation.messages[turn]) for turn in turns}
        return {turn: stored[key] for turn, key in keys.items() if key in stored}

    def _setup_digest(self, variables: str) -> str:
        """Hash all but the answer. Variables count only by what they do to a prompt, and the date does not count."""
        template = self._template.given(json.loads(variables)).given({DATE: ""})
        prompt = template.render([ASK], prompt=True)
        return digest([_KEY_FORMAT, self._vocabulary, template.tokenizer.chat_template, prompt])

    @cached_property
    def _vocabulary(self) -> str:
        return vocabulary_checksum(self._template.tokenizer)


@dataclass
class _Progress:
    """What a journal says of its file. The counts are of conversations."""

    done: int = 0
    asked: int = 0
    refused: int = 0
    limits: list[int] = field(default_factory=list)  # the data.max_length of each conversation that had no room
    interrupted: bool = False  # whether generation stopped in the middle of a write
    edited: bool = False  # whether the file is no longer what the journal describes


def is_model_written(file: Path) -> bool:
    """Whether the file begins with a prompt that a target wrote for itself, or with the answer to one."""
    with suppress(OSError, ValueError, TypeError), file.open("rb") as lines:
        return dict(json.loads(lines.readline(MAX_RECORD_SIZE))).get(MODEL_WRITTEN) is True
    return False


def journal_of(answers: Path) -> Path:
    return answers.with_name(f".{answers.name}.journal")


def line_digest(line: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(line)


def was_refused(entry: dict) -> bool:
    return entry.get("problem", "").endswith(REFUSALS)


def header_of(answers: Path) -> dict[str, Any]:
    """Return the first line of the file's journal. It is empty if the journal is missing or damaged."""
    with suppress(OSError, ValueError, TypeError), journal_of(answers).open("rb") as journal:
        return dict(json.loads(journal.readline()))
    return {}


def generated_among(files: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each file that has a journal, with the journal's header. A link stands for the file that it points to."""
    for file in files:
        answers = file.resolve() if file.is_symlink() and not journal_of(file).exists() else file
        if header := header_of(answers):
            yield answers, header


def refuse_unfinished(files: Iterable[Path], max_length: int | None = None) -> None:
    """Refuse a file whose generation is unfinished. Given `max_length`, warn of answers that a lower limit left out."""
    for answers, header in generated_among(files):
        progress = _read_progress(answers)
        lower_limits = [limit for limit in progress.limits if max_length and limit < max_length]
        if lower_limits:
            warn_once(
                f"{answers} lacks answers in {counted(len(lower_limits), 'conversation')}, which had no room in "
                f"data.max_length={max(lower_limits)}. The command that began it adds them, under a higher limit."
            )
        total = header.get("conversations")  # Journals of format 1 have no total.
        missing = _what_is_missing(progress, total)
        if missing and not progress.edited:
            began = f" with data.path={header['data']}" if header.get("data") else ""
            raise UserError(
                f"The generation of {answers} is unfinished: {missing}. To finish it, run the regenerate or train "
                f"command that began it{began} again, or let that command end. To use only the answers that are "
                "there, copy the file to another name and give the copy."
            )
        if missing:
            warn_once(f"The generation of {answers} was unfinished ({missing}), and the file has been changed since.")
        elif total is None:
            warn_once(
                f"{answers} is from an earlier release, which did not record whether generation was finished. Its "
                f"journal has {counted(progress.done, 'conversation')}. If the data had more, the command that began "
                "it answers the rest."
            )


def _what_is_missing(progress: _Progress, total: int | None) -> str | None:
    if total is not None and progress.done < total:
        verb = "is" if total == 1 else "are"
        return f"{progress.done:,} of {counted(total, 'conversation')} {verb} done"
    if progress.interrupted:
        return f"it was interrupted after {counted(progress.done, 'conversation')}"
    if 2 * progress.refused > progress.asked:
        return f"the server refused {progress.refused:,} of {counted(progress.asked, 'conversation')}"
    return None


def _read_progress(answers: Path) -> _Progress:
    """Compare the journal with the file. An entry's "row" is the digest of the line that was written for it."""
    progress = _Progress()
    with journal_of(answers).open("rb") as journal, answers.open("rb") as file:
        journal.readline()  # Skip the header.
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
            if not entry.get("kept"):
                progress.asked += 1
            if was_refused(entry):
                progress.refused += 1
            if "max_length" in entry:
                progress.limits.append(entry["max_length"])
        if file.readline().endswith(b"\n"):  # The file has a line that the journal does not know.
            progress.edited = True
    return progress
