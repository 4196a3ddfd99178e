"""The loop of a target rank and the loop of a drafter rank. Both walk the same schedule."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NoReturn

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import Outage, Stopped, UserError
from dflash_ddp.data.segments import Segments
from dflash_ddp.distributed.health import ALL_RANKS
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.stop_requests import Stop
from dflash_ddp.features.routing import Routing, RowOf
from dflash_ddp.features.transport import Sender, compute_row
from dflash_ddp.planning.sizes import rows_read_by
from dflash_ddp.runs.checkpoints import RunState, Saver
from dflash_ddp.target.prefill import Target
from dflash_ddp.training.budget import Budget
from dflash_ddp.training.exchange import Named
from dflash_ddp.training.monitor import Monitor
from dflash_ddp.training.schedule import Schedule
from dflash_ddp.training.trainer import Step, Trainer, Validation

AfterStep = Callable[[int], None]  # It is given the number of the step that was just made.
LOOK_EVERY_S = 0.02


def stream_features(
    job: Job, schedule: Schedule, routing: Routing, row_of: RowOf, target: Target, sender: Sender
) -> None:
    """The loop of a target rank. All ranks of a tensor-parallel target compute, and the first of them sends."""
    replica = routing.split.replica_of(job.rank)
    for batch in schedule.to_compute():
        if routing.sender(batch) != replica[0]:
            continue
        buffer = sender.free_buffer()  # This waits for a slow drafter rank, which bounds memory.
        compute_row(job.watchdog, target, row_of, batch, buffer)
        if job.rank == replica[0]:
            sender.send(batch)
        if len(replica) > 1:  # A pending send could deadlock with the replica's own collectives.
            sender.drain()
    sender.drain()


class DrafterLoop:
    """The loop of a drafter rank. All drafter ranks run the same lines, but only rank 0 writes files and decides."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        state: RunState,
        segments: Segments,
        budget: Budget | None,
        after_step: AfterStep | None,
    ) -> None:
        self.segments = segments
        self.budget = budget
        self.trainer = trainer
        self.job = trainer.job
        self.settings = settings
        self.state = state
        self.after_step = after_step
        self.checkpoints = Checkpoints(trainer, settings, state)  # It takes its host memory before the barrier.

    def run(self) -> None:
        trainer = self.trainer
        checkpoints = self.checkpoints
        trainer.schedule.step(trainer.schedule.steps[0])  # While this waits for a segment, a stop has nothing to save.
        with self._monitoring() as monitor:
            for number in trainer.schedule.numbers():
                step = trainer.step(number)
                if step is None:
                    break
                validation = trainer.validate(number)
                stop = None
                must_save = False
                if monitor:
                    must_save = self._record(monitor, step, validation)
                    stop = self._wait_for_next_step(number)
                if checkpoints.agree(wanted=must_save or stop is not None or checkpoints.is_due()):
                    checkpoints.save(monitor)
                if stop:
                    checkpoints.wait()
                    message = f"Stopped by {stop.cause} and saved at step {number}. The same command resumes."
                    raise Stopped(message, stop.exit_code)
                if monitor and self.after_step:
                    self.after_step(number)
                if trainer.source_failed:
                    break
            if trainer.source_failed:
                self._save_and_give_up(monitor)

    @contextmanager
    def _monitoring(self) -> Iterator[Monitor | None]:
        """Rank 0 gets a monitor, and takes over from the watchdog the duty to end the job when it is asked to stop."""
        if self.job.rank != 0:
            yield None
            return
        watchdog = self.job.watchdog
        monitor = Monitor(self.job, self.trainer.routing.split, self.settings, self.state)
        watchdog.saves_on_stop = True
        is_stopping = False
        try:
            yield monitor
        except Stopped:
            is_stopping = True
            raise
        finally:
            # Finish the write even after an error, since the checkpoint is from before the error.
            watchdog.enter("writing a checkpoint", "slow")
            self.checkpoints.close()
            watchdog.saves_on_stop = is_stopping  # The loop's own message is then about to end the job.
            monitor.close()

    def _record(self, monitor: Monitor, step: Step, validation: Validation | None) -> bool:
        """Bring the run's state up to date after a step. Returns whether it now holds a choice that must be saved."""
        state = self.state
        state.steps = self.trainer.schedule.length_at(state.step + 1)
        state.segments = self.segments.fingerprints
        monitor.record(step, validation, self.trainer.recompiles)
        self._end_if_lost(monitor, step)
        rows_read = rows_read_by(self.settings.train, state.step)
        return self.budget is not None and self.budget.note_step(state, self.segments.estimated_rows(rows_read))

    def _wait_for_next_step(self, number: int) -> Stop | None:
        """Wait here for the next step's segment, where a request to stop can still be followed. Returns any such."""
        watchdog = self.job.watchdog
        if number < self.state.steps and not self.trainer.schedule.is_known(number + 1):
            watchdog.enter("waiting for the next segment of answers", "waiting", awaits=ALL_RANKS)
            while not (watchdog.stop or self.trainer.schedule.is_known(number + 1)):
                time.sleep(LOOK_EVERY_S)
        return watchdog.stop

    def _end_if_lost(self, monitor: Monitor, step: Step) -> None:
        if not self.settings.train.guard:
            return
        monitor.guard.steps = self.state.steps
        verdict = monitor.guard.verdict(self.state.step, step.totals.loss, step.totals.acceptance)
        if not verdict:
            return
        self.checkpoints.wait()
        run = self.settings.run_dir
        if run.saved_checkpoints():
            verdict += f" First delete {run.checkpoints}, which holds the old rate."
        raise UserError(f"{verdict} Generated answers are kept. train.guard=false goes on regardless.")

    def _save_and_give_up(self, monitor: Monitor | None) -> NoReturn:
        """The servers or files of hidden states have failed. All ranks are still well, so the last step is saved."""
        failures = self.job.gather("the last step", self.trainer.ring.failure)
        if self.checkpoints.agree(wanted=not self.state.troubled_steps):
            self.checkpoints.save(monitor)
        self.checkpoints.wait()
        saved_step = self.job.broadcast("the checkpoint", self.checkpoints.saved_step)

        message = next(failure for failure in failures if failure)
        if saved_step:
            message += f" Saved at step {saved_step}: the same command resumes."
        if stop := self.job.watchdog.stop:
            raise Stopped(message, stop.exit_code)
        raise Outage(message)


class Checkpoints:
    """When and how the drafter ranks save. Rank 0 decides and writes, and the others send their optimizer state."""

    def __init__(self, trainer: Trainer, settings: Settings, state: RunState) -> None:
        self.saved_step = state.step
        self._saved_at = time.monotonic()
        self._trainer = trainer
        self._keys = settings.checkpoint
        self._state = state
        self._saver = None
        if trainer.job.rank == 0:
            weights = trainer.learner.drafter.state_dict(keep_vars=True)
            self._saver = Saver(settings.run_dir, weights, trainer.optimizer.state_shapes, self._keys.keep)

    def is_due(self) -> bool:
        state = self._state
        if state.step in (state.steps, state.best_step):
            return True
        if state.troubled_steps:  # The last checkpoint stays the newest, so that the lost steps can be made again.
            return False
        every = self._keys.every
        if every and state.step // every > self.saved_step // every:
            return True
        return bool(self._keys.every_s) and time.monotonic() - self._saved_at >= self._keys.every_s

    def agree(self, wanted: bool) -> bool:
        """This is a collective. Only rank 0's wish counts, and no step is saved twice."""
        if self._saver is None:
            self._trainer.job.watchdog.enter("waiting for rank 0 to log or save", "waiting")
        elif not self._saver.is_writing():
            self._saver.wait()  # This raises now if the last write failed.
        saving = self._saver is not None and wanted and self.saved_step != self._state.step
        return self._trainer.exchange.agree_to_save(self._trainer.optimizer, saving)

    def save(self, monitor: Monitor | None) -> None:
        """This is a collective. It returns once rank 0 has a copy in host memory, which a thread then writes."""
        trainer = self._trainer
        if self._saver and monitor:
            trainer.job.watchdog.enter("writing a checkpoint", "slow")
            monitor.metrics.sync()
            self._saver.wait()
        parameters = self._watched(trainer.exchange.master_weights(trainer.optimizer))
        optimizer_state = self._watched(trainer.exchange.whole_state(trainer.optimizer))
        if self._saver:
            self._saver.save(self._state, parameters, optimizer_state)
            self.saved_step = self._state.step
            self._saved_at = time.monotonic()
        else:
            for _ in chain(parameters, optimizer_state):  # Taking each tensor is this rank's part in its broadcast.
                pass

    def _watched(self, tensors: Named) -> Named:
        """Each tensor is a phase with a time limit, so that a broadcast which hangs is named."""
        drafters = tuple(self._trainer.routing.split.drafter_ranks)
        enter = partial(self._trainer.job.watchdog.enter, "gathering a checkpoint", "waiting", awaits=drafters)
        enter()
        for named in tensors:
            yield named
            enter()

    def wait(self) -> None:
        """Wait until the checkpoint that is being written is on disk."""
        if self._saver:
            self._trainer.job.watchdog.enter("writing a checkpoint", "slow")
            self._saver.wait()

    def close(self) -> None:
        if self._saver:
            self._saver.close()
