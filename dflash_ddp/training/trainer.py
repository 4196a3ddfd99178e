"""One optimizer step, which all drafter ranks make together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.compile_cache import graphs_traced
from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.records import Row
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.learner import Learner, Sums, Totals, accepted_drafts, walk_rounds
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.features.routing import MicroBatch, Routing, RowOf
from dflash_ddp.features.transport import FeatureRing
from dflash_ddp.training.exchange import Exchange
from dflash_ddp.training.schedule import Schedule


@dataclass(frozen=True)
class Step:
    """The results of a step, summed over all drafter ranks."""

    totals: Totals
    tokens: int  # that the target read for it
    waited_s: float  # for features
    lr: float
    grad_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class Validation:
    """The results on the held-out rows, summed over all drafter ranks."""

    totals: Totals
    by_source: dict[str, Totals]  # empty unless the data has several sources


class _Pass(NamedTuple):
    """The sums over some rows, over all drafter ranks."""

    totals: Totals
    by_source: dict[str, Totals]
    tokens: int
    waited_s: float
    gradient_norm: float


@dataclass
class Trainer:
    """Every drafter rank has one, and all of them call the same methods in the same order."""

    job: Job
    schedule: Schedule
    routing: Routing
    row_of: RowOf
    ring: FeatureRing
    learner: Learner
    optimizer: Optimizer
    exchange: Exchange
    learning_rate: Callable[[int], float]  # by the step's number
    held_out_sources: list[str] = field(default_factory=list)  # of each held-out row, if there are several sources
    greedy_held_out: bool = False  # With the target's greedy answers, validation counts the exact acceptance length.

    source_failed: bool = False  # whether any drafter rank has lost its source of features
    recompiles: int = 0  # graphs that the drafter ranks have compiled since the first step began
    _graphs_before: int | None = None
    _accepted: dict[int, int] = field(default_factory=dict)  # at the anchors of a held-out row's chunks so far

    def step(self, number: int) -> Step | None:
        """Learn from the step's rows and update the weights. Returns None, and changes no weight, if a source fails."""
        if self._graphs_before is None:
            self._graphs_before = graphs_traced()
        sums = self._run_rows(self.schedule.step(number), training=True)
        if self.source_failed:
            return None
        self._prefetch_after(number)

        self.job.watchdog.enter(f"applying step {number}", "busy")
        lr = self.learning_rate(number)
        norm = sums.gradient_norm / (sums.totals.weight or math.nan)
        if math.isfinite(norm):  # All drafter ranks hold the same sums, so they all skip the same steps.
            self.optimizer.step(lr, sums.totals.weight, norm)
            if self.optimizer.shards > 1:
                self.share_weights(number)
        self.learner.clear()
        return Step(sums.totals, sums.tokens, sums.waited_s, lr, norm)

    def validate(self, number: int) -> Validation | None:
        """Score the held-out rows if that is due after this step. Returns None if it is not, or if a source fails."""
        batches = self.schedule.validation(number)
        if not batches:
            return None
        sums = self._run_rows(batches, training=False)
        self.learner.clear()
        return None if self.source_failed else Validation(sums.totals, sums.by_source)

    def _run_rows(self, batches: Sequence[MicroBatch], training: bool) -> _Pass:
        """Run this rank's share of the rows. Every drafter rank issues the same collectives, even if it has no row."""
        learner = self.learner
        mine = self._mine(batches)
        sources = [] if training else self.held_out_sources
        by_source = {name: torch.zeros_like(learner.totals) for name in sources}
        waited_before_s = self.ring.waited_s
        tokens = 0
        activity = "training" if training else "validating"
        for batch, features in zip(mine, self.ring.features(mine), strict=True):
            self.job.watchdog.enter(f"{activity} on row {batch.place}", "busy", batch.place)
            row = self.row_of(batch)
            self._run_row(batch, row, features, training, is_last=batch is mine[-1])
            if by_source:  # This row's part is whatever the totals hold beyond the earlier rows.
                by_source[sources[batch.row]] += learner.totals - sum(by_source.values())
            if not batch.replayed_in:
                tokens += row.tokens
        if training and not mine:
            for gradient in learner.gradients:
                self.exchange.start_gradient(self.optimizer, gradient)
        synchronize(self.job.device)

        last = batches[-1].place
        self.job.watchdog.enter(f"reducing rows {batches[0].place} to {last}", "waiting", last + 1)
        return self._sum_over_ranks(by_source, tokens, self.ring.waited_s - waited_before_s, training)

    def _run_row(self, batch: MicroBatch, row: Row, features: Tensor, training: bool, is_last: bool) -> None:
        blocks = self.learner.draw_blocks(row, self.schedule.anchor_random(batch), self.schedule.turn(batch))
        # In a step's last row, each layer's gradient is summed while the layer below it is still being computed.
        on_gradient = partial(self.exchange.start_gradient, self.optimizer) if is_last else lambda _: None
        self.learner.accumulate(row, blocks, features, on_gradient, training)
        if batch.held_out and self.greedy_held_out and self.learner.has_taken(row, features):
            self._count_rounds(batch, row, features)

    def _sum_over_ranks(self, by_source: dict[str, Tensor], tokens: int, waited_s: float, training: bool) -> _Pass:
        """Finish summing the gradients, and sum everything else that was counted in one small all-reduce."""
        totals = self.learner.totals
        assert self._graphs_before is not None
        counts = [tokens, waited_s, graphs_traced() - self._graphs_before, 1 if self.ring.failure else 0]
        self.exchange.wait()
        # Without sharding every rank holds the whole gradient, and only rank 0 counts it.
        counts_gradient = training and (self.optimizer.shards > 1 or self.job.rank == 0)
        norm = self.optimizer.gradient_norm().to(totals) if counts_gradient else totals.new_zeros(())
        parts = [totals, *by_source.values(), totals.new_tensor(counts), norm.square()[None]]
        sums = torch.cat(parts)
        self.exchange.start_sum(sums)
        self.exchange.wait()

        all_totals, *source_totals, all_counts, squared_norm = sums.cpu().split([len(part) for part in parts])
        all_tokens, all_waited_s, recompiles, failures = all_counts.tolist()
        self.recompiles = int(recompiles)
        self.source_failed = failures > 0
        named = dict(zip(by_source, map(Totals.read, source_totals), strict=True))
        return _Pass(Totals.read(all_totals), named, int(all_tokens), all_waited_s, float(squared_norm.sqrt()))

    def _prefetch_after(self, number: int) -> None:
        """Start to fetch the next row's features during the optimizer step.

        A sharded optimizer fed by target ranks skips this, since a pending receive could deadlock with the gathering
        of the weights.
        """
        if self.optimizer.shards > 1 and self.routing.split.has_target:
            return
        following = self.schedule.validation(number)
        if not following and number < self.schedule.length_at(number) and self.schedule.is_known(number + 1):
            following = self.schedule.step(number + 1)
        if mine := self._mine(following):
            self.ring.prefetch(mine[0])

    def share_weights(self, number: int) -> None:
        """This is a collective. Each rank gets the weights that the other shards of the optimizer own."""
        synchronize(self.job.device)  # A hung GPU then shows as this rank's work, and not as a wait.
        self.job.watchdog.enter(f"sharing the weights of step {number}", "waiting")
        self.exchange.share_weights(self.optimizer)
        synchronize(self.job.device)

    def _count_rounds(self, batch: MicroBatch, row: Row, features: Tensor) -> None:
        """Add the rounds of exact greedy decoding to the totals, once the last chunk of a row has been drafted."""
        if row.start == 0:
            self._accepted = {}
        still_working = partial(self.job.watchdog.enter, f"validating on row {batch.place}", "busy")
        self._accepted |= accepted_drafts(self.learner, row, features, still_working)
        if not row.goes_on:
            rounds = walk_rounds(self._accepted)
            sums = Sums.viewing(self.learner.totals)
            sums.decoded_tokens.add_(sum(rounds))
            sums.rounds.add_(len(rounds))

    def _mine(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        return [batch for batch in batches if self.routing.receiver(batch) == self.job.rank]
