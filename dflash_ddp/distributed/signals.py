"""Hearing a request to stop. Python's handlers wait for the main thread, which may be blocked; a pipe does not."""

import os
import select
import signal
from typing import NamedTuple


class Stop(NamedTuple):
    cause: str
    exit_code: int


def stop_signals() -> list[signal.Signals]:
    """Under nohup, a terminal that closes is no request."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *hang_up]


class StopSignals:
    """Takes over the process's handlers until it is closed."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup = signal.set_wakeup_fd(self._writer)
        self._old_handlers = {number: signal.signal(number, lambda *_: None) for number in stop_signals()}

    def wait(self, seconds: float) -> Stop | None:
        """For a signal that came in that time."""
        heard = os.read(self._reader, 64) if select.select([self._reader], [], [], seconds)[0] else b""
        return next((Stop(number.name, 128 + number) for number in self._old_handlers if number in heard), None)

    def wake(self) -> None:
        os.write(self._writer, b"\0")

    def close(self) -> None:
        signal.set_wakeup_fd(self._old_wakeup)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        os.close(self._reader)
        os.close(self._writer)


class Torchrun:
    """The one that started this rank, if any did. It makes each of its ranks the leader of a session."""

    def __init__(self) -> None:
        done, most = (int(os.environ.get(f"TORCHELASTIC_{name}", 0)) for name in ("RESTART_COUNT", "MAX_RESTARTS"))
        self.would_restart, self._pid = done < most and os.getsid(0) == os.getpid(), os.getppid()

    def forbid_restart(self) -> None:
        """It restarts after any exit code but 0, and never after a signal of its own."""
        if self.would_restart and os.getppid() == self._pid:
            os.kill(self._pid, signal.SIGTERM)
