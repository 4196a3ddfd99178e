"""A thread in every rank that sends heartbeats to the others, and ends the job when a rank is dead or stuck.

NCCL's own watchdog cannot do this job: it takes back-pressure for a hang, and it blames the rank that waited.

`Watchdog` runs the thread, and `Effort` measures whether a slow phase is still at work. `health.py` judges the result.
"""

import json
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import NamedTuple, NoReturn, get_args

import psutil
import torch.distributed as dist

from dflash_ddp.config.sections import DistributedSettings
from dflash_ddp.core.console import SignOfLife, framed, log_file, printable
from dflash_ddp.core.errors import Stopped
from dflash_ddp.core.files import AWAITED_LOCKS
from dflash_ddp.distributed.health import ALL_RANKS, BEAT_S, Health, Heartbeat, Pace
from dflash_ddp.distributed.stop_requests import Stop, StopSignals, Torchrun
from dflash_ddp.distributed.topology import Launch

NOTICEABLE = 0.1  # The least work that counts as effort, in seconds of CPU time or in MiB of disk traffic.


class Verdict(NamedTuple):
    """How the job ends. The first verdict that reaches the store holds for all ranks."""

    exit_code: int = 0
    message: str = ""  # Success has no message.
    for_good: bool = False  # torchrun must not restart the job.


class Watchdog:
    def __init__(self, store: dist.Store, launch: Launch, role: str, keys: DistributedSettings) -> None:
        """`store` must be a separate connection, since the main thread's is blocked whenever that thread waits."""
        self.stop: Stop | None = None  # Setting this on any rank asks all ranks to stop.
        self.saves_on_stop = False  # While rank 0 has this set, its main thread ends the job when asked to stop.
        self.after_stop = ""  # What a user should know who stops the job in its present stage.
        self.usually_awaits: Sequence[int] = ALL_RANKS
        self.answered = 0.0
        self.heartbeats: list[Heartbeat] = []  # The latest of each rank.
        self._store = store
        self._launch = launch
        self._settings = keys
        self._health = self._new_health()
        self._own = Heartbeat(launch.rank, role, launch.node, os.getpid(), entered=time.monotonic())
        self._heartbeat_keys = [f"heartbeat/{rank}" for rank in range(launch.world)]
        self._effort = Effort()
        self._efforts = 0
        self._torchrun = Torchrun()
        self._exchange_heartbeats()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Run the thread, which watches the ranks, hears signals and may end the process.

        Outside this block, the watchdog only keeps track of the phase.
        """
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

    def enter(self, phase: str, pace: Pace, row: int | None = None, awaits: Sequence[int] | None = None) -> None:
        """Record that this rank begins a new phase."""
        now = time.monotonic()
        last = self._own
        self._own = replace(
            last,
            phase=phase,
            pace=pace,
            awaits=self.usually_awaits if awaits is None else awaits,
            row=last.row if row is None else row,
            phases=last.phases + 1,
            entered=now,
            waited_s=replace(last, clock=now).total_wait_s,
        )

    @contextmanager
    def in_collectives(self, ranks: Sequence[int]) -> Iterator[None]:
        """Give the timeout to work that holds collectives among `ranks`, inside a phase that may take any time."""
        outer = self._own
        if outer.pace not in ("slow", "patient"):
            yield
            return
        self.enter(outer.phase, "busy", awaits=tuple(ranks))
        yield
        self.enter(outer.phase, outer.pace)

    def take_role(self, role: str) -> None:
        self._own = replace(self._own, role=role)

    def describe(self) -> str:
        """Name this rank with its role and phase, for the start of a message."""
        return str(self._own)

    def check_stop(self) -> None:
        """Raise if the job was asked to stop.

        Long work that can be left at any time calls this, since outside `guarding` nothing else would end it.
        """
        if self.stop:
            raise Stopped(self._stop_message(self.stop), self.stop.exit_code)

    def await_cause(self) -> None:
        """Give the thread time to name the cause of a broken link. Most likely the rank at its other end has died."""
        self._health.silence_s = min(self._health.silence_s, 5)
        time.sleep(self._health.silence_s + 3)

    def end(self, code: int, message: str, for_good: bool = False) -> NoReturn:
        """End all ranks, with no restart if `for_good`. The first verdict stands, and each node prints it once."""
        try:
            self._pronounce(Verdict(code, message, for_good))
        except dist.DistError:
            self._print(message)
        _exit_now(code)

    def _run(self, signals: StopSignals) -> None:
        try:
            self._pronounce(self._watch(signals))
        except dist.DistError:  # The store is gone or out of reach.
            if self._launch.world == self._launch.local_world:
                self._outlast_torchrun()
            if self._launch.local_rank == 0:
                self._print(
                    f"Error: {self._own} lost contact with torchrun on the first node, which ended or is cut off."
                )
            _exit_now(1)

    def _watch(self, signals: StopSignals) -> Verdict:
        """Exchange heartbeats until this rank or another one has a verdict."""
        while not self._store.check(["verdict"]):
            signalled = signals.wait(BEAT_S)
            if signalled and not self.stop:
                self.stop = signalled
            self._exchange_stop_request()
            self._exchange_heartbeats()
            fault = self._health.fault(self.heartbeats, time.monotonic())
            if fault:
                return Verdict(1, f"Error: {fault}")
            if self.stop and self._launch.rank == 0 and not self.saves_on_stop:
                return Verdict(self.stop.exit_code, self._stop_message(self.stop), for_good=True)
            slowest = min(self.heartbeats, key=lambda each: get_args(Pace).index(each.pace))
            SignOfLife.activity = str(slowest)
        return Verdict()  # A verdict is already in the store, and that one stands.

    def _exchange_stop_request(self) -> None:
        if self.stop:
            self._store.set("stop", json.dumps(self.stop))
        elif self._store.check(["stop"]):
            self.stop = Stop(*json.loads(self._store.get("stop")))

    def _exchange_heartbeats(self) -> None:
        self._store.set(self._heartbeat_keys[self._launch.rank], json.dumps(asdict(self._new_heartbeat())))
        self.heartbeats = [Heartbeat(**json.loads(text)) for text in self._store.multi_get(self._heartbeat_keys)]

    def _new_heartbeat(self) -> Heartbeat:
        if self._own.pace == "slow" and self._effort.has_grown():
            self._efforts += 1
        return replace(self._own, clock=time.monotonic(), efforts=self._efforts, answered=self.answered)

    def _new_health(self) -> Health:
        return Health(self._settings.timeout_s, self._launch.node, _is_alive, self._settings.idle_s)

    def _stop_message(self, stop: Stop) -> str:
        return f"Stopped by {stop.cause}. {self.after_stop}".strip()

    def _outlast_torchrun(self) -> None:
        """Let a job on one node finish its step and save after torchrun has ended. Training needs no store."""
        if self._launch.rank != 0:
            while _is_alive(self.heartbeats[0].pid):
                time.sleep(BEAT_S)
        elif self.saves_on_stop:
            self.stop = self.stop or Stop("the end of torchrun", 1)
            health = self._new_health()
            while not health.fault([self._new_heartbeat()], time.monotonic()):
                time.sleep(BEAT_S)

    def _pronounce(self, proposed: Verdict) -> None:
        """Propose a verdict, and carry out the one that stands. This returns only if that one is success."""
        verdict = Verdict(*json.loads(self._store.compare_set("verdict", "", json.dumps(proposed))))
        if not verdict.message:
            return
        is_first_on_node = self._store.add(f"spoken/{self._launch.node}", 1) == 1
        if is_first_on_node:
            self._print(verdict.message)
            if verdict.for_good and verdict.exit_code:
                self._torchrun.forbid_restart()
        # Let all ranks read the verdict. The first exit makes torchrun end the rest, and on the first node the store.
        time.sleep(2 * BEAT_S)
        self._kill_frozen_ranks()
        _exit_now(verdict.exit_code)

    def _kill_frozen_ranks(self) -> None:
        """A frozen rank on this node would otherwise hold its GPU through torchrun's whole grace period."""
        for each in self.heartbeats:
            with suppress(psutil.Error):
                if each.node == self._launch.node and psutil.Process(each.pid).status() == psutil.STATUS_STOPPED:
                    psutil.Process(each.pid).kill()

    def _print(self, message: str) -> None:
        log_file.error(message)
        text = framed(message) if self._launch.world > 1 else printable(message)
        with suppress(OSError):  # A closed pipe must not keep the job alive.
            print(text, file=sys.stderr, flush=True)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _exit_now(code: int) -> NoReturn:
    """Exit without Python's cleanup, in which the process groups would wait for sends that nobody will receive."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)


class Effort:
    """Tells whether a process is still at work, in a phase that may take any time and reports no progress.

    It counts the CPU time of the thread that creates it and of child processes, such as compilers, and the disk traffic
    of all threads. Other threads' CPU time is left out, since NCCL's threads and the watchdog's run on through a hang.
    """

    def __init__(self) -> None:
        self._main_thread_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._own_work = 0.0
        self._childrens_work = 0.0

    def has_grown(self) -> bool:
        """Whether the process has worked since this last returned True. Waiting for a file lock counts as work."""
        # The children come last, since finding them reads all of /proc.
        return self._has_worked() or bool(AWAITED_LOCKS) or self._children_have_worked()

    def _has_worked(self) -> bool:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        disk_mib = (usage.ru_inblock + usage.ru_oublock) * 512 / 2**20
        total = time.clock_gettime(self._main_thread_clock) + disk_mib
        if abs(total - self._own_work) < NOTICEABLE:
            return False
        self._own_work = total
        return True

    def _children_have_worked(self) -> bool:
        total = 0.0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                times = child.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        if abs(total - self._childrens_work) < NOTICEABLE:  # The total falls when a child exits.
            return False
        self._childrens_work = total
        return True
