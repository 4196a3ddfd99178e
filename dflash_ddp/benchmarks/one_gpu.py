"""The real training loop, with both roles in one process, on a target of random weights."""

from functools import partial
from typing import Any

import torch

from dflash_ddp.benchmarks.rates import measure_roles
from dflash_ddp.benchmarks.timing import milliseconds, peak_gib, profile, reset_peak
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.distributed.job import join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.transport import FeatureRing, OwnTarget
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.prefill import Target
from dflash_ddp.training.exchange import Exchange
from dflash_ddp.training.models import new_learner, random_model
from dflash_ddp.training.schedule import Schedule
from dflash_ddp.training.trainer import Trainer


def measure_one_gpu(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """Time whole steps. The result's `planned` is the rate that the cost model predicts from each role alone."""
    workload = WORKLOADS[shape]
    settings, spec = workload.fitted(settings)
    config = workload.config()
    row = workload.row()
    rows = settings.train.rows_per_step
    split = Split(1, 1)
    costs = measure_roles(settings, config, spec, row, device).costs  # This also does all the compiling.

    reset_peak()
    model = random_model(config, config.num_hidden_layers, device)
    vocabulary = vocabulary_of(model, facts_of(config))
    target = Target(model, spec.target_layer_ids, FastPath(row.tokens))
    del model
    learner = new_learner(settings, spec, vocabulary)
    with join(settings, Launch(), "both", "This benchmark needs a larger GPU", owns_process=False) as job:
        source = OwnTarget(target, lambda _: row, job.watchdog)
        trainer = Trainer(
            job=job,
            schedule=Schedule(rows, settings.train, settings.seed, range(1, 1001)),
            routing=Routing(split),
            row_of=source.row_of,
            ring=FeatureRing(source, partial(learner.layout.buffer, row.tokens, device), settings.train, split),
            learner=learner,
            optimizer=Optimizer(learner.drafter, settings.train),
            exchange=Exchange(None),
            learning_rate=lambda _: 1e-6,
        )
        steps = map(trainer.step, trainer.schedule.steps)
        step_ms = milliseconds(lambda: next(steps), settings.bench.repeats)
        return {
            "step_ms": step_ms,
            "tokens_per_second": 1e3 * rows * row.tokens / step_ms["median"],
            "planned": rows * row.tokens / costs.cycle_s(split, rows, replay=1),
            "peak_gib": peak_gib(),
            "profile": profile(lambda: next(steps)),
        }
