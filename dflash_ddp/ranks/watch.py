"""A thread in every rank that tells the others what it is doing, and ends the job when one is dead or stuck.

NCCL's own watchdog cannot do this: it takes back-pressure for a hang, and names the rank that waited.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal, NoReturn

import psutil
import torch.distributed as dist

from dflash_ddp.console import duration, log, log_file, printable
from dflash_ddp.ranks.topology import Launch

BEAT_S = 0.5
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

# busy: work that must end within the timeout. slow: work that may take any time. waiting: for another rank.
Pace = Literal["busy", "slow", "waiting"]


@dataclass(frozen=True)
class Pulse:
    """What a rank last said of itself."""

    rank: int
    role: str
    node: int
    pid: int
    phase: str = "starting"
    pace: Pace = "busy"
    row: int = -1  # the place in the schedule that it has reached
    phases: int = 0  # how many it has entered
    entered: float = 0.0  # when this phase began, by its own clock
    clock: float = 0.0  # when it said this
    waited_s: float = 0.0  # in all waiting phases before this one

    def __str__(self) -> str:
        return f"Rank {self.rank} ({self.role}, {self.phase})"

    @property
    def total_wait_s(self) -> float:
        return self.waited_s + (self.clock - self.entered if self.pace == "waiting" else 0)


def blame(pulses: Sequence[Pulse], timeout_s: float) -> str:
    """Nobody moves. The cause is whoever works on the oldest row, or else the link that all are waiting for."""
    if working := [pulse for pulse in pulses if pulse.pace == "busy"]:
        return (
            f"{min(working, key=lambda pulse: pulse.row)} has been stuck for {timeout_s:g} s. "
            "If that work is healthy but slow, raise distributed.timeout_s."
        )
    oldest = sorted(pulses, key=lambda pulse: pulse.row)[:2]
    return (
        f"{' and '.join(map(str, oldest))} have waited {timeout_s:g} s with no rank at work, so a link has stalled. "
        "Some PCIe machines need NCCL_P2P_DISABLE=1; between nodes, check NCCL_SOCKET_IFNAME."
    )


class Watch:
    def __init__(self, store: dist.Store, launch: Launch, role: str, timeout_s: float) -> None:
        """`store` must be a connection of its own: the main thread's is blocked whenever that thread waits."""
        self._store, self._launch, self.timeout_s, self._silence_s = store, launch, timeout_s, timeout_s
        self._pulse = Pulse(launch.rank, role, launch.node, os.getpid(), entered=time.monotonic())
        self._keys = [f"pulse/{rank}" for rank in range(launch.world)]
        self.saves_on_signal = False  # While rank 0 has this set, it ends the job itself after a signal.
        self.stop_signal = 0
        self.pulses: list[Pulse] = []
        # Python's handlers wait for the main thread, which may be blocked. The pipe hears a signal at once.
        self._signals, self._signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup = signal.set_wakeup_fd(self._signal_writer)
        self._old_handlers = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}
        self._beat()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    def enter(self, phase: str, pace: Pace, row: int | None = None) -> None:
        now, last = time.monotonic(), self._pulse
        self._pulse = replace(
            last,
            phase=phase,
            pace=pace,
            row=last.row if row is None else row,
            phases=last.phases + 1,
            entered=now,
            waited_s=replace(last, clock=now).total_wait_s,
        )

    def describe(self) -> str:
        return str(self._pulse)

    def await_cause(self) -> None:
        """A link broke, most likely since its other end died. Give the watch a moment to name that rank."""
        self._silence_s = min(self._silence_s, 5)
        time.sleep(self._silence_s + 3)

    def end(self, code: int, message: str) -> NoReturn:
        """End all ranks. The first verdict stands, and each node prints it once."""
        self._pronounce(code, message)
        os._exit(code)

    def close(self) -> None:
        """The job went well: from here on, a rank that exits is not a fault."""
        self._pronounce(0, "")
        os.write(self._signal_writer, b"\0")
        self._thread.join()
        signal.set_wakeup_fd(self._old_wakeup)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        os.close(self._signals)
        os.close(self._signal_writer)

    def _run(self) -> None:
        try:
            self._pronounce(*self._until_verdict())
        except dist.DistError:
            if self._launch.local_rank == 0:
                _say(f"Error: {self._pulse} lost contact with torchrun on the first node, which ended or is cut off.")
            _leave(1)

    def _until_verdict(self) -> tuple[int, str]:
        silent_s, still_s, looked = [0.0] * len(self._keys), 0.0, time.monotonic()
        while not self._store.check(["verdict"]):
            before = self.pulses
            self._listen()
            self._beat()
            # Capped, so that a pause of this process itself, as when a job is suspended, counts against nobody.
            passed_s, looked = min(time.monotonic() - looked, 4 * BEAT_S), time.monotonic()
            pairs = list(zip(before or self.pulses, self.pulses, strict=True))
            for old, new in pairs:
                silent_s[new.rank] = silent_s[new.rank] + passed_s if new.clock == old.clock else 0
                if new.node == self._launch.node and not _alive(new.pid):
                    return 1, f"Error: {new} died. The system kills a process when host memory runs out."
                if silent_s[new.rank] > self._silence_s:
                    return 1, f"Error: {new} has been silent for {self._silence_s:g} s: it is frozen, dead or cut off."
            moving = any(new.pace == "slow" or new.phases != old.phases for old, new in pairs)
            still_s = 0 if moving else still_s + passed_s
            if still_s > self.timeout_s and max(silent_s) < self.timeout_s / 2:
                return 1, f"Error: {blame(self.pulses, self.timeout_s)}"
            if self.stop_signal and self._launch.rank == 0 and not self.saves_on_signal:
                return 128 + self.stop_signal, f"Stopped by {signal.Signals(self.stop_signal).name}."
            if self._launch.rank == 0:
                _mention_slow_work(pairs)
        return 0, ""  # Someone else's verdict stands.

    def _listen(self) -> None:
        """Sleep for a beat, or until a signal. A signal to any rank is a request to all."""
        if select.select([self._signals], [], [], BEAT_S)[0]:
            for number in set(os.read(self._signals, 64)) & set(STOP_SIGNALS):
                self._store.set("stop", str(int(number)))
        if not self.stop_signal and self._store.check(["stop"]):
            self.stop_signal = int(self._store.get("stop"))

    def _beat(self) -> None:
        self._store.set(self._keys[self._launch.rank], json.dumps(asdict(replace(self._pulse, clock=time.monotonic()))))
        self.pulses = [Pulse(**json.loads(text)) for text in self._store.multi_get(self._keys)]

    def _pronounce(self, code: int, message: str) -> None:
        """Returns only when the verdict that stands is success."""
        code, message = json.loads(self._store.compare_set("verdict", "", json.dumps([code, message])))
        if code == 0:
            return
        if self._store.add(f"spoken/{self._launch.node}", 1) == 1:
            _say(message)
        time.sleep(2 * BEAT_S)  # The first exit makes torchrun end the rest, and on the first node the store too.
        for pulse in self.pulses:  # A frozen rank would hold its GPU through torchrun's whole grace period.
            with suppress(psutil.Error):
                if pulse.node == self._launch.node and psutil.Process(pulse.pid).status() == psutil.STATUS_STOPPED:
                    psutil.Process(pulse.pid).kill()
        _leave(code)


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _mention_slow_work(pairs: list[tuple[Pulse, Pulse]]) -> None:
    """Once a minute, for the first rank that is in a slow phase."""
    for old, new in [pair for pair in pairs if pair[1].pace == "slow"][:1]:
        if new.phases == old.phases and (new.clock - new.entered) // 60 > (old.clock - old.entered) // 60:
            log.info(f"{new}: still at work after {duration(new.clock - new.entered)}.")


def _say(message: str) -> None:
    log_file.error(message)
    with suppress(OSError):  # A closed pipe must not keep the job alive.
        print(printable(message), file=sys.stderr, flush=True)


def _leave(code: int) -> NoReturn:
    """Not through Python's exit: destroying the process groups would wait for sends that nobody will receive."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)
