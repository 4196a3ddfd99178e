"""One optimizer step on a drafter rank, and the collectives by which the drafter ranks make it together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.records import Row
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.learner import Learner, Sums, Totals, accepted_drafts, walk_rounds
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.features.routing import MicroBatch, Routing, RowOf
from dflash_ddp.features.transport import FeatureRing
from dflash_ddp.training.compile_cache import graphs_traced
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
    """The sums over some rows, after the all-reduce."""

    totals: Totals
    by_source: dict[str, Totals]
    tokens: int
    waited_s: float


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
    sync: "GradientSync"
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
        norm = self.optimizer.gradient_norm().item() / (sums.totals.weight or math.nan)
        if math.isfinite(norm):  # All drafter ranks hold the same sums, so they all skip the same steps.
            self.optimizer.step(lr, sums.totals.weight, norm)
            if self.optimizer.shards > 1:
                self._share_weights(number)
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
        """Run this rank's share of the rows. Every drafter rank issues the same all-reduces, even if it has no row."""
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
                self.sync.start(gradient)
        synchronize(self.job.device)

        last = batches[-1].place
        self.job.watchdog.enter(f"reducing rows {batches[0].place} to {last}", "waiting", last + 1)
        return self._sum_over_ranks(by_source, tokens, self.ring.waited_s - waited_before_s)

    def _run_row(self, batch: MicroBatch, row: Row, features: Tensor, training: bool, is_last: bool) -> None:
        blocks = self.learner.draw_blocks(row, self.schedule.anchor_random(batch), self.schedule.turn(batch))
        # In a step's last row, each layer's gradient is all-reduced while the layer below it is still being computed.
        on_gradient = self.sync.start if is_last else lambda _: None
        self.learner.accumulate(row, blocks, features, on_gradient, training)
        if batch.held_out and self.greedy_held_out and self.learner.has_taken(row, features):
            self._count_rounds(batch, row, features)

    def _sum_over_ranks(self, by_source: dict[str, Tensor], tokens: int, waited_s: float) -> _Pass:
        """Finish the gradients' all-reduces, and sum everything else that was counted in one small all-reduce."""
        totals = self.learner.totals
        assert self._graphs_before is not None
        counts = [tokens, waited_s, graphs_traced() - self._graphs_before, 1 if self.ring.failure else 0]
        parts = [totals, *by_source.values(), totals.new_tensor(counts)]
        sums = torch.cat(parts)
        self.sync.start(sums)
        self.sync.wait()

        all_totals, *source_totals, all_counts = sums.cpu().split([len(part) for part in parts])
        all_tokens, all_waited_s, recompiles, failures = all_counts.tolist()
        self.recompiles = int(recompiles)
        self.source_failed = failures > 0
        named = dict(zip(by_source, map(Totals.read, source_totals), strict=True))
        return _Pass(Totals.read(all_totals), named, int(all_tokens), all_waited_s)

    def _prefetch_after(self, number: int) -> None:
        """Start to fetch the next row's features during the optimizer step.

        A sharded optimizer fed by target ranks skips this, since a pending receive could deadlock with the broadcast
        of the weights.
        """
        if self.optimizer.shards > 1 and self.routing.split.has_target:
            return
        following = self.schedule.validation(number)
        if not following and number < self.schedule.steps[-1]:
            following = self.schedule.step(number + 1)
        if mine := self._mine(following):
            self.ring.prefetch(mine[0])

    def _share_weights(self, number: int) -> None:
        synchronize(self.job.device)  # A hung GPU then shows as this rank's work, and not as a wait.
        self.job.watchdog.enter(f"sharing the weights of step {number}", "waiting")
        self.sync.share_weights(self.optimizer)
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


class GradientSync:
    """Every collective among the drafter ranks. A lone drafter rank has no group, and then these do nothing.

    Gradients are summed and not averaged, since the trainer divides by the step's total weight afterwards.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._pending: list[dist.Work] = []

    def start(self, tensor: Tensor) -> None:
        """Begin to sum a tensor over the drafter ranks, in place."""
        if self._group:
            self._pending.append(dist.all_reduce(tensor, group=self._group, async_op=True))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()

    def broadcast(self, tensor: Tensor, drafter: int = 0) -> None:
        """Overwrite a tensor with the copy on one drafter rank."""
        if self._group:
            dist.broadcast(tensor.detach(), group=self._group, group_src=drafter)

    def share_weights(self, optimizer: Optimizer) -> None:
        """After a step of a sharded optimizer, each parameter comes from the rank that stepped it."""
        for name, parameter in optimizer.parameters.items():
            self.broadcast(parameter, optimizer.owners[name])

    def agree_to_save(self, optimizer: Optimizer, saving: bool) -> bool:
        """Return rank 0's decision. Without sharding the other ranks have nothing to save, and nothing is sent."""
        if optimizer.shards == 1:
            return saving
        flag = torch.tensor([saving], dtype=torch.int32, device=optimizer.device)
        self.broadcast(flag)
        return bool(flag)

    def whole_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        """Give rank 0 the optimizer's whole state, a tensor at a time.

        The tensors are broadcast, since sending them would make NCCL open a further link to each drafter rank.
        """
        own = optimizer.state()
        for name, shape in optimizer.state_shapes.items():
            owner = optimizer.owners[name.rpartition(".")[0]]
            if owner != 0:
                tensor = own[name] if name in own else torch.empty(shape, device=optimizer.device)
                self.broadcast(tensor, owner)
                yield name, tensor
            elif name in own:
                yield name, own[name]
