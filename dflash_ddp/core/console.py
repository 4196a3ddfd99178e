"""Logging: plain lines for people, which read alike in a terminal and in a cluster's log file."""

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

from dflash_ddp.core.command_lines import redacted
from dflash_ddp.core.files import write_text

QUIET_S = 12  # The longest silence. It is a little longer than the time between two progress lines.

log = logging.getLogger("dflash_ddp")
# This logger writes to the run's log file alone. It is for text that is printed in another way, such as a final error.
log_file = logging.getLogger("dflash_ddp_file")
log_file.handlers = [logging.NullHandler()]
log_file.propagate = False


def _redact_vllm_arguments(text: str) -> str:
    """Hide secrets only in lines about vLLM's arguments, since other lines may show the user's data."""
    return re.sub(r"(vllm_args|vllm serve).*", lambda found: redacted(found[0]), text)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = _redact_vllm_arguments(record.getMessage())
    record.args = ()
    return True


log.addFilter(_redact_record)  # A filter on the logger also covers the handlers of a calling program.


@contextmanager
def console() -> Iterator[None]:
    """Send log lines to standard output, unless the calling program has given our logger a handler of its own."""
    old_handlers = log.handlers
    old_level = log.level
    old_propagate = log.propagate
    if not old_handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(_LineFormatter())
        log.handlers = [handler]
        log.propagate = False
    log.setLevel(old_level or logging.INFO)
    try:
        yield
    finally:
        log.handlers = old_handlers
        log.propagate = old_propagate
        log.setLevel(old_level)


@contextmanager
def one_run() -> Iterator[None]:
    """Collect a run's lines, so that `keep_log` can begin its file with those logged before the run had a folder."""
    collector = MemoryHandler(capacity=1)  # Until it is given a target, it only collects.
    log.handlers = [*log.handlers, collector]
    log_file.handlers = [collector]
    try:
        yield
    finally:
        log.handlers = [each for each in log.handlers if each is not collector]
        log_file.handlers = [logging.NullHandler()]
        if collector.target:
            collector.target.close()


def keep_log(path: Path) -> None:
    """Append the run's lines to this file too. It has an effect only inside `one_run`."""
    for collector in log_file.handlers:
        if isinstance(collector, MemoryHandler) and not collector.target:
            _redact_stored_log(path)
            file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(_LineFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            collector.setTarget(file)


def _redact_stored_log(path: Path) -> None:
    """Remove secrets from the log of an older run, whose release wrote vLLM's arguments there in full."""
    if not path.is_file():
        return
    text = path.read_text(encoding="utf-8", errors="replace")
    cleaned = _redact_vllm_arguments(text)
    if cleaned != text:
        write_text(path, cleaned)


def speak(on: bool) -> None:
    """Choose whether this rank logs everything or only errors. In a job of several ranks, one rank logs for all."""
    log.setLevel(logging.INFO if on else logging.ERROR)


def warn_from_any_rank(message: str) -> None:
    """Log a warning about something that only this rank knows, even if the rank otherwise logs only errors."""
    _log_at_any_level(logging.WARNING, message)


def _log_at_any_level(level: int, message: str) -> None:
    log.handle(log.makeRecord(log.name, level, __file__, 0, message, (), None))


class _LineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING and record.name == log.name:
            record.message = f"{record.levelname.capitalize()}: {record.message}"
        return printable(super().formatMessage(record))


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def framed(last_words: str) -> str:
    """Frame a job's last message, so that it stands out from the traceback and summary that torchrun adds."""
    rule = "=" * 100
    return (
        f"\n{rule}\n{printable(last_words)}\n{rule}\nWhatever torchrun prints below only says that the job has ended.\n"
    )


def counted(number: float, noun: str, plural: str | None = None) -> str:
    """For example "1 layer" or "1,024 rows". Give `plural` for a noun that does not simply take an s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,.0f} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Format seconds as hours, minutes and seconds, such as "1:02:03"."""
    return str(timedelta(seconds=round(seconds)))


class SignOfLife(logging.Handler):
    """Logs that the work goes on whenever nothing else has been logged for a while."""

    activity = ""  # What the job is waiting for. The watchdog sets it, if there is one.

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._started = clock()
        self._last_line = self._started

    def emit(self, record: logging.LogRecord) -> None:
        self._last_line = self._clock()

    def tick(self) -> None:
        now = self._clock()
        if now - self._last_line < QUIET_S:
            return
        line = f"Still working after {duration(now - self._started)}"
        if self.activity:
            line += f": {self.activity}"
        _log_at_any_level(logging.INFO, f"{line}.")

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
    """Logs a line every few seconds about a long piece of work, with the time left if its size is known."""

    def __init__(self, label: str, total: int | None = None, done: int = 0, every_s: float = 10.0) -> None:
        self.label = label
        self.total = total
        self.done = done
        self.every_s = every_s
        self._done_at_start = done
        self._started = time.monotonic()
        self._last_line = self._started

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if now - self._last_line < self.every_s and self.done != self.total:
            return
        self._last_line = now
        line = f"{self.label} {self.done:,}"
        if self.total:
            line += f"/{self.total:,}"
        if note:
            line += f", {note}"
        if self.total and self._done_at_start < self.done < self.total:
            seconds_each = (now - self._started) / (self.done - self._done_at_start)
            line += f", {self.ending(seconds_each * (self.total - self.done))}"
        log.info(line)

    def ending(self, left_s: float) -> str:
        """Return the end of the line, given the time that the rest of this work will take at its pace so far."""
        return f"{duration(left_s)} left"
