"""train.gpu_hours: rank 0 times the first steps, and then fixes the run's length once, for all ranks and for good.

Until then the run follows the length that was estimated, whose learning rate is still rising or at its peak.
"""

import math
import time
from statistics import median

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log
from dflash_ddp.distributed.job import Job
from dflash_ddp.planning.cost import HOUR
from dflash_ddp.runs.checkpoints import RunState

TOPIC = "the number of steps that the budget pays for"
TIMED_SHARE = 0.1  # of the estimated steps
# At least and at most so many cycles of replay are timed.
FEWEST_CYCLES = 4
MOST_CYCLES = 100
USEFUL_PASSES = 24  # A budget is not spent on more passes over the data than this, replay included.


class Budget:
    """Every rank that trains has one."""

    def __init__(self, job: Job, settings: Settings, state: RunState, drafters: int, ending_gpu_hours: float) -> None:
        """`ending_gpu_hours` are set aside for all that follows the last step."""
        train = settings.train
        self._job = job
        self._train = train
        self._ending_gpu_hours = ending_gpu_hours
        cycles = min(MOST_CYCLES, max(FEWEST_CYCLES, int(TIMED_SHARE * state.steps / train.replay)))
        self._timed_until = (math.ceil(state.step / train.replay) + cycles) * train.replay
        # A rank that reads hidden states from outside asks for its rows early, and must not wait for the answer.
        rows_ahead = (settings.features.rows_ahead + 1) * drafters if settings.features.external else 0
        self._last_estimated = self._timed_until + math.ceil(rows_ahead / train.rows_per_step) * train.replay
        self._estimate = max(state.steps, self._last_estimated + train.replay)
        self._steps: int | None = None
        if not state.awaits_timing:
            self._last_estimated = 0
            self._steps = state.steps
        self._cycle_ends: list[float] = []

    def length_at(self, number: int) -> int:
        if number <= self._last_estimated:
            return self._estimate
        self._steps = self._steps or self._job.broadcast(TOPIC, None)
        return self._steps

    def is_known(self, number: int) -> bool:
        return number <= self._last_estimated or self._steps is not None or self._job.has_broadcast(TOPIC)

    def note_step(self, state: RunState, corpus_rows: int) -> bool:
        """Rank 0 calls this after each step. Returns True after the one that fixes the length, which must be saved."""
        if not state.awaits_timing:
            state.steps = self._steps or state.steps
            return False
        if state.step % self._train.replay == 0:
            self._cycle_ends.append(time.monotonic())
        if state.step < self._timed_until:
            return False
        state.steps = self._steps = self._affordable_steps(state, corpus_rows)
        state.awaits_timing = False
        self._job.post(TOPIC, state.steps)
        return True

    def _affordable_steps(self, state: RunState, corpus_rows: int) -> int:
        train = self._train
        assert train.budget
        cycle_s = median(end - start for start, end in zip(self._cycle_ends, self._cycle_ends[1:], strict=False))
        left_s = (train.budget - state.gpu_hours - self._ending_gpu_hours) * HOUR / self._job.launch.world
        affordable = state.step + math.floor(left_s / cycle_s) * train.replay
        useful = math.ceil(USEFUL_PASSES * corpus_rows / train.rows_per_step / train.replay) * train.replay
        steps = max(self._last_estimated + train.replay, min(affordable, useful))
        passes = steps * train.rows_per_step / corpus_rows
        log.info(
            f"A step takes {cycle_s / train.replay:.3g} s, so for train.gpu_hours={train.budget:g} the run makes "
            f"{counted(steps, 'step')}, which are {passes:.3g} passes over its data."
        )
        if affordable < steps:
            log.warning("The budget does not pay even for those, so the run will cost more.")
        elif useful < affordable:
            log.warning(f"The run will cost less, since it makes at most {USEFUL_PASSES} passes. Give it more data.")
        return steps
