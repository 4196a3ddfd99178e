"""What rank 0 does after each step: the metrics, the count of skipped work, checkpoints, and stopping."""

import math
import statistics
import time
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Stopped, UserError
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.optimizer import peak_rate
from dflash_ddp.drafter.totals import Totals
from dflash_ddp.planning.balance import advice
from dflash_ddp.reporting.metrics import Metrics
from dflash_ddp.reporting.trackers import Trackers
from dflash_ddp.training.checkpoints import Saver
from dflash_ddp.training.drafter_loop import DrafterLoop, Step
from dflash_ddp.training.guard import Guard
from dflash_ddp.training.run_state import RunState

ADVISE_AFTER_S, ADVISE_AFTER_STEPS = 60, 12


class StepLogger:
    def __init__(self, job: Job, split: Split, settings: Settings, state: RunState, loop: DrafterLoop) -> None:
        self.job, self.split, self.settings, self.state, self.loop = job, split, settings, state, loop
        weights = loop.learner.drafter.state_dict(keep_vars=True)
        self.saver = Saver(settings.run_dir, weights, loop.optimizer.state_shapes, settings.checkpoint.keep)
        self.guard = Guard(state.steps, state.warmup_steps, peak_rate(settings.train, state.steps))
        self.target_wait = 0.0
        self.waits: list[tuple[float, float, float]] | None = []  # each step's seconds and two shares, until the advice

    def __enter__(self) -> "StepLogger":
        """Call it as the barrier opens."""
        self.metrics = Metrics(self.settings.run_dir.metrics, self.state.step, self.state.steps)
        self.trackers = Trackers(self.settings, self.state.step)
        self.stepped_at = self.saved_at = time.monotonic()
        self.saved_step, self.heartbeats = self.state.step, self.job.watchdog.heartbeats
        self.job.watchdog.saves_on_stop = True
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Even after an error: the checkpoint being written is from before it."""
        self.job.watchdog.enter("writing a checkpoint", "slow")
        self.saver.close()
        self.job.watchdog.saves_on_stop = kind is Stopped  # Its own words are about to end the job.
        self.trackers.close()

    def record(self, step: Step) -> None:
        state, totals, now = self.state, step.totals, time.monotonic()
        seconds, self.stepped_at = now - self.stepped_at, now
        skipped = not math.isfinite(step.grad_norm)
        state.step += 1
        state.tokens += int(step.counts.tokens)
        state.skipped_rows += totals.skipped_rows
        state.skipped_steps += skipped
        state.troubled_steps = state.troubled_steps + 1 if skipped or totals.skipped_rows else 0
        line = {
            "step": state.step,
            "loss": totals.loss,
            "accuracy": totals.accuracy,
            "acceptance": totals.acceptance,
            "lr": step.lr,
            "grad_norm": step.grad_norm,
            "tokens": state.tokens,
            "tokens_per_second": self.metrics.rate(int(step.counts.tokens), seconds, self.settings.train.replay),
            "drafter_wait": min(1.0, step.counts.waited_s / self.split.drafters / seconds),
            "target_wait": self._target_wait(),
            "recompiles": int(step.counts.recompiles),
            "skipped_rows": state.skipped_rows,
            "skipped_steps": state.skipped_steps,
        }
        line |= self._validated(step.validation, step.by_source) if step.validation else {}
        self.metrics.record(line)
        self.trackers.record(line)
        self._advise(seconds, line["drafter_wait"], line["target_wait"])
        if state.troubled_steps:
            self._report_trouble(totals.skipped_rows, totals.weight)
        self._end_if_lost(totals)
        self._save_if_due()

    def save(self, due: bool) -> None:
        """Begin to write this step's checkpoint, if it is due and has none. The other drafters are in `help_save`."""
        if not due or self.saved_step == self.state.step:
            self.loop.sync.agree_to_save(self.loop.optimizer, False)
            return
        self.job.watchdog.enter("writing a checkpoint", "slow")
        self.metrics.sync()
        self.saver.wait()
        self.loop.sync.agree_to_save(self.loop.optimizer, True)
        self.saver.save(self.state, self.loop.sync.whole_state(self.loop.optimizer))
        self.saved_step, self.saved_at = self.state.step, time.monotonic()

    def _validated(self, totals: Totals, by_source: dict[str, Totals]) -> dict[str, Any]:
        state = self.state
        if best := totals.acceptance > state.best_acceptance:
            state.best_step, state.best_acceptance = state.step, totals.acceptance
        lines = [f"Step {state.step:,} on held-out data: {_in_words(totals)}" + (", the best so far" if best else "")]
        log.info("\n  ".join([*lines, *(f"{name}: {_in_words(each)}" for name, each in by_source.items())]))
        sources = {
            name: {"loss": each.loss, "acceptance": each.acceptance, "acceptance_length": each.acceptance_length}
            for name, each in by_source.items()
        }
        return {
            "validation_loss": totals.loss,
            "validation_acceptance": totals.acceptance,
            "validation_acceptance_length": totals.acceptance_length,
            "validation_accuracy": totals.accuracy_by_position,
        } | ({"validation_by_source": sources} if sources else {})

    def _target_wait(self) -> float:
        """From the targets' heartbeats. A step shorter than a beat repeats the last value."""
        before, now = self.heartbeats, self.job.watchdog.heartbeats
        pairs = [(before[rank], now[rank]) for rank in self.split.senders if now[rank].role == "target"]
        if pairs and all(new.clock > old.clock for old, new in pairs):
            shares = ((new.total_wait_s - old.total_wait_s) / (new.clock - old.clock) for old, new in pairs)
            self.target_wait, self.heartbeats = min(1.0, max(0.0, statistics.fmean(shares))), now
        return self.target_wait

    def _advise(self, seconds: float, drafter_wait: float, target_wait: float) -> None:
        """Once, when the pipeline is in a steady state. The first steps only fill it."""
        if self.waits is None:
            return
        self.waits.append((seconds, drafter_wait, target_wait))
        if len(self.waits) >= ADVISE_AFTER_STEPS and sum(each[0] for each in self.waits) >= ADVISE_AFTER_S:
            durations, *shares = zip(*self.waits[2:], strict=True)
            train, self.waits = self.settings.train, None
            waits = (statistics.fmean(share, durations) for share in shares)
            if said := advice(self.split, train.rows_per_step, train.replay, *waits):
                log.info(said)

    def _report_trouble(self, rows: int, weight: float) -> None:
        state = self.state
        if rows:
            cause = f"the target gave non-finite features for {rows} of its rows"
            remedy = "Check the target's weights and its GPUs."
        elif weight:
            cause, remedy = "its gradient was not finite", self._remedy_for_gradients()
        else:
            cause, remedy = "its rows hold no answer of two tokens or more", "Check data.path."
        if state.troubled_steps >= self.settings.train.max_skipped_steps or state.skipped_steps == state.steps:
            raise UserError(
                f"{state.troubled_steps} steps in a row were skipped in whole or in part; at step {state.step}, "
                f"{cause}. {remedy} The limit is train.max_skipped_steps."
            )
        log.warning(f"Step {state.step}: {cause}. Skipped: {state.skipped_rows} rows, {state.skipped_steps} steps.")

    def _end_if_lost(self, totals: Totals) -> None:
        run = self.settings.run_dir
        if self.settings.train.guard and (why := self.guard.verdict(self.state.step, totals.loss, totals.acceptance)):
            self.saver.wait()
            first = f" First delete {run.checkpoints}, which holds the old rate." if run.saved_checkpoints() else ""
            raise UserError(f"{why}{first} Generated answers are kept. train.guard=false goes on regardless.")

    def _remedy_for_gradients(self) -> str:
        if self.state.skipped_steps < self.state.step:
            return "Start again with a lower train.lr."
        plainer = "train.precision=bf16" if self.settings.train.precision == "fp8" else "another version of torch"
        return f"No step has changed the weights, so the learning rate is not the cause. Start again with {plainer}."

    def _save_if_due(self) -> None:
        state, every, watchdog = self.state, self.settings.checkpoint, self.job.watchdog
        if not self.saver.is_writing():
            self.saver.wait()  # Raises now if the last write failed.
        stop = watchdog.stop
        by_steps = every.every and state.step // every.every > self.saved_step // every.every
        by_time = every.every_s and time.monotonic() - self.saved_at >= every.every_s
        # During trouble the last checkpoint stays the newest, so that the lost steps can be made again.
        regular = (by_steps or by_time) and not state.troubled_steps
        self.save(bool(stop or state.step in (state.steps, state.best_step) or regular))
        if stop:
            self.saver.wait()
            message = f"Stopped by {stop.cause} and saved at step {state.step}. The same command resumes."
            raise Stopped(message, stop.exit_code)


def help_save(loop: DrafterLoop) -> None:
    """What the other drafters do while rank 0 is in `StepLogger.save`."""
    loop.job.watchdog.enter("waiting for rank 0 to log or save", "waiting")
    if loop.sync.agree_to_save(loop.optimizer, False):
        for _ in loop.sync.whole_state(loop.optimizer):
            pass


def _in_words(totals: Totals) -> str:
    exact = f"acceptance length {totals.acceptance_length:.2f}, " if totals.acceptance_length > 0 else ""
    return f"loss {totals.loss:.3f}, {exact}estimated acceptance length {totals.acceptance:.2f}"
