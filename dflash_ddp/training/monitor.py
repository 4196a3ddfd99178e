"""What rank 0 records and watches after each step: the run's counters, its metrics, and its balance of ranks."""

import time
from statistics import fmean
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.learner import Totals
from dflash_ddp.drafter.optimizer import peak_rate
from dflash_ddp.planning.advice import advice_on_waits
from dflash_ddp.reporting.metrics import Metrics, Trackers
from dflash_ddp.runs.checkpoints import RunState
from dflash_ddp.training.guard import Guard
from dflash_ddp.training.progress import Steps
from dflash_ddp.training.trainer import Step, Validation

ADVISE_AFTER_S = 60
ADVISE_AFTER_STEPS = 12
FILLING_STEPS = 2  # The first steps only fill the pipeline, so their waits say nothing about the split.


class _Waits(NamedTuple):
    """The length of one step, and the shares of it for which each role waited."""

    seconds: float
    drafters: float
    targets: float


class Monitor:
    """Make it as the barrier opens, since that starts its clock."""

    def __init__(self, job: Job, split: Split, settings: Settings, state: RunState) -> None:
        self.metrics = Metrics(
            settings.run_dir.metrics, state.step, Steps(job.watchdog, split, state.steps, state.step)
        )
        self.guard = Guard(state.steps, state.warmup_steps, peak_rate(settings.train, state.steps))
        self._trackers = Trackers(settings, state.step)
        self._job = job
        self._earlier_gpu_hours = state.gpu_hours
        self._watchdog = job.watchdog
        self._split = split
        self._train = settings.train
        self._state = state
        self._stepped_at = time.monotonic()
        self._heartbeats = job.watchdog.heartbeats
        self._target_wait = 0.0
        self._waits: list[_Waits] = []
        self._has_advised = False

    def record(self, step: Step, validation: Validation | None, recompiles: int) -> None:
        """Advance the run's state, and write the step's metrics. Raises after too many skipped steps."""
        state = self._state
        self._count(step)
        waits = self._measure_waits(step)
        line = {
            "step": state.step,
            "loss": step.totals.loss,
            "accuracy": step.totals.accuracy,
            "acceptance": step.totals.acceptance,
            "lr": step.lr,
            "grad_norm": step.grad_norm,
            "tokens": state.tokens,
            "tokens_per_second": self.metrics.rate(step.tokens, waits.seconds, self._train.replay),
            "drafter_wait": waits.drafters,
            "target_wait": waits.targets,
            "recompiles": recompiles,
            "skipped_rows": state.skipped_rows,
            "skipped_steps": state.skipped_steps,
        }
        if validation:
            self._note_validation(validation)
            line |= _validation_metrics(validation)
        self.metrics.progress.total = state.steps
        self.metrics.record(line)
        self._trackers.record(line)
        self._advise_once(waits)
        if state.troubled_steps:
            self._report_trouble(step.totals)

    def close(self) -> None:
        self._trackers.close()

    def _count(self, step: Step) -> None:
        state = self._state
        state.step += 1
        state.gpu_hours = self._earlier_gpu_hours + self._job.gpu_hours
        state.tokens += step.tokens
        state.skipped_rows += step.totals.skipped_rows
        if step.skipped:
            state.skipped_steps += 1
        if step.skipped or step.totals.skipped_rows:
            state.troubled_steps += 1
        else:
            state.troubled_steps = 0

    def _measure_waits(self, step: Step) -> _Waits:
        now = time.monotonic()
        seconds = now - self._stepped_at
        self._stepped_at = now
        return _Waits(seconds, min(1.0, step.waited_s / self._split.drafters / seconds), self._measure_target_wait())

    def _measure_target_wait(self) -> float:
        """Read it from the target ranks' heartbeats. A step that is shorter than a beat repeats the last value."""
        latest = self._watchdog.heartbeats
        pairs = [
            (self._heartbeats[rank], latest[rank]) for rank in self._split.senders if latest[rank].role == "target"
        ]
        if pairs and all(new.clock > old.clock for old, new in pairs):
            shares = [(new.total_wait_s - old.total_wait_s) / (new.clock - old.clock) for old, new in pairs]
            self._target_wait = min(1.0, max(0.0, fmean(shares)))
            self._heartbeats = latest
        return self._target_wait

    def _note_validation(self, validation: Validation) -> None:
        state = self._state
        headline = f"Step {state.step:,} on held-out data: {_in_words(validation.totals)}"
        if validation.totals.acceptance > state.best_acceptance:
            state.best_step = state.step
            state.best_acceptance = validation.totals.acceptance
            headline += ", the best so far"
        sources = [f"{name}: {_in_words(totals)}" for name, totals in validation.by_source.items()]
        log.info("\n  ".join([headline, *sources]))

    def _advise_once(self, waits: _Waits) -> None:
        """Once the pipeline is in a steady state, say whether another split would be faster."""
        if self._has_advised:
            return
        self._waits.append(waits)
        if len(self._waits) < ADVISE_AFTER_STEPS or sum(each.seconds for each in self._waits) < ADVISE_AFTER_S:
            return
        self._has_advised = True
        durations, drafter_waits, target_waits = zip(*self._waits[FILLING_STEPS:], strict=True)
        drafter_wait = fmean(drafter_waits, durations)
        target_wait = fmean(target_waits, durations)
        if words := advice_on_waits(
            self._split, self._train.rows_per_step, self._train.replay, drafter_wait, target_wait
        ):
            log.info(words)

    def _report_trouble(self, totals: Totals) -> None:
        state = self._state
        if totals.skipped_rows:
            cause = f"the target gave non-finite features for {totals.skipped_rows} of its rows"
            remedy = "Check the target's weights and its GPUs."
        elif totals.weight:
            cause = "its gradient was not finite"
            remedy = self._remedy_for_gradients()
        else:
            cause = "its rows hold no answer of two tokens or more"
            remedy = "Check data.path."
        if state.troubled_steps >= self._train.max_skipped_steps or state.skipped_steps == state.steps:
            streak = "One step was" if state.troubled_steps == 1 else f"{state.troubled_steps} steps in a row were"
            raise UserError(
                f"{streak} skipped in whole or in part; at step {state.step}, {cause}. {remedy} "
                "The limit is train.max_skipped_steps."
            )
        skipped = f"{counted(state.skipped_rows, 'row')}, {counted(state.skipped_steps, 'step')}"
        log.warning(f"Step {state.step}: {cause}. Skipped: {skipped}.")

    def _remedy_for_gradients(self) -> str:
        if self._state.skipped_steps < self._state.step:
            return "Start again with a lower train.lr."
        plainer = "train.precision=bf16" if self._train.precision == "fp8" else "another version of torch"
        return f"No step has changed the weights, so the learning rate is not the cause. Start again with {plainer}."


def _validation_metrics(validation: Validation) -> dict[str, Any]:
    metrics: dict[str, Any] = {
        "validation_loss": validation.totals.loss,
        "validation_acceptance": validation.totals.acceptance,
        "validation_acceptance_length": validation.totals.acceptance_length,
        "validation_accuracy": validation.totals.accuracy_by_position,
    }
    if validation.by_source:
        metrics["validation_by_source"] = {
            name: {"loss": totals.loss, "acceptance": totals.acceptance, "acceptance_length": totals.acceptance_length}
            for name, totals in validation.by_source.items()
        }
    return metrics


def _in_words(totals: Totals) -> str:
    exact = f"acceptance length {totals.acceptance_length:.2f}, " if totals.acceptance_length > 0 else ""
    return f"loss {totals.loss:.3f}, {exact}estimated acceptance length {totals.acceptance:.2f}"
