"""train.guard: ends a run that has clearly diverged or is not learning, while most of its hours are still unspent.

It judges the means over windows of steps, and begins anew when a run resumes. The limits only catch a ruinous learning
rate, and let a merely poor one pass.
"""

import math
from statistics import fmean
from typing import NamedTuple

WINDOW = 50  # steps
PATIENCE = 100  # steps after the warm-up, by which any healthy run has learned something
FEW_DRAFTS = 0.2  # A drafter that has fewer drafts accepted in a block has learned next to nothing.
LEAST_FALL = 0.15  # A run is still learning if its loss has fallen by this share since the first window.
# A run has diverged if its accepted drafts and its loss both pass these multiples of their values in its best window.
COLLAPSE = 0.5
LOSS_RISE = 1.5


class Window(NamedTuple):
    loss: float
    drafts: float


class Guard:
    def __init__(self, steps: int, warmup_steps: int, peak_rate: float) -> None:
        self.steps = steps
        self.warmup_steps = warmup_steps
        self.peak_rate = peak_rate
        self._windows: list[Window] = []
        self._latest: list[Window] = []

    def verdict(self, step: int, loss: float, acceptance: float) -> str | None:
        """Takes each step's results in turn. Returns why the run should end and what to change, or None."""
        if step > self.steps / 2 or not math.isfinite(loss + acceptance):
            return None
        self._latest.append(Window(loss, acceptance - 1))
        if len(self._latest) < WINDOW:
            return None
        losses, drafts = zip(*self._latest, strict=True)
        self._windows.append(Window(fmean(losses), fmean(drafts)))
        self._latest.clear()
        return self._diverged() or self._not_learning(step)

    def _diverged(self) -> str | None:
        best = max(self._windows, key=lambda window: window.drafts)
        last = self._windows[-1]
        if best.drafts < FEW_DRAFTS or last.drafts > COLLAPSE * best.drafts or last.loss < LOSS_RISE * best.loss:
            return None
        return (
            f"The run has diverged: its loss rose from {best.loss:.2f} to {last.loss:.2f}, and its estimated "
            f"acceptance length fell from {1 + best.drafts:.2f} to {1 + last.drafts:.2f}. The peak learning rate of "
            f"{self.peak_rate:.2g} is probably too high; try train.lr={self.peak_rate / 4:.2g}."
        )

    def _not_learning(self, step: int) -> str | None:
        first = self._windows[0]
        last = self._windows[-1]
        too_soon = step < self.warmup_steps + PATIENCE or len(self._windows) * WINDOW <= PATIENCE
        if too_soon or last.drafts >= FEW_DRAFTS or last.loss <= (1 - LEAST_FALL) * first.loss:
            return None
        return (
            f"The drafter is not learning: after {step:,} steps its estimated acceptance length is "
            f"{1 + last.drafts:.2f}, and its loss has gone from {first.loss:.2f} to {last.loss:.2f}. The peak learning "
            f"rate of {self.peak_rate:.2g} may be far too high or too low. recipe=auto chooses one if train.lr is "
            f"unset; if this one was its choice, try train.lr={self.peak_rate / 4:.2g}."
        )
