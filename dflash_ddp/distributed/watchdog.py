"""A thread in every rank that tells the others what it is doing, and ends the job when one is dead or stuck.

NCCL's own watchdog cannot do this: it takes back-pressure for a hang, and names the rank that waited.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import NoReturn

import psutil
import torch.distributed as dist

from dflash_ddp.core.console import SignOfLife, framed, log_file, printable
from dflash_ddp.distributed.health import BEAT_S, Health, Heartbeat, Pace
from dflash_ddp.distributed.signals import StopSignals
from dflash_ddp.distributed.topology import Launch


class Watchdog:
    def __init__(self, store: dist.Store, launch: Launch, role: str, timeout_s: float) -> None:
        """`store` must be a connection of its own: the main thread's is blocked whenever that thread waits."""
        self._store, self._launch, self._health = store, launch, Health(timeout_s, launch.node, _is_alive)
        self._own = Heartbeat(launch.rank, role, launch.node, os.getpid(), entered=time.monotonic())
        self._keys = [f"heartbeat/{rank}" for rank in range(launch.world)]
        self.saves_on_signal = False  # While rank 0 has this set, it ends the job itself after a signal.
        self.stop_signal = 0
        self.heartbeats: list[Heartbeat] = []
        self._beat()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Only inside this does it watch, hear signals, and end the process. Outside, it just keeps the phase."""
        signals = StopSignals()
        thread = threading.Thread(target=self._run, args=[signals], name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._pronounce(0, "")  # From here on, a rank that exits is not a fault.
            signals.wake()
            thread.join()
            signals.close()
            SignOfLife.activity = ""

    def enter(self, phase: str, pace: Pace, row: int | None = None) -> None:
        now, last = time.monotonic(), self._own
        self._own = replace(
            last,
            phase=phase,
            pace=pace,
            row=last.row if row is None else row,
            phases=last.phases + 1,
            entered=now,
            waited_s=replace(last, clock=now).total_wait_s,
        )

    def describe(self) -> str:
        return str(self._own)

    def await_cause(self) -> None:
        """A link broke, most likely since its other end died. Give the thread a moment to name that rank."""
        self._health.silence_s = min(self._health.silence_s, 5)
        time.sleep(self._health.silence_s + 3)

    def end(self, code: int, message: str) -> NoReturn:
        """End all ranks. The first verdict stands, and each node prints it once."""
        self._pronounce(code, message)
        os._exit(code)

    def _run(self, signals: StopSignals) -> None:
        try:
            self._pronounce(*self._until_verdict(signals))
        except dist.DistError:
            if self._launch.local_rank == 0:
                self._say(
                    f"Error: {self._own} lost contact with torchrun on the first node, which ended or is cut off."
                )
            _leave(1)

    def _until_verdict(self, signals: StopSignals) -> tuple[int, str]:
        while not self._store.check(["verdict"]):
            if heard := signals.wait(BEAT_S):  # A signal to any rank is a request to all.
                self._store.set("stop", str(heard))
            if not self.stop_signal and self._store.check(["stop"]):
                self.stop_signal = int(self._store.get("stop"))
            self._beat()
            if fault := self._health.fault(self.heartbeats, time.monotonic()):
                return 1, f"Error: {fault}"
            if self.stop_signal and self._launch.rank == 0 and not self.saves_on_signal:
                return 128 + self.stop_signal, f"Stopped by {signal.Signals(self.stop_signal).name}."
            SignOfLife.activity = str(
                min(self.heartbeats, key=lambda each: ("slow", "busy", "waiting").index(each.pace))
            )
        return 0, ""  # Someone else's verdict stands.

    def _beat(self) -> None:
        self._store.set(self._keys[self._launch.rank], json.dumps(asdict(replace(self._own, clock=time.monotonic()))))
        self.heartbeats = [Heartbeat(**json.loads(text)) for text in self._store.multi_get(self._keys)]

    def _pronounce(self, code: int, message: str) -> None:
        """Returns only when the verdict that stands is success."""
        code, message = json.loads(self._store.compare_set("verdict", "", json.dumps([code, message])))
        if code == 0:
            return
        if self._store.add(f"spoken/{self._launch.node}", 1) == 1:
            self._say(message)
        time.sleep(2 * BEAT_S)  # The first exit makes torchrun end the rest, and on the first node the store too.
        for each in self.heartbeats:  # A frozen rank would hold its GPU through torchrun's whole grace period.
            with suppress(psutil.Error):
                if each.node == self._launch.node and psutil.Process(each.pid).status() == psutil.STATUS_STOPPED:
                    psutil.Process(each.pid).kill()
        _leave(code)

    def _say(self, message: str) -> None:
        log_file.error(message)
        with suppress(OSError):  # A closed pipe must not keep the job alive.
            print(framed(message) if self._launch.world > 1 else printable(message), file=sys.stderr, flush=True)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _leave(code: int) -> NoReturn:
    """Not through Python's exit: destroying the process groups would wait for sends that nobody will receive."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)
