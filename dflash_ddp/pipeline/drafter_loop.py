"""A drafter rank's loop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.optimizer import Optimizer, learning_rate
from dflash_ddp.drafter.totals import Totals
from dflash_ddp.pipeline.context import Run
from dflash_ddp.pipeline.schedule import Parcel
from dflash_ddp.pipeline.transport import Source
from dflash_ddp.ranks.compile_cache import graphs_traced
from dflash_ddp.ranks.groups import settle


@dataclass(frozen=True)
class Step:
    """A step's figures, over all drafters."""

    totals: Totals
    validation: Totals | None
    lr: float
    grad_norm: float
    tokens: int  # that the target read for it
    waited_s: float
    recompiles: int


def train_steps(run: Run, source: Source, learner: Learner, optimizer: Optimizer) -> Iterator[Step]:
    job, schedule, state = run.job, run.schedule, run.outset.state
    rows = _Rows(run, source, learner, graphs_traced())
    for step in schedule.steps:
        totals, (tokens, waited_s, recompiles) = rows.add_up(schedule.step(step), backward=True)
        held_out = schedule.validation(step)
        if step < state.steps or held_out:  # The next row travels while the optimiser works.
            source.expect(rows.mine(held_out or schedule.step(step + 1)))

        job.watch.enter(f"applying step {step}", "busy")
        lr = learning_rate(run.settings.train, step, state.steps, state.warmup_steps)
        norm = optimizer.gradient_norm().item() / (totals.weight or math.nan)
        if math.isfinite(norm):  # All drafters hold the same sums, so all skip the same steps.
            optimizer.step(lr, totals.weight, norm)
        learner.clear()

        validation = None
        if held_out:
            validation, (_, _, recompiles) = rows.add_up(held_out, backward=False)
            learner.clear()
        yield Step(totals, validation, lr, norm, int(tokens), waited_s, int(recompiles))


@dataclass
class _Rows:
    run: Run
    source: Source
    learner: Learner
    graphs_at_barrier: int
    reductions: list[dist.Work] = field(default_factory=list)

    def mine(self, parcels: Sequence[Parcel]) -> list[Parcel]:
        return [parcel for parcel in parcels if parcel.receiver == self.run.job.rank]

    def add_up(self, parcels: Sequence[Parcel], backward: bool) -> tuple[Totals, list[float]]:
        """Run this rank's share. Every drafter then issues the same all-reduces in one order, with or without rows."""
        job, learner, mine = self.run.job, self.learner, self.mine(parcels)
        tokens, self.source.waited_s = 0, 0.0
        for parcel, features in zip(mine, self.source.features(mine), strict=True):
            job.watch.enter(f"{'training' if backward else 'validating'} on row {parcel.place}", "busy", parcel.place)
            row = self.run.row(parcel)
            blocks = learner.draw_blocks(row, self.run.schedule.anchor_random(parcel))
            # In the last row, each layer's gradient is reduced while the layer below it is still computed.
            learner.accumulate(row, blocks, features, self._reduce if parcel is mine[-1] else None, backward)
            tokens += 0 if parcel.replayed_in else row.tokens
        for gradient in learner.gradients if backward and not mine else []:
            self._reduce(gradient)
        settle(job.device)

        job.watch.enter(f"reducing rows {parcels[0].place} to {parcels[-1].place}", "waiting", parcels[-1].place + 1)
        counts = [tokens, self.source.waited_s, graphs_traced() - self.graphs_at_barrier]
        sums = torch.cat([learner.totals, learner.totals.new_tensor(counts)])
        self._reduce(sums)
        while self.reductions:
            self.reductions.pop(0).wait()
        figures = sums.tolist()
        return Totals.read(figures[: -len(counts)]), figures[-len(counts) :]

    def _reduce(self, tensor: Tensor) -> None:
        if self.run.groups.drafters:
            self.reductions.append(dist.all_reduce(tensor, group=self.run.groups.drafters, async_op=True))
