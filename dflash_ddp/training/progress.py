"""The progress lines of `train`. Each shows both stages, and the time that is left for the whole job."""

import time
from collections.abc import Callable

from dflash_ddp.core.console import Progress, duration
from dflash_ddp.distributed.topology import Split
from dflash_ddp.distributed.watchdog import Watchdog


class FirstAnswers(Progress):
    """All ranks are generating. `whole_job_s` gives the job's time from that of the remaining answers at this pace."""

    def __init__(self, whole_job_s: Callable[[float], float], total: int) -> None:
        super().__init__("Answered", total)
        self._whole_job_s = whole_job_s

    def ending(self, left_s: float) -> str:
        return f"training comes next, about {duration(max(0, self._whole_job_s(left_s)))} left for the whole job"


class LaterAnswers(Progress):
    """The generators are at work beside training. Their first rank tells rank 0 how far they are, in its heartbeat."""

    def __init__(self, watchdog: Watchdog, share_before: float, total: int) -> None:
        super().__init__("Answered", total)
        self._watchdog = watchdog
        self._share_before = share_before

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        self._watchdog.answered = 1 - (1 - self._share_before) * (1 - self.done / (self.total or 1))


class Steps(Progress):
    """Training is under way, perhaps beside generators."""

    def __init__(self, watchdog: Watchdog, split: Split, steps: int, done: int) -> None:
        super().__init__("Step", steps, done)
        self._watchdog = watchdog
        self._generators = split.generator_ranks
        self._first_seen: tuple[float, float] | None = None  # a moment, and the share that was answered by then

    def ending(self, left_s: float) -> str:
        if not self._generators:
            return super().ending(left_s)
        now = time.monotonic()
        answered = self._watchdog.heartbeats[self._generators[0]].answered
        if answered and not self._first_seen:
            self._first_seen = now, answered
        if self._first_seen and answered > self._first_seen[1]:
            since, answered_then = self._first_seen
            left_s = max(left_s, (now - since) * (1 - answered) / (answered - answered_then))
        return f"{answered:.0%} of the prompts answered, {duration(left_s)} left for the whole job"
