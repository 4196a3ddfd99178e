"""From measurements of both roles on one GPU to a projection for many."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from dflash_ddp.benchmarks.drafter_speed import DrafterRank
from dflash_ddp.benchmarks.timing import peak_gib, start_afresh, sustained_seconds
from dflash_ddp.config import Settings
from dflash_ddp.core.row import Row
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.ring import RING, drafter_buffers
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.quantized import quantization_of
from dflash_ddp.training.balance import Costs, possible_splits
from dflash_ddp.training.bill import Rates
from dflash_ddp.training.compile_cache import compiling
from dflash_ddp.training.compile_warmup import random_model

LAYERS_TIMED = 12  # Whole periods of every hybrid's pattern. The rest are taken to cost the same.
GIB = 2**30


@dataclass(frozen=True)
class Roles:
    """Memory is in GiB, and leaves out the feature buffers, whose number depends on the split."""

    costs: Costs
    target_weights: float  # of its layers
    target_rest: float
    drafter: float
    buffer: float
    gradient: float


@dataclass(frozen=True)
class Projection:
    split: Split
    rows_per_step: int
    tokens_per_second: float
    target_gib: float
    drafter_gib: float
    costs: Costs  # with the transfers that nothing hides

    def applied(self, settings: Settings, rates: Rates) -> tuple[Settings, Rates, Split]:
        """What the bill of a job on this split needs."""
        train = replace(settings.train, rows_per_step=self.rows_per_step)
        return replace(settings, train=train), replace(rates, costs=self.costs), self.split


def measure_roles(
    settings: Settings, config: Any, spec: DrafterSpec, row: Row, device: torch.device, target_s: float | None = None
) -> Roles:
    """Given `target_s`, the target's time for a row, it is not built, and its memory counts as nothing."""
    weights = rest = 0.0
    if target_s is None:
        target_s, weights, rest = _measure_target(settings, config, spec, row, device)
    rank = DrafterRank(settings, spec, row, device, buffers=1)
    costs, buffer = Costs(target_s, sustained_seconds(rank.learn), sustained_seconds(rank.update, 0.3)), rank.buffers[0]
    return Roles(
        costs=costs,
        target_weights=weights,
        target_rest=rest,
        drafter=max(0, peak_gib() - buffer.nbytes / GIB),
        buffer=buffer.nbytes / GIB,
        gradient=4 * parameter_count(spec) / GIB,
    )


def _measure_target(
    settings: Settings, config: Any, spec: DrafterSpec, row: Row, device: torch.device
) -> tuple[float, float, float]:
    """Seconds for a row; the GiB of its layers; and of the rest."""
    start_afresh()
    model = random_model(config, LAYERS_TIMED, device)
    layout = spec.feature_layout(settings.train.loss, model.dtype)
    layers, tokens = len(model.get_decoder().layers), len(row.token_ids)
    fast = None if why_not_fast(config, settings, device) else FastPath(tokens, settings.target.precision)
    layer_gib = sum(each.nbytes for each in model.get_decoder().layers.parameters()) / layers / GIB
    target = Target(model, [layers - 1], fast)
    out = replace(layout, taps=(layers - 1,), final_layer=None).buffer(tokens, device)
    with compiling(settings.compile):
        target.features(row, out)
    layer_s = sustained_seconds(partial(target.features, row, out)) / layers / settings.target.gpus
    # All layers are loaded for the self-check, in the precision that they are stored in.
    stored = 0.5 if fast and quantization_of(config) else 1
    weights = stored * layer_gib * spec.target_layers
    return layer_s * (layout.layers[-1] + 1), weights, max(0, peak_gib() - layer_gib * layers)


def project(settings: Settings, roles: Roles, gpus: int, tokens_per_row: float) -> Projection | None:
    """The fastest split. A step grows only as far as it must to give each drafter a row."""
    train, plan, projections = settings.train, settings.plan, []
    for split in possible_splits(gpus, settings.target.gpus):
        drafters, rows = split.drafters, max(train.rows_per_step, split.drafters)
        # Drafters are the first ranks, so their own links cross nodes only when they fill one.
        to_targets, among_them = (
            (plan.link_gb_s if ranks <= plan.gpus_per_node else plan.network_gb_s) * 1e9 / GIB
            for ranks in (gpus, drafters)
        )
        reduce_s, send_s = 2 * roles.gradient * (drafters - 1) / drafters / among_them, roles.buffer / to_targets
        # The all-reduce hides behind the last row's backward pass, and a step's first transfer behind the optimizer.
        exposed_s = max(0, reduce_s - roles.costs.drafter_row / 2) + max(0, send_s - roles.costs.step) / train.replay
        costs = replace(roles.costs, step=roles.costs.step + exposed_s * (gpus > 1))
        target_gib = roles.target_weights / split.target_gpus + roles.target_rest + RING * roles.buffer * (gpus > 1)
        drafter_gib = roles.drafter + drafter_buffers(replace(train, rows_per_step=rows), split) * roles.buffer
        rate = rows * tokens_per_row / costs.cycle_s(split, rows, train.replay)
        projections.append(Projection(split, rows, rate, target_gib, drafter_gib, costs))
    return max(projections, key=lambda each: each.tokens_per_second, default=None)
