"""A thread in every rank that tells the others what it is doing, and ends the job when one is dead or stuck.

NCCL's own watchdog cannot do this: it takes back-pressure for a hang, and names the rank that waited.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple, NoReturn, get_args

import psutil
import torch.distributed as dist

from dflash_ddp.config.sections import DistributedSettings
from dflash_ddp.core.console import SignOfLife, framed, log_file, printable
from dflash_ddp.core.errors import Stopped
from dflash_ddp.distributed.effort import Effort
from dflash_ddp.distributed.health import BEAT_S, Health, Heartbeat, Pace
from dflash_ddp.distributed.signals import Stop, StopSignals, Torchrun
from dflash_ddp.distributed.topology import Launch


class Verdict(NamedTuple):
    exit_code: int = 0
    message: str = ""  # Success has none.
    for_good: bool = False


class Watchdog:
    def __init__(self, store: dist.Store, launch: Launch, role: str, keys: DistributedSettings) -> None:
        """`store` must be a connection of its own: the main thread's is blocked whenever that thread waits."""
        self._new_health = partial(Health, keys.timeout_s, launch.node, _is_alive, keys.idle_s)
        self._store, self._launch, self._health = store, launch, self._new_health()
        self._own = Heartbeat(launch.rank, role, launch.node, os.getpid(), entered=time.monotonic())
        self._keys = [f"heartbeat/{rank}" for rank in range(launch.world)]
        self._effort, self._efforts, self._torchrun = Effort(), 0, Torchrun()
        self.saves_on_stop = False  # While rank 0 has this set, it ends the job itself when asked to.
        self.stop: Stop | None = None  # Set on any rank, it is a request to all.
        self.after_stop = ""  # what a user who stops the job in its present stage should know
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
            self._pronounce(Verdict())  # From here on, a rank that exits is not a fault.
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

    def take_role(self, role: str) -> None:
        self._own = replace(self._own, role=role)

    def describe(self) -> str:
        return str(self._own)

    def check_stop(self) -> None:
        """For long work that can be left at any time. Without the guarding thread, nothing else would end it."""
        if self.stop:
            raise Stopped(self._stopped_by(self.stop), self.stop.exit_code)

    def await_cause(self) -> None:
        """A link broke, most likely since its other end died. Give the thread a moment to name that rank."""
        self._health.silence_s = min(self._health.silence_s, 5)
        time.sleep(self._health.silence_s + 3)

    def end(self, code: int, message: str, for_good: bool = False) -> NoReturn:
        """End all ranks; `for_good` with no restart. The first verdict stands, and each node prints it once."""
        try:
            self._pronounce(Verdict(code, message, for_good))
        except dist.DistError:
            self._say(message)
        _leave(code)

    def _run(self, signals: StopSignals) -> None:
        try:
            self._pronounce(self._until_verdict(signals))
        except dist.DistError:
            if self._launch.world == self._launch.local_world:
                self._outlast_torchrun()
            if self._launch.local_rank == 0:
                self._say(
                    f"Error: {self._own} lost contact with torchrun on the first node, which ended or is cut off."
                )
            _leave(1)

    def _until_verdict(self, signals: StopSignals) -> Verdict:
        while not self._store.check(["verdict"]):
            if (heard := signals.wait(BEAT_S)) and not self.stop:
                self.stop = heard
            if self.stop:
                self._store.set("stop", json.dumps(self.stop))
            elif self._store.check(["stop"]):
                self.stop = Stop(*json.loads(self._store.get("stop")))
            self._beat()
            if fault := self._health.fault(self.heartbeats, time.monotonic()):
                return Verdict(1, f"Error: {fault}")
            if self.stop and self._launch.rank == 0 and not self.saves_on_stop:
                return Verdict(self.stop.exit_code, self._stopped_by(self.stop), for_good=True)
            SignOfLife.activity = str(min(self.heartbeats, key=lambda each: get_args(Pace).index(each.pace)))
        return Verdict()  # Someone else's stands.

    def _stopped_by(self, stop: Stop) -> str:
        return f"Stopped by {stop.cause}. {self.after_stop}".strip()

    def _outlast_torchrun(self) -> None:
        """Training needs no store, so a job on one node can still finish its step and save."""
        if self._launch.rank != 0:
            while _is_alive(self.heartbeats[0].pid):
                time.sleep(BEAT_S)
        elif self.saves_on_stop:
            self.stop, health = self.stop or Stop("the end of torchrun", 1), self._new_health()
            while not health.fault([self._heartbeat()], time.monotonic()):
                time.sleep(BEAT_S)

    def _heartbeat(self) -> Heartbeat:
        self._efforts += self._own.pace == "slow" and self._effort.has_grown()
        return replace(self._own, clock=time.monotonic(), efforts=self._efforts)

    def _beat(self) -> None:
        self._store.set(self._keys[self._launch.rank], json.dumps(asdict(self._heartbeat())))
        self.heartbeats = [Heartbeat(**json.loads(text)) for text in self._store.multi_get(self._keys)]

    def _pronounce(self, verdict: Verdict) -> None:
        """Returns only when the verdict that stands is success."""
        verdict = Verdict(*json.loads(self._store.compare_set("verdict", "", json.dumps(verdict))))
        if not verdict.message:
            return
        if self._store.add(f"spoken/{self._launch.node}", 1) == 1:
            self._say(verdict.message)
            if verdict.for_good and verdict.exit_code:
                self._torchrun.forbid_restart()
        time.sleep(2 * BEAT_S)  # The first exit makes torchrun end the rest, and on the first node the store too.
        for each in self.heartbeats:  # A frozen rank would hold its GPU through torchrun's whole grace period.
            with suppress(psutil.Error):
                if each.node == self._launch.node and psutil.Process(each.pid).status() == psutil.STATUS_STOPPED:
                    psutil.Process(each.pid).kill()
        _leave(verdict.exit_code)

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
