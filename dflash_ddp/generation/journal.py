"""The file of answers, and the journal beside it that lets a run go on after any interruption.

The journal's first line is a `JournalHeader`. Each further line stands for one conversation of the input, in order:
its digest, the digest of the record written for it (null if skipped), and what went wrong, if anything.
An entry is written before its record, so a kill can leave only an entry without a record, or half a line.
To replace records, both files are written again under other names. The change takes effect when the
new journal is renamed.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import try_lock, writing
from dflash_ddp.data.conversation import STOP_STRING, Conversation, Unusable
from dflash_ddp.data.generated import journal_of, line_digest, was_refused
from dflash_ddp.generation.journal_header import refusal
from dflash_ddp.generation.turns import NO_ROOM, Dialogue

RECORD_STARTS = (b'{"messages"', b'{"text"', b'{"input_ids"')


class AnswerFile:
    """The file of answers, open for appending."""

    def __init__(self, path: Path, max_length: int | None = None) -> None:
        """Opens and locks the file. `max_length` is the limit on prompts that is now in force, if there is one."""
        self.path = path
        self.journal_path = journal_of(path)
        self._max_length = max_length
        self._scratch = path.with_name(f".{path.name}.again")
        self._count_afresh()
        if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or self.journal_path.exists())):
            raise self._refusal(f"exists, and no {self.journal_path.name} beside it shows that regenerate wrote it")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._journal = self.journal_path.open("a+b")
            if not try_lock(self._journal):
                self._journal.close()
                raise UserError(f"Another regenerate is writing {path}; let it end, or stop it.")
            if self._scratch.exists() and not journal_of(self._scratch).exists():
                self._scratch.replace(path)  # An earlier `redo` was killed between its two renames.
            self._scratch.unlink(missing_ok=True)
            journal_of(self._scratch).unlink(missing_ok=True)
            self._file = path.open("a+b")

    def header(self) -> dict[str, Any] | None:
        """Returns the stored header, or None if there are no answers to continue."""
        self._journal.seek(0)
        return self._parse(self._journal.readline()) if self.path.stat().st_size else None

    def begin(self, header: dict[str, Any]) -> None:
        with writing(self.journal_path):
            self._journal.truncate(0)
        self._append(self._journal, _line(header))

    def resume(self, header: dict[str, Any], conversations: Iterator[Conversation]) -> None:
        """Consumes the conversations that are done, and checks each. No file changes until all of them have passed."""
        self._file.seek(0)
        self._journal.seek(0)
        stored_header = self._journal.readline()
        file_end = 0
        journal_end = len(stored_header)
        for line in self._journal:
            if not line.endswith(b"\n"):
                break
            entry = self._parse(line)
            if entry.get("row") is not None:
                record = self._file.readline()
                if _is_torn(record) or line_digest(record + b"\n") == entry["row"]:
                    break
                if line_digest(record) != entry["row"]:
                    raise self._refusal(f"was changed at line {self.written + 1} since regenerate wrote it")
                file_end += len(record)
            conversation = next(conversations, None)
            if conversation is None:
                raise self._refusal(f"was begun from other data, with more than {counted(self.read, 'conversation')}")
            if _source_digest(conversation) != entry.get("source"):
                raise self._refusal(f"was begun from other data: the first difference is at {conversation.origin}")
            journal_end += len(line)
            self._count(entry)
        if not _is_torn(self._file.readline()):
            raise self._refusal(f"has lines after line {self.written} that its journal lacks; remove them to go on")
        with writing(self.path):
            self._file.truncate(file_end)
            self._journal.truncate(journal_end)
            if _line(header) != stored_header:
                self._replace_header(_line(header))

    def write(self, dialogue: Dialogue) -> None:
        entry, line = self._entry_and_line(dialogue)
        if "problem" in entry and entry["problem"] not in self.problems:
            log.warning(f"{entry['origin']} {entry['problem']}. {entry['detail']}".strip())
        self._add(entry, line)

    def keep(self, dialogue: Dialogue) -> None:
        """Writes a conversation that no engine was asked about, with the answers that it has."""
        entry, line = self._entry_and_line(dialogue)
        self._add(entry | {"kept": True}, line)

    def skip(self, conversation: Conversation, why: str) -> None:
        dialogue = Dialogue(conversation)
        dialogue.conclude([], Unusable(why))
        self.keep(dialogue)

    def redo(self, answered: Iterator[Dialogue]) -> None:
        """Writes both files again, with a dialogue from `answered` for each place in `to_redo`.

        A conversation that gets no answer this time keeps the answers that it had.
        """

        def redone() -> Iterator[tuple[dict, bytes]]:
            for entry, line in self.entries_and_lines():
                if self._is_to_redo(entry):
                    new_entry, new_line = self._entry_and_line(next(answered))
                    if new_line or not line:
                        entry = new_entry
                        line = new_line
                yield entry, line

        self.rewrite(self.header() or {}, redone())

    def rewrite(self, header: dict[str, Any], entries_and_lines: Iterable[tuple[dict, bytes]]) -> None:
        """Replaces all that both files hold, atomically."""
        with closing(AnswerFile(self._scratch)) as new:
            new.begin(header)
            self._count_afresh()
            for entry, line in entries_and_lines:
                new._add(entry, line)
                self._count(entry)
            with writing(self.path):
                new.sync()
                new.journal_path.replace(self.journal_path)
                new.path.replace(self.path)
            # We go on with the new files, and closing `new` closes the old ones.
            self._file, new._file = new._file, self._file
            self._journal, new._journal = new._journal, self._journal

    def sync(self) -> None:
        with writing(self.path):
            for file in (self._journal, self._file):
                os.fsync(file.fileno())

    def close(self) -> None:
        with writing(self.path), self._file, self._journal:
            self.sync()

    def _replace_header(self, header: bytes) -> None:
        """Replaces the journal's first line atomically, and holds the lock throughout."""
        new = journal_of(self._scratch).open("a+b")
        try_lock(new)
        new.write(header)
        self._journal.seek(0)
        self._journal.readline()
        shutil.copyfileobj(self._journal, new)
        new.flush()
        os.fsync(new.fileno())
        journal_of(self._scratch).replace(self.journal_path)
        self._journal.close()
        self._journal = new

    def _append(self, file: BinaryIO, line: bytes) -> None:
        with writing(self.path):
            file.write(line)
            file.flush()

    def _add(self, entry: dict, line: bytes) -> None:
        self._append(self._journal, _line(entry))
        self._append(self._file, line)
        self._count(entry)

    def entries_and_lines(self) -> Iterator[tuple[dict, bytes]]:
        """Yields each entry of the journal with its record, which is empty if the conversation was skipped."""
        self._file.seek(0)
        self._journal.seek(0)
        for entry in map(self._parse, islice(self._journal, 1, None)):
            yield entry, self._file.readline() if entry["row"] else b""

    def _entry_and_line(self, dialogue: Dialogue) -> tuple[dict[str, Any], bytes]:
        record = dialogue.record()
        source = dialogue.source
        line = _line(record) if record else b""
        entry: dict[str, Any] = {"source": _source_digest(source), "row": line_digest(line) if record else None}
        if cut := sum(message.get("finish_reason") == "length" for message in dialogue.messages):
            entry["cut"] = cut
        if failure := dialogue.failure:
            problem = f"{'ended early' if record else 'skipped'}: {failure.reason}"
            entry |= {"problem": problem, "origin": source.origin, "detail": failure.detail}
            if failure.reason == NO_ROOM:
                entry["max_length"] = self._max_length
        return entry, line

    def _is_to_redo(self, entry: dict) -> bool:
        """Says whether another server, another try or today's higher limit may supply the missing answers."""
        if "max_length" in entry:
            return self._max_length is None or self._max_length > entry["max_length"]
        return was_refused(entry)

    def _count_afresh(self) -> None:
        self.read = 0  # This counts the conversations that have an entry, and the next three count some of those.
        self.written = 0
        self.not_asked = 0
        self.refused = 0
        self.cut = 0  # This counts the answers that the length limit cut.
        self.problems: Counter[str] = Counter()
        self.to_redo: list[int] = []  # These are the places of the conversations to ask for again.
        self.last_refusal = ""

    def _count(self, entry: dict) -> None:
        if self._is_to_redo(entry):
            self.to_redo.append(self.read)
        if was_refused(entry):
            self.refused += 1
            self.last_refusal = f"{entry['origin']} {entry['problem']}. {entry['detail']}"
        self.read += 1
        if entry.get("row") is not None:
            self.written += 1
        if entry.get("kept"):
            self.not_asked += 1
        self.cut += entry.get("cut", 0)
        if "problem" in entry:
            self.problems[entry["problem"]] += 1

    def _parse(self, line: bytes) -> dict:
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            raise self._refusal(f"cannot be continued, since {self.journal_path.name} is damaged") from None

    def _refusal(self, why: str) -> UserError:
        return refusal(self.path, why)


def _is_torn(line: bytes) -> bool:
    """Says whether a line is empty or only the beginning of a record. Anything else is not ours to cut off."""
    try:
        json.loads(line)
    except ValueError:
        return not line.endswith(b"\n") and any(start.startswith(line[: len(start)]) for start in RECORD_STARTS)
    return False


def _line(value: Any) -> bytes:
    """Returns a line of JSON, in which dates become text.

    It is ASCII, so that no reader can split a record at U+2028 or stumble on a lone surrogate.
    """
    return json.dumps(value, default=str).encode() + b"\n"


def _source_digest(conversation: Conversation) -> str:
    if not conversation.messages:
        return line_digest(_line([conversation.text, conversation.token_ids, conversation.loss_mask]))
    mark = ("finish_reason", STOP_STRING)  # The digests in older journals were made without this field.
    messages = [dict(field for field in turn.items() if field != mark) for turn in conversation.messages]
    return line_digest(_line([messages, conversation.tools]))
