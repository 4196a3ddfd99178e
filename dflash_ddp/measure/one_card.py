"""The real training loop, with both roles in one process, on a target of random weights."""

from types import SimpleNamespace
from typing import Any, cast

import torch

from dflash_ddp.config import Settings
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.measure.planning import measure_roles
from dflash_ddp.measure.timing import milliseconds, peak_gib, profile, start_afresh
from dflash_ddp.measure.workloads import WORKLOADS
from dflash_ddp.pipeline.checkpoints import RunState
from dflash_ddp.pipeline.context import Run
from dflash_ddp.pipeline.drafter_loop import train_steps
from dflash_ddp.pipeline.preflight import Outset
from dflash_ddp.pipeline.schedule import Schedule
from dflash_ddp.pipeline.transport import OwnTarget
from dflash_ddp.pipeline.warming import new_learner, random_model
from dflash_ddp.pretrained import facts_of
from dflash_ddp.ranks.groups import make_groups
from dflash_ddp.ranks.job import join
from dflash_ddp.target.capture import Target
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.loading import vocabulary_of


def measure_one_card(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """`planned` is what the planner foretells for it. Its measurements also do the compiling."""
    workload = WORKLOADS[shape]
    (settings, spec), config, row = workload.fitted(settings), workload.config(), workload.row()
    costs, rows = measure_roles(settings, config, spec, row, device).costs, settings.train.rows_per_step
    start_afresh()
    model = random_model(config, config.num_hidden_layers, device)
    vocabulary, target = (
        vocabulary_of(model, facts_of(config)),
        Target(model, spec.target_layer_ids, FastPath(row.tokens)),
    )
    del model
    learner, state = new_learner(settings, spec, vocabulary), RunState(spec, {}, "", warmup_steps=999, steps=1000)
    with join(settings) as job:
        outset = Outset(state, None, cast(Any, SimpleNamespace(row=lambda _: row)), [], None)
        schedule = Schedule(rows, settings.train, settings.seed, job.split, range(1, state.steps + 1))
        run = Run(job, make_groups(job, []), settings, outset, schedule)
        steps = train_steps(run, OwnTarget(run, target), learner, Optimizer(learner.drafter, settings.train))
        step_ms = milliseconds(lambda: next(steps), settings.bench.repeats)
        return {
            "step_ms": step_ms,
            "tokens_per_second": 1e3 * rows * row.tokens / step_ms["median"],
            "planned": rows * row.tokens / costs.cycle_s(job.split, rows, replay=1),
            "peak_gib": peak_gib(),
            "profile": profile(lambda: next(steps)),
        }
