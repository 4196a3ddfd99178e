"""The file of answers, and the journal beside it that lets a run go on after any interruption.

The journal's first line holds the settings. Each further line stands for one conversation of the input, in order:
its digest, the digest of the record written for it (null if skipped), and what went wrong, if anything.
An entry is written before its record, so a kill can leave only an entry without a record, or half a line.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import sync, try_lock, writing
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.generation.turns import Dialogue

FORMAT = 1
RECORD_START = b'{"messages"'


class AnswerFile:
    """The file of answers, open for appending."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.journal_path = path, path.with_name(f".{path.name}.journal")
        self.read = self.written = self.cut = 0
        self.problems: Counter[str] = Counter()
        self._header = {"format": FORMAT} | settings
        if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or self.journal_path.exists())):
            raise self._refusal(f"exists, and no {self.journal_path.name} beside it shows that regenerate wrote it")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file, self._journal = path.open("a+b"), self.journal_path.open("a+b")
            if not try_lock(self._journal):
                self._file.close()
                self._journal.close()
                raise UserError(f"Another regenerate is writing {path}; let it end, or stop it.")

    def resume(self, conversations: Iterator[Conversation]) -> None:
        """Consume the conversations that are done, and check each against its record. Nothing is cut before that."""
        self._file.seek(0)
        self._journal.seek(0)
        if self.path.stat().st_size == 0:
            with writing(self.journal_path):
                self._journal.truncate(0)
            self._append(self._journal, _line(self._header))
            return
        header = self._parse(self._journal.readline())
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
        record, source = dialogue.record(), dialogue.source
        line = _line(record) if record else b""
        entry: dict[str, Any] = {"source": _source_digest(source), "row": _digest(line) if record else None}
        if cut := sum(message.get("finish_reason") == "length" for message in dialogue.messages):
            entry["cut"] = cut
        if failure := dialogue.failure:
            problem = f"{'ended early' if record else 'skipped'}: {failure.reason}"
            entry |= {"problem": problem, "origin": source.origin, "detail": failure.detail}
            if problem not in self.problems:
                log.warning(f"{source.origin} {problem}. {failure.detail}".strip())
        self._append(self._journal, _line(entry))
        self._append(self._file, line)
        self._count(entry)

    def close(self) -> None:
        with writing(self.path), self._file, self._journal:
            sync(self.journal_path)
            sync(self.path)

    def _append(self, file: BinaryIO, line: bytes) -> None:
        with writing(self.path):
            file.write(line)
            file.flush()

    def _count(self, entry: dict) -> None:
        self.read += 1
        self.written += entry.get("row") is not None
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


def _is_torn(line: bytes) -> bool:
    """Whether this is nothing, or only the beginning of a record. Anything else is not ours to cut off."""
    try:
        json.loads(line)
    except ValueError:
        return not line.endswith(b"\n") and RECORD_START.startswith(line[: len(RECORD_START)])
    return False


def _line(value: Any) -> bytes:
    """ASCII, so that no reader can split a record at U+2028 or stumble on a lone surrogate."""
    return json.dumps(value).encode() + b"\n"


def _digest(line: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(line)


def _source_digest(conversation: Conversation) -> str:
    return _digest(_line([conversation.messages, conversation.tools]))
