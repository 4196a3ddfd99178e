"""From measurements of both roles on one GPU to a projection for many."""

from dataclasses import dataclass, replace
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
from dflash_ddp.features.routing import Routing
from dflash_ddp.planning.balance import Costs, most_shards, possible_splits
from dflash_ddp.planning.bill import Rates
from dflash_ddp.planning.memory import COMMUNICATOR, cache_bytes, optimizer_bytes
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.quantized import quantization_of
from dflash_ddp.training.compile_cache import compiling
from dflash_ddp.training.models import random_model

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
    optimizer: float = 0.0  # its state, of which `drafter` has all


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
    settings: Settings,
    config: Any,
    spec: DrafterSpec,
    row: Row,
    device: torch.device,
    target_s: float | None = None,
    chunks: float = 1,
) -> Roles:
    """Given `target_s`, the target's time for a row, it is not built, and its memory counts as nothing.

    `row` may be long. The costs are those of `chunks` of its chunks, and the memory is that of data.max_length.
    """
    weights = rest = 0.0
    parts = row.chunks(settings.data.row_tokens)
    if target_s is None:
        target_s, weights, rest = _measure_target(settings, config, spec, parts, device)
    rank = DrafterRank(settings, spec, row, device, buffers=1)
    drafter_s, buffer = sustained_seconds(rank.learn) / len(parts), rank.buffers[0]
    costs = Costs(target_s * chunks, drafter_s * chunks, sustained_seconds(rank.update, 0.3), in_chunks=len(parts) > 1)
    return Roles(
        costs=costs,
        target_weights=weights,
        target_rest=rest,
        drafter=max(0, peak_gib() - buffer.nbytes / GIB),  # Its warm-up has held the longest history.
        buffer=buffer.nbytes / GIB,
        gradient=4 * parameter_count(spec, settings.train) / GIB,
        optimizer=optimizer_bytes(settings, spec) / GIB,
    )


def _measure_target(
    settings: Settings, config: Any, spec: DrafterSpec, chunks: list[Row], device: torch.device
) -> tuple[float, float, float]:
    """Seconds for a row or a chunk; the GiB of its layers; and of the rest."""
    start_afresh()
    model = random_model(config, LAYERS_TIMED, device)
    layout = spec.feature_layout(settings.train.loss, model.dtype)
    layers, tokens = len(model.get_decoder().layers), settings.data.row_tokens
    fast = None if why_not_fast(config, settings, device) else FastPath(tokens, settings.target.precision)
    layer_gib = sum(each.nbytes for each in model.get_decoder().layers.parameters()) / layers / GIB
    target = Target(model, [layers - 1], fast)
    out = replace(layout, taps=(layers - 1,), final_layer=None).buffer(tokens, device)
    with compiling(settings.compile, "target"):
        target.features(chunks[0], out)
    rest = max(0, peak_gib() - layer_gib * layers) + cache_bytes(settings, config) / GIB
    row_s = sustained_seconds(lambda: [target.features(each, out) for each in chunks]) / len(chunks)
    # All layers are loaded for the self-check, in the precision that they are stored in.
    stored = 0.5 if fast and quantization_of(config) else 1
    return (
        row_s / layers / settings.target.gpus * (layout.layers[-1] + 1),
        stored * layer_gib * spec.target_layers,
        rest,
    )


def project(settings: Settings, roles: Roles, gpus: int, tokens_per_row: float) -> Projection | None:
    """The fastest split. A step grows only as far as it must to give each drafter a row."""
    whole, rest = divmod(gpus, settings.plan.gpus_per_node)
    nodes = (settings.plan.gpus_per_node,) * whole + (rest,) * bool(rest)
    splits = (replace(each, nodes=nodes) for each in possible_splits(gpus, settings.target.gpus))
    projections = (_projection(settings, roles, split, tokens_per_row) for split in splits)
    return max(projections, key=lambda each: each.tokens_per_second, default=None)


def _projection(settings: Settings, roles: Roles, split: Split, tokens_per_row: float) -> Projection:
    train, plan, drafters, routing = settings.train, settings.plan, split.drafters, Routing(split)
    rows, shards = max(train.rows_per_step, drafters), drafters if settings.topology.shard_optimizer else 1
    to_targets, among_them = (
        (plan.network_gb_s if crosses else plan.link_gb_s) * 1e9 / GIB
        for crosses in (routing.crosses_nodes(), split.node_of(split.drafter_ranks[-1]) > 0)
    )
    pass_s, send_s = roles.gradient / among_them, roles.buffer / to_targets
    # The all-reduce hides behind the last row's backward pass. A step's first transfer hides behind the optimizer,
    # unless that is sharded: then the weights travel too.
    exposed_s = max(0, 2 * pass_s * (drafters - 1) / drafters - roles.costs.drafter_row / 2)
    exposed_s += pass_s + send_s / train.replay if shards > 1 else max(0, send_s - roles.costs.step) / train.replay
    costs = replace(roles.costs, shards=most_shards(settings), transfers=exposed_s * (split.world > 1))

    target_links, drafter_links = routing.most_links()
    target_gib = roles.target_weights / split.target_gpus + roles.target_rest + RING * roles.buffer * (split.world > 1)
    target_gib += (target_links + (split.target_gpus > 1)) * COMMUNICATOR / GIB
    drafter_gib = roles.drafter + drafter_buffers(replace(train, rows_per_step=rows), split) * roles.buffer
    drafter_gib += (drafter_links + (drafters > 1)) * COMMUNICATOR / GIB - roles.optimizer * (1 - 1 / shards)
    rate = rows * tokens_per_row / costs.cycle_s(split, rows, train.replay)
    return Projection(split, rows, rate, target_gib, drafter_gib, costs)
