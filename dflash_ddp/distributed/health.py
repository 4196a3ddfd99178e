"""Judging from the ranks' heartbeats whether one is dead, frozen or stuck. It reads no clock and sends nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

BEAT_S = 0.5

# busy: work that must end within the timeout. slow: work that may take any time, but not stand idle.
# patient: it may wait for a server, whose requests have timeouts of their own. waiting: for another rank.
Pace = Literal["slow", "patient", "busy", "waiting"]


@dataclass(frozen=True)
class Heartbeat:
    """What a rank last said of itself."""

    rank: int
    role: str
    node: int
    pid: int
    phase: str = "starting"
    pace: Pace = "busy"
    row: int = -1  # the place in the schedule that it has reached
    phases: int = 0  # how many it has entered
    efforts: int = 0  # beats in slow phases at which it had worked
    entered: float = 0.0  # when this phase began, by its own clock
    clock: float = 0.0  # when it said this
    waited_s: float = 0.0  # in all waiting phases before this one

    def __str__(self) -> str:
        return f"Rank {self.rank} ({self.role}, {self.phase})"

    @property
    def total_wait_s(self) -> float:
        return self.waited_s + (self.clock - self.entered if self.pace == "waiting" else 0)


def blame(heartbeats: Sequence[Heartbeat], timeout_s: float) -> str:
    """Nobody moves. The cause is whoever works on the oldest row, or else the link that all are waiting for."""
    if working := [each for each in heartbeats if each.pace == "busy"]:
        return (
            f"{min(working, key=lambda each: each.row)} has been stuck for {timeout_s:g} s. "
            "If that work is healthy but slow, raise distributed.timeout_s."
        )
    oldest = sorted(heartbeats, key=lambda each: each.row)[:2]
    return (
        f"{' and '.join(map(str, oldest))} have waited {timeout_s:g} s with no rank at work, so a link has stalled. "
        "Some PCIe machines need NCCL_P2P_DISABLE=1; between nodes, check NCCL_SOCKET_IFNAME."
    )


class Health:
    def __init__(self, timeout_s: float, node: int, is_alive: Callable[[int], bool], idle_s: float) -> None:
        """`is_alive` takes the id of a process on this `node`."""
        self.timeout_s, self.silence_s, self._node, self._is_alive = timeout_s, timeout_s, node, is_alive
        self.idle_s, self._idle_s = idle_s, dict[int, float]()
        self._last: Sequence[Heartbeat] = []
        self._silent_s: dict[int, float] = {}
        self._still_s = self._looked = 0.0

    def fault(self, heartbeats: Sequence[Heartbeat], now: float) -> str | None:
        """Call it at every beat, with the latest of each rank."""
        # Capped, so that a pause of this process itself, as when a job is suspended, counts against nobody.
        passed_s = min(now - self._looked, 4 * BEAT_S) if self._last else 0
        pairs = list(zip(self._last or heartbeats, heartbeats, strict=True))
        self._last, self._looked = heartbeats, now
        for old, new in pairs:
            self._silent_s[new.rank] = self._silent_s.get(new.rank, 0) + passed_s if new.clock == old.clock else 0
            if new.node == self._node and not self._is_alive(new.pid):
                return f"{new} died. The system kills a process when host memory runs out."
            if self._silent_s[new.rank] > self.silence_s:
                return f"{new} has been silent for {self.silence_s:g} s: it is frozen, dead or cut off."
            idle = new.pace == "slow" and (new.phases, new.efforts) == (old.phases, old.efforts)
            self._idle_s[new.rank] = self._idle_s.get(new.rank, 0) + passed_s if idle else 0
            if self._idle_s[new.rank] > self.idle_s:
                return (
                    f"{new} has done nothing for {self.idle_s:g} s, so a disk or a download may hang. "
                    "If that is only slow, raise distributed.idle_s."
                )
        moving = any(new.pace in ("slow", "patient") or new.phases != old.phases for old, new in pairs)
        self._still_s = 0 if moving else self._still_s + passed_s
        # A rank that has gone silent stalls the others too, and is the better one to name.
        if self._still_s > self.timeout_s and max(self._silent_s.values()) < self.timeout_s / 2:
            return blame(heartbeats, self.timeout_s)
        return None
