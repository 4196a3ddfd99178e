"""Speed and memory of a drafter rank."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dflash_ddp.benchmarks.timing import matmul_tflops, milliseconds, peak_gib, profile, seconds, start_afresh
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.row import Row
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.drafter.totals import Totals
from dflash_ddp.features.ring import RING, drafter_buffers
from dflash_ddp.runs.checkpoints import RunState, Saver
from dflash_ddp.training.compile_cache import compiling
from dflash_ddp.training.models import blank_vocabulary, new_learner
from dflash_ddp.training.warmup import warm_up


class DrafterRank:
    """All that a drafter rank holds on its GPU, with random features."""

    def __init__(
        self, settings: Settings, spec: DrafterSpec, row: Row, device: torch.device, buffers: int, shards: int = 1
    ) -> None:
        start_afresh()
        self.chunks = row.chunks(settings.data.row_tokens)
        self.random, vocabulary = np.random.default_rng(settings.seed), blank_vocabulary(spec, device)
        for table in (vocabulary.embedding, vocabulary.head):
            table.normal_(std=0.02)
        self.learner = new_learner(settings, spec, vocabulary)
        self.optimizer = Optimizer(self.learner.drafter, settings.train, 0, shards)
        self.buffers = [self.learner.layout.buffer(settings.data.row_tokens, device).normal_() for _ in range(buffers)]
        with compiling(settings.compile):
            self.warm_up = warm_up(self.learner, self.buffers[0])

    def learn(self) -> None:
        for row in self.chunks:
            self.learner.accumulate(row, self.learner.draw_blocks(row, self.random), self.buffers[0])

    def update(self) -> None:
        weight = Totals.read(self.learner.totals).weight or 1
        self.optimizer.step(1e-5, weight, self.optimizer.gradient_norm().item() / weight)
        self.learner.clear()


def measure_drafter(settings: Settings, device: torch.device, shape: str, **choices: str) -> dict[str, Any]:
    """`row_ms` is forward and backward, with anchors and masks; `update_ms` is the optimizer's part of a step."""
    workload = WORKLOADS[shape]
    settings, spec = workload.fitted(settings, **choices)
    limit = matmul_tflops(settings.train.precision, device)
    rank = DrafterRank(settings, spec, workload.row(), device, RING)
    rank.learn()
    first_update_s = seconds(rank.update)
    row_ms = milliseconds(rank.learn, settings.bench.repeats)
    results = {
        "row_ms": row_ms,
        "update_ms": 1e3 * seconds(rank.update),
        "peak_gib": peak_gib(),
        "first_step_s": rank.warm_up.seconds + first_update_s,
        "cache_misses": rank.warm_up.cache_misses,
        "profile": profile(rank.learn),
    }
    if spec.kind == "dflash":
        share = workload.drafter_flops(spec, settings.train) / row_ms["median"] / 1e9 / limit
        results |= {"matmul_limit_tflops": limit, "share_of_limit": share}
    return results


def measure_auto(settings: Settings, device: torch.device, shape: str, precision: str) -> dict[str, Any]:
    """A whole step of recipe=auto on one drafter rank. NorMuon's matmuls are always in 16 bits."""
    workload, settings, spec = WORKLOADS[shape].auto(settings, Gpu.of(device), precision)
    limits = {each: matmul_tflops(each, device) for each in sorted({"bf16", precision})}
    rows, row = settings.train.rows_per_step, workload.row()
    rank = DrafterRank(settings, spec, row, device, drafter_buffers(settings.train, Split(8, 3)))

    def step() -> None:
        for _ in range(rows):
            rank.learn()
        rank.update()

    step_ms = milliseconds(step, settings.bench.repeats)
    taught = len(rank.learner.draw_blocks(row, rank.random).teacher.unique())
    model_ms = rows * workload.drafter_flops(spec, settings.train, taught) / limits[precision] / 1e9
    optimizer_ms = rank.optimizer.normuon.flops() / limits["bf16"] / 1e9
    return {
        "step_ms": step_ms,
        "matmul_limit_tflops": limits,
        "share_of_limit": (model_ms + optimizer_ms) / step_ms["median"],
        "share_without_optimizers_flops": model_ms / step_ms["median"],
        "peak_gib": peak_gib(),
        "profile": profile(rank.learn),
        "update_ms": 1e3 * seconds(rank.update),
    }


def measure_saving(settings: Settings, device: torch.device) -> dict[str, Any]:
    """How long a checkpoint of the 27B recipe's drafter holds up training: the copy, and the rows beside the write."""
    rank = DrafterRank(*WORKLOADS["27b"].fitted(settings), WORKLOADS["27b"].row(), device, RING)
    usual_s = milliseconds(rank.learn, settings.bench.repeats)["median"] / 1e3
    optimizer, state = rank.optimizer, RunState(rank.learner.spec, {}, "")
    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(RunDir(Path(folder)), optimizer.parameters, optimizer.state_shapes, keep=1)
        copy_s, beside = seconds(lambda: saver.save(state, optimizer.state().items())), []
        while saver.is_writing():
            beside.append(seconds(rank.learn))
        saver.close()
        size = sum(file.stat().st_size for file in saver.run.checkpoint(0).path.iterdir())
    slowed_s = sum(beside) - usual_s * len(beside)
    return {"held_up_s": copy_s + slowed_s, "copy_s": copy_s, "write_s": sum(beside), "gib": size / 2**30}
