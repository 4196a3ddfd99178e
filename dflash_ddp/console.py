"""Plain lines for people, alike in a terminal and in a cluster's log file."""

import logging
import re
import sys
import time
from datetime import timedelta
from logging.handlers import MemoryHandler
from pathlib import Path

log = logging.getLogger("dflash_ddp")
log_file = logging.getLogger("dflash_ddp_file")  # for what is printed in another way: a job's last words


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING and record.name == log.name:
            record.message = f"{record.levelname.capitalize()}: {record.message}"
        return printable(super().formatMessage(record))


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Lines())
    held = MemoryHandler(capacity=1)  # With no target yet, it only collects.
    log.handlers, log_file.handlers, log.propagate, log_file.propagate = [handler, held], [held], False, False
    log.setLevel(logging.INFO)


def keep_log(path: Path) -> None:
    """From now on lines go to this file too, beginning with those already said."""
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_Lines("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for handler in log.handlers:
        if isinstance(handler, MemoryHandler):
            handler.setTarget(file)


def speak(on: bool) -> None:
    """In a job of several ranks one speaks for all; the rest say only errors."""
    log.setLevel(logging.INFO if on else logging.ERROR)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """A line every few seconds about a long piece of work, with the time left when its size is known."""

    def __init__(self, label: str, total: int | None = None, done: int = 0, every_s: float = 10.0) -> None:
        self.label, self.total, self.done, self.every_s = label, total, done, every_s
        self._done_at_start = done
        self._started = self._spoke = time.monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if now - self._spoke < self.every_s and self.done != self.total:
            return
        self._spoke = now
        parts = [f"{self.label} {self.done:,}" + (f"/{self.total:,}" if self.total else ""), note]
        if self.total and self._done_at_start < self.done < self.total:
            pace = (now - self._started) / (self.done - self._done_at_start)
            parts.append(f"{duration(pace * (self.total - self.done))} left")
        log.info(", ".join(filter(None, parts)))
