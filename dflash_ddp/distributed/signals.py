"""Hearing a request to stop. Python's handlers wait for the main thread, which may be blocked; a pipe does not."""

import os
import select
import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignals:
    """Takes over the process's handlers until it is closed."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup = signal.set_wakeup_fd(self._writer)
        self._old_handlers = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}

    def wait(self, seconds: float) -> int:
        """The signal that came in that time, or 0."""
        heard = os.read(self._reader, 64) if select.select([self._reader], [], [], seconds)[0] else b""
        return next((number for number in heard if number in STOP_SIGNALS), 0)

    def wake(self) -> None:
        os.write(self._writer, b"\0")

    def close(self) -> None:
        signal.set_wakeup_fd(self._old_wakeup)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        os.close(self._reader)
        os.close(self._writer)
