"""What each rank says about itself in a heartbeat, and what those heartbeats show about a job that is in trouble."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

BEAT_S = 0.5  # The time between two heartbeats.

# The pace of a phase says how long it may take. The "Still working" line names a rank of the earliest pace here.
#   slow:     It may take any time, but it must not stand idle.
#   patient:  It may wait for a server, whose requests have timeouts of their own.
#   busy:     It must end within the timeout.
#   waiting:  It waits for another rank.
Pace = Literal["slow", "patient", "busy", "waiting"]
ALL_RANKS = ()  # A phase awaits these unless it names some.


@dataclass(frozen=True)
class Heartbeat:
    """What a rank last said about itself. Times are by that rank's own clock."""

    rank: int
    role: str
    node: int
    pid: int
    phase: str = "starting"
    pace: Pace = "busy"
    awaits: Sequence[int] = ALL_RANKS  # While one of these ranks gets on, this phase is not stalled.
    row: int = -1  # The place in the schedule that the rank has reached.
    answered: float = 0.0  # The share of the prompts that are answered, on the rank that writes the answers.
    phases: int = 0  # How many phases it has entered.
    efforts: int = 0  # How many heartbeats in slow phases found that it had worked.
    entered: float = 0.0  # When this phase began.
    clock: float = 0.0  # When it sent this heartbeat.
    waited_s: float = 0.0  # The time that it spent in all waiting phases before this phase.

    def __str__(self) -> str:
        return f"Rank {self.rank} ({self.role}, {self.phase})"

    @property
    def total_wait_s(self) -> float:
        if self.pace == "waiting":
            return self.waited_s + (self.clock - self.entered)
        return self.waited_s


class Health:
    """Judges from the ranks' heartbeats whether one is dead, frozen or stuck. It reads no clock and sends nothing."""

    def __init__(self, timeout_s: float, node: int, is_alive: Callable[[int], bool], idle_s: float) -> None:
        """`is_alive` takes the id of a process on this `node`."""
        self.timeout_s = timeout_s  # How long a rank and all that it awaits may go without entering a new phase.
        self.silence_s = timeout_s  # How long a rank may go without a heartbeat.
        self.idle_s = idle_s  # How long a rank in a slow phase may go without effort.
        self._node = node
        self._is_alive = is_alive
        self._last_heartbeats: Sequence[Heartbeat] = []
        self._last_time = 0.0
        self._silent_for_s: dict[int, float] = defaultdict(float)  # by rank
        self._idle_for_s: dict[int, float] = defaultdict(float)  # by rank
        self._stalled_for_s: dict[int, float] = defaultdict(float)  # by rank

    def fault(self, heartbeats: Sequence[Heartbeat], now: float) -> str | None:
        """Return a message if the job must end. Call it at every beat, with the latest heartbeat of each rank."""
        # The cap keeps a pause of this process itself, as when the job is suspended, from counting against any rank.
        passed_s = min(now - self._last_time, 4 * BEAT_S) if self._last_heartbeats else 0
        pairs = list(zip(self._last_heartbeats or heartbeats, heartbeats, strict=True))
        self._last_heartbeats = heartbeats
        self._last_time = now
        for old, new in pairs:
            fault = self._fault_of_rank(old, new, passed_s)
            if fault:
                return fault
        moving = {new.rank for old, new in pairs if new.pace in ("slow", "patient") or new.phases != old.phases}
        unstalled = _awaiting_any(heartbeats, moving)
        for each in heartbeats:
            self._stalled_for_s[each.rank] = 0 if each.rank in unstalled else self._stalled_for_s[each.rank] + passed_s
        # A rank that has gone silent stalls the others too, and it is the better one to name.
        all_are_heard = max(self._silent_for_s.values()) < self.timeout_s / 2
        if max(self._stalled_for_s.values()) > self.timeout_s and all_are_heard:
            return self._cause_of_stall([each for each in heartbeats if each.rank not in unstalled])
        return None

    def _fault_of_rank(self, old: Heartbeat, new: Heartbeat, passed_s: float) -> str | None:
        rank = new.rank
        is_silent = new.clock == old.clock
        self._silent_for_s[rank] = self._silent_for_s[rank] + passed_s if is_silent else 0
        if new.node == self._node and not self._is_alive(new.pid):
            return f"{new} died. The system kills a process when host memory runs out."
        if self._silent_for_s[rank] > self.silence_s:
            return f"{new} has been silent for {self.silence_s:g} s: it is frozen, dead or cut off."
        is_idle = new.pace == "slow" and new.phases == old.phases and new.efforts == old.efforts
        self._idle_for_s[rank] = self._idle_for_s[rank] + passed_s if is_idle else 0
        if self._idle_for_s[rank] > self.idle_s:
            return (
                f"{new} has done nothing for {self.idle_s:g} s, so a disk or a download may hang. "
                "If that is only slow, raise distributed.idle_s."
            )
        return None

    def _cause_of_stall(self, heartbeats: Sequence[Heartbeat]) -> str:
        """Blame the rank that works on the oldest row, or else the link that all ranks are waiting for."""
        oldest_first = sorted(heartbeats, key=lambda each: each.row)
        working = [each for each in oldest_first if each.pace == "busy"]
        if working:
            return (
                f"{working[0]} has been stuck for {self.timeout_s:g} s. "
                "If that work is healthy but slow, raise distributed.timeout_s."
            )
        # The fewer ranks that a rank awaits, the nearer it is to the link.
        nearest_first = sorted(oldest_first, key=lambda each: len(each.awaits) or math.inf)
        ends_of_link = " and ".join(str(each) for each in nearest_first[:2])
        return (
            f"{ends_of_link} have waited {self.timeout_s:g} s with no rank at work, so a link has stalled. "
            "Some PCIe machines need NCCL_P2P_DISABLE=1; between nodes, check NCCL_SOCKET_IFNAME."
        )


def _awaiting_any(heartbeats: Sequence[Heartbeat], ranks: set[int]) -> set[int]:
    """Return these ranks, and all that await one of them, directly or through others."""
    found = set(ranks)
    while found:
        awaiting = {each.rank for each in heartbeats if not each.awaits or not found.isdisjoint(each.awaits)}
        if awaiting <= found:
            break
        found |= awaiting
    return found
