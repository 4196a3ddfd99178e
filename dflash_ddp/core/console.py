"""Plain lines for people, alike in a terminal and in a cluster's log file."""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from logging.handlers import MemoryHandler
from pathlib import Path

from dflash_ddp.core.redaction import redacted

log = logging.getLogger("dflash_ddp")
log_file = logging.getLogger("dflash_ddp_file")  # for what is printed in another way: a job's last words
log_file.handlers, log_file.propagate = [logging.NullHandler()], False

QUIET_S = 12  # A little longer than a progress line takes.


def _without_secrets(text: str) -> str:
    """Only a line about vLLM's arguments is touched, since others may show the user's data."""
    return re.sub(r"(vllm_args|vllm serve).*", lambda found: redacted(found[0]), text)


def _hide_secrets(record: logging.LogRecord) -> bool:
    """As the logger's filter, this also covers a handler of the calling program's."""
    record.msg, record.args = _without_secrets(record.getMessage()), ()
    return True


log.addFilter(_hide_secrets)


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def framed(last_words: str) -> str:
    """So that they stand out from the traceback and the summary with which torchrun follows them."""
    rule = "=" * 100
    return (
        f"\n{rule}\n{printable(last_words)}\n{rule}\nWhatever torchrun prints below only says that the job has ended.\n"
    )


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING and record.name == log.name:
            record.message = f"{record.levelname.capitalize()}: {record.message}"
        return printable(super().formatMessage(record))


@contextmanager
def console() -> Iterator[None]:
    """Lines go to standard output, unless the calling program has given our logger a handler of its own."""
    handlers, level, propagate = log.handlers, log.level, log.propagate
    if not handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(_Lines())
        log.handlers, log.propagate = [handler], False
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)


@contextmanager
def one_run() -> Iterator[None]:
    """Collect a run's lines, so that `keep_log` can begin its file with those said before it had a folder."""
    held = MemoryHandler(capacity=1)  # With no target yet, it only collects.
    log.handlers, log_file.handlers = [*log.handlers, held], [held]
    try:
        yield
    finally:
        log.handlers, log_file.handlers = [each for each in log.handlers if each is not held], [logging.NullHandler()]
        if held.target:
            held.target.close()


def keep_log(path: Path) -> None:
    """Inside `one_run`: from now on lines go to this file too."""
    for held in log_file.handlers:
        if isinstance(held, MemoryHandler) and not held.target:
            _clean_log(path)
            file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(_Lines("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            held.setTarget(file)


def _clean_log(path: Path) -> None:
    """An earlier release wrote vLLM's arguments there whole."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if (cleaned := _without_secrets(text)) != text:
        from dflash_ddp.core.files import write_text  # Late, since a command's first line waits for this module.

        write_text(path, cleaned)


def speak(on: bool) -> None:
    """In a job of several ranks one speaks for all; the rest say only errors."""
    log.setLevel(logging.INFO if on else logging.ERROR)


def warn_from_any_rank(message: str) -> None:
    """For what only this rank knows, whether or not it is the one that speaks."""
    log.handle(log.makeRecord(log.name, logging.WARNING, __file__, 0, message, (), None))


def counted(number: float, noun: str, plural: str | None = None) -> str:
    """For example "1 layer" or "1,024 rows". Give `plural` for a noun that does not simply take an s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,.0f} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class SignOfLife(logging.Handler):
    """Says that work goes on whenever nothing else has been said for a while."""

    activity = ""  # what the job is waiting for, where a watchdog knows

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._started = self._spoke = clock()

    def emit(self, record: logging.LogRecord) -> None:
        self._spoke = self._clock()

    def tick(self) -> None:
        if (now := self._clock()) - self._spoke >= QUIET_S:
            line = f"Still working after {duration(now - self._started)}" + (self.activity and f": {self.activity}")
            log.handle(log.makeRecord(log.name, logging.INFO, "", 0, f"{line}.", (), None))  # Whatever `speak` says.

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def tick_until_done() -> None:
            while not done.wait(0.5):
                self.tick()

        log.handlers = [*log.handlers, self]
        threading.Thread(target=tick_until_done, name="sign of life", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            log.handlers = [each for each in log.handlers if each is not self]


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
