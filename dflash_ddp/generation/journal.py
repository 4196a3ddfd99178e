"""The file of answers, and the journal beside it that lets a run go on after any interruption.

The journal's first line holds the settings. Each further line stands for one conversation of the input, in order:
its digest, the digest of the record written for it (null if skipped), and what went wrong, if anything.
An entry is written before its record, so a kill can leave only an entry without a record, or half a line.
To replace records, both files are written again under other names. Renaming the journal makes that count.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import try_lock, writing
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.generation.turns import REFUSALS, Dialogue

FORMAT = 1
RECORD_START = b'{"messages"'
IF_UNRECORDED = {"regenerate.share": 1.0}  # what a journal from before a key existed means


class AnswerFile:
    """The file of answers, open for appending."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.journal_path = path, _journal_of(path)
        self._scratch = path.with_name(f".{path.name}.again")
        self._header = {"format": FORMAT} | settings
        self._count_afresh()
        if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or self.journal_path.exists())):
            raise self._refusal(f"exists, and no {self.journal_path.name} beside it shows that regenerate wrote it")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._journal = self.journal_path.open("a+b")
            if not try_lock(self._journal):
                self._journal.close()
                raise UserError(f"Another regenerate is writing {path}; let it end, or stop it.")
            if self._scratch.exists() and not _journal_of(self._scratch).exists():
                self._scratch.replace(path)
            self._scratch.unlink(missing_ok=True)
            _journal_of(self._scratch).unlink(missing_ok=True)
            self._file = path.open("a+b")

    def resume(self, conversations: Iterator[Conversation]) -> None:
        """Consume the conversations that are done, and check each against its record. Nothing is cut before that."""
        self._file.seek(0)
        self._journal.seek(0)
        if self.path.stat().st_size == 0:
            with writing(self.journal_path):
                self._journal.truncate(0)
            self._append(self._journal, _line(self._header))
            return
        header = IF_UNRECORDED | self._parse(self._journal.readline())
        for name, value in self._header.items():
            if header.get(name) != value:
                raise self._refusal(f"was begun with {name}={header.get(name)}, not {value}")
        file_end, journal_end = 0, self._journal.tell()
        for line in self._journal:
            if not line.endswith(b"\n"):
                break
            entry = self._parse(line)
            if entry.get("row") is not None:
                record = self._file.readline()
                if _is_torn(record) or _digest(record + b"\n") == entry["row"]:
                    break
                if _digest(record) != entry["row"]:
                    raise self._refusal(f"was changed at line {self.written + 1} since regenerate wrote it")
                file_end += len(record)
            conversation = next(conversations, None)
            if conversation is None:
                raise self._refusal(f"was begun from other data, with more than these {self.read:,} conversations")
            if _source_digest(conversation) != entry.get("source"):
                raise self._refusal(f"was begun from other data: the first difference is at {conversation.origin}")
            journal_end += len(line)
            self._count(entry)
        if not _is_torn(self._file.readline()):
            raise self._refusal(f"has lines after line {self.written} that its journal lacks; remove them to go on")
        with writing(self.path):
            self._file.truncate(file_end)
            self._journal.truncate(journal_end)

    def write(self, dialogue: Dialogue) -> None:
        entry, line = _entry_and_line(dialogue)
        if "problem" in entry and entry["problem"] not in self.problems:
            log.warning(f"{entry['origin']} {entry['problem']}. {entry['detail']}".strip())
        self._add(entry, line)

    def keep(self, conversation: Conversation) -> None:
        """Write it with the answers that it has."""
        dialogue = Dialogue(replace(conversation, held_out=False))
        dialogue.conclude(conversation.messages)
        dialogue.generated = conversation.generated
        entry, line = _entry_and_line(dialogue)
        self._add(entry | {"kept": True}, line)

    def skip(self, conversation: Conversation, why: str) -> None:
        dialogue = Dialogue(conversation)
        dialogue.conclude([], Unusable(why))
        self._add(_entry_and_line(dialogue)[0] | {"kept": True}, b"")

    def replace_refused(self, answered: Iterator[Dialogue]) -> None:
        """`answered` gives one dialogue for each place in `refused`. One that gets no answer keeps what it had."""
        with closing(AnswerFile(self._scratch, self._header)) as new:
            new.resume(iter([]))
            self._count_afresh()
            for entry, line in self._entries_and_lines():
                if _was_refused(entry):
                    again = _entry_and_line(next(answered))
                    entry, line = again if again[0]["row"] or not line else (entry, line)
                new._add(entry, line)
                self._count(entry)
            with writing(self.path):
                new._sync()
                new.journal_path.replace(self.journal_path)
                new.path.replace(self.path)
            self._file, new._file, self._journal, new._journal = new._file, self._file, new._journal, self._journal

    def close(self) -> None:
        with writing(self.path), self._file, self._journal:
            self._sync()

    def _sync(self) -> None:
        for file in (self._journal, self._file):
            os.fsync(file.fileno())

    def _append(self, file: BinaryIO, line: bytes) -> None:
        with writing(self.path):
            file.write(line)
            file.flush()

    def _add(self, entry: dict, line: bytes) -> None:
        self._append(self._journal, _line(entry))
        self._append(self._file, line)
        self._count(entry)

    def _entries_and_lines(self) -> Iterator[tuple[dict, bytes]]:
        self._file.seek(0)
        self._journal.seek(0)
        for entry in map(self._parse, islice(self._journal, 1, None)):
            yield entry, self._file.readline() if entry["row"] else b""

    def _count_afresh(self) -> None:
        self.read = self.written = self.not_asked = self.cut = 0
        self.problems: Counter[str] = Counter()
        self.refused: list[int] = []  # the places of those that another server, or another try, may answer
        self.last_refusal = ""

    def _count(self, entry: dict) -> None:
        if _was_refused(entry):
            self.refused.append(self.read)
            self.last_refusal = f"{entry['origin']} {entry['problem']}. {entry['detail']}"
        self.read += 1
        self.written += entry.get("row") is not None
        self.not_asked += entry.get("kept", False)
        self.cut += entry.get("cut", 0)
        if "problem" in entry:
            self.problems[entry["problem"]] += 1

    def _parse(self, line: bytes) -> dict:
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            raise self._refusal(f"cannot be continued, since {self.journal_path.name} is damaged") from None

    def _refusal(self, why: str) -> UserError:
        return UserError(f"{self.path} {why}. It is left as it is: choose another regenerate.out, or delete it.")


def _journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.journal")


def _entry_and_line(dialogue: Dialogue) -> tuple[dict[str, Any], bytes]:
    record, source = dialogue.record(), dialogue.source
    line = _line(record) if record else b""
    entry: dict[str, Any] = {"source": _source_digest(source), "row": _digest(line) if record else None}
    if cut := sum(message.get("finish_reason") == "length" for message in dialogue.messages):
        entry["cut"] = cut
    if failure := dialogue.failure:
        problem = f"{'ended early' if record else 'skipped'}: {failure.reason}"
        entry |= {"problem": problem, "origin": source.origin, "detail": failure.detail}
    return entry, line


def _was_refused(entry: dict) -> bool:
    return entry.get("problem", "").endswith(REFUSALS)


def _is_torn(line: bytes) -> bool:
    """Whether this is nothing, or only the beginning of a record. Anything else is not ours to cut off."""
    try:
        json.loads(line)
    except ValueError:
        return not line.endswith(b"\n") and RECORD_START.startswith(line[: len(RECORD_START)])
    return False


def _line(value: Any) -> bytes:
    """ASCII, so that no reader can split a record at U+2028 or stumble on a lone surrogate. Dates become text."""
    return json.dumps(value, default=str).encode() + b"\n"


def _digest(line: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(line)


def _source_digest(conversation: Conversation) -> str:
    return _digest(_line([conversation.messages, conversation.tools]))
