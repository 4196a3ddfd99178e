"""A drafter rank's loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.row import Row
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.drafter.rounds import accepted_drafts, walk_rounds
from dflash_ddp.drafter.totals import Sums, Totals
from dflash_ddp.features.micro_batch import MicroBatch, RowOf
from dflash_ddp.features.ring import FeatureRing
from dflash_ddp.features.routing import Routing
from dflash_ddp.training.compile_cache import graphs_traced
from dflash_ddp.training.gradient_sync import GradientSync
from dflash_ddp.training.schedule import Schedule


class Counts(NamedTuple):
    """What the host counts beside the learner's totals."""

    tokens: float  # that the target read
    waited_s: float  # for features
    recompiles: float  # since the loop began
    failures: float = 0  # drafters whose source has failed


@dataclass(frozen=True)
class Step:
    """A step's results, over all drafters."""

    totals: Totals
    counts: Counts
    validation: Totals | None
    lr: float
    grad_norm: float
    by_source: dict[str, Totals]  # the parts of `validation`, where the data has several sources


@dataclass
class DrafterLoop:
    job: Job
    schedule: Schedule
    routing: Routing
    row_of: RowOf
    ring: FeatureRing
    learner: Learner
    optimizer: Optimizer
    sync: GradientSync
    greedy_held_out: bool = False  # whether the held-out answers are the target's greedy ones
    held_out_sources: list[str] = field(default_factory=list)  # of each held-out row, if there are several
    _accepted: dict[int, int] = field(default_factory=dict)  # at the anchors of a held-out row's chunks so far

    def steps(self, learning_rate: Callable[[int], float]) -> Iterator[Step]:
        """They end early if any drafter's ring has a `failure`."""
        schedule, graphs = self.schedule, graphs_traced()
        for step in schedule.steps:
            totals, counts, _ = self._accumulate(schedule.step(step), graphs, backward=True)
            if counts.failures:  # All drafters see it here, with the weights as the last step left them.
                return
            held_out = schedule.validation(step)
            following = held_out or (schedule.step(step + 1) if step < schedule.steps[-1] else [])
            sharded = self.optimizer.shards > 1
            # It travels while the optimizer works, unless that ends in a collective, which no receive may stand beside.
            if (mine := self._mine(following)) and not (sharded and self.routing.split.has_target):
                self.ring.prefetch(mine[0])

            self.job.watchdog.enter(f"applying step {step}", "busy")
            lr, norm = learning_rate(step), self.optimizer.gradient_norm().item() / (totals.weight or math.nan)
            if math.isfinite(norm):  # All drafters hold the same sums, so all skip the same steps.
                self.optimizer.step(lr, totals.weight, norm)
                if sharded:
                    self._share_weights(step)
            self.learner.clear()

            validation, by_source = None, dict[str, Totals]()
            if held_out:
                validation, later, by_source = self._accumulate(held_out, graphs, backward=False)
                counts = counts._replace(recompiles=later.recompiles, failures=later.failures)
                self.learner.clear()
            yield Step(totals, counts, None if counts.failures else validation, lr, norm, by_source)
            if counts.failures:
                return

    def _accumulate(
        self, batches: Sequence[MicroBatch], graphs: int, backward: bool
    ) -> tuple[Totals, Counts, dict[str, Totals]]:
        """Run this rank's share. Every drafter then issues the same all-reduces in one order, with or without rows."""
        watchdog, learner, mine = self.job.watchdog, self.learner, self._mine(batches)
        tokens, waited_before_s = 0, self.ring.waited_s
        by_source = {name: torch.zeros_like(learner.totals) for name in self.held_out_sources if not backward}
        for batch, features in zip(mine, self.ring.features(mine), strict=True):
            watchdog.enter(f"{'training' if backward else 'validating'} on row {batch.place}", "busy", batch.place)
            row = self.row_of(batch)
            blocks = learner.draw_blocks(row, self.schedule.anchor_random(batch), self.schedule.turn(batch))
            # In the last row, each layer's gradient is reduced while the layer below it is still computed.
            learner.accumulate(
                row, blocks, features, self.sync.start if batch is mine[-1] else lambda _: None, backward
            )
            if batch.held_out and self.greedy_held_out and learner.has_taken(row, features):
                self._count_rounds(batch, row, features)
            if by_source:  # What the totals hold beyond the earlier rows.
                by_source[self.held_out_sources[batch.row]] += learner.totals - sum(by_source.values())
            tokens += 0 if batch.replayed_in else row.tokens
        if backward and not mine:
            for gradient in learner.gradients:
                self.sync.start(gradient)
        synchronize(self.job.device)

        watchdog.enter(f"reducing rows {batches[0].place} to {batches[-1].place}", "waiting", batches[-1].place + 1)
        own = Counts(tokens, self.ring.waited_s - waited_before_s, graphs_traced() - graphs, bool(self.ring.failure))
        sums = torch.cat([learner.totals, *by_source.values(), learner.totals.new_tensor(own)])  # One small all-reduce.
        self.sync.start(sums)
        self.sync.wait()
        totals, *parts, counts = sums.cpu().split([len(learner.totals)] * (1 + len(by_source)) + [len(own)])
        return Totals.read(totals), Counts(*counts.tolist()), dict(zip(by_source, map(Totals.read, parts), strict=True))

    def _share_weights(self, step: int) -> None:
        synchronize(self.job.device)  # So that a hung GPU shows as this rank's work, and not as a wait.
        self.job.watchdog.enter(f"sharing the weights of step {step}", "waiting")
        self.sync.share_weights(self.optimizer)
        synchronize(self.job.device)

    def _count_rounds(self, batch: MicroBatch, row: Row, features: Tensor) -> None:
        still_working = partial(self.job.watchdog.enter, f"validating on row {batch.place}", "busy")
        self._accepted = (self._accepted if row.start else {}) | accepted_drafts(
            self.learner, row, features, still_working
        )
        rounds = [] if row.goes_on else walk_rounds(self._accepted)
        counted = Sums.viewing(self.learner.totals)
        counted.decoded_tokens.add_(sum(rounds))
        counted.rounds.add_(len(rounds))

    def _mine(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        return [batch for batch in batches if self.routing.receiver(batch) == self.job.rank]
