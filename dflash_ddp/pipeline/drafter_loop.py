"""A drafter rank's loop."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.drafter.learner import TOTALS, Learner
from dflash_ddp.drafter.optimizer import Optimizer, learning_rate
from dflash_ddp.pipeline.checkpoints import RunState
from dflash_ddp.pipeline.schedule import Parcel, Schedule
from dflash_ddp.ranks.compile_cache import graphs_traced
from dflash_ddp.ranks.groups import settle
from dflash_ddp.ranks.job import Job


class Source(Protocol):
    """Where features come from: the wire, or the target in this process."""

    waited_s: float

    def features(self, parcels: Sequence[Parcel]) -> Iterator[Tensor]: ...


class Sum:
    """One step's all-reduces. Every drafter issues the same ones in the same order, with or without rows."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.pending: list[dist.Work] = []

    def start(self, tensor: Tensor) -> None:
        if self.group:
            self.pending.append(dist.all_reduce(tensor, group=self.group, async_op=True))

    def wait(self) -> None:
        while self.pending:
            self.pending.pop(0).wait()


def train_steps(
    job: Job,
    settings: Settings,
    schedule: Schedule,
    corpus: Corpus,
    source: Source,
    learner: Learner,
    optimizer: Optimizer,
    summed: Sum,
    state: RunState,
) -> Iterator[dict[str, float]]:
    """Make the remaining steps, and yield each one's figures, summed over the drafters."""
    graphs_at_barrier = graphs_traced()
    for step in range(state.step + 1, state.steps + 1):
        mine = [parcel for parcel in schedule.step(step) if parcel.receiver == job.rank]
        tokens, source.waited_s = 0, 0.0
        for parcel, features in zip(mine, source.features(mine), strict=True):
            job.watch.enter(f"training on row {parcel.place}", "busy", parcel.place)
            row = corpus.row(parcel.row)
            blocks = learner.draw_blocks(row, schedule.anchor_random(parcel))
            # In the last row, each layer's gradient is reduced while the layer below it is still computed.
            learner.accumulate(row, blocks, features, summed.start if parcel is mine[-1] else None)
            tokens += row.tokens
        if not mine:
            for gradient in learner.gradients:
                summed.start(gradient)
        settle(job.device)

        job.watch.enter(f"reducing step {step}", "waiting", step * schedule.rows_per_step)
        counts = {"tokens": tokens, "waited_s": source.waited_s, "recompiles": graphs_traced() - graphs_at_barrier}
        totals = torch.cat([learner.totals, learner.totals.new_tensor(list(counts.values()))])
        summed.start(totals)
        summed.wait()
        figures = dict(zip((*TOTALS, *counts), totals.tolist(), strict=True))

        job.watch.enter(f"applying step {step}", "busy")
        weight, lr = figures["weight"], learning_rate(settings.train, step, state.steps)
        norm = optimizer.gradient_norm().item() / weight if weight else math.nan
        if math.isfinite(norm):  # All drafters hold the same sums, so all skip the same steps.
            optimizer.step(lr, weight, norm)
        learner.clear()
        yield figures | {"lr": lr, "grad_norm": norm}
