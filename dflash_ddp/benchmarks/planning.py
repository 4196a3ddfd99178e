"""From measurements of both roles on one GPU to a projection for many."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from dflash_ddp.benchmarks.drafter_speed import DrafterRank
from dflash_ddp.benchmarks.timing import peak_gib, start_afresh, sustained_seconds
from dflash_ddp.benchmarks.workloads import random_row
from dflash_ddp.config import Settings
from dflash_ddp.config.target_keys import DEFAULT_TARGET
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config, load_tokenizer
from dflash_ddp.core.row import Row
from dflash_ddp.data.cache import prepare_corpus
from dflash_ddp.distributed.topology import Launch, Split, claim_device
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.ring import RING, drafter_buffers
from dflash_ddp.target.capture import Target
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.training.balance import Costs, possible_splits
from dflash_ddp.training.compile_cache import compiling, forgetting_graphs
from dflash_ddp.training.compile_warmup import check_precision, planned_spec, random_model
from dflash_ddp.training.schedule import epochs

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


def measure_roles(settings: Settings, config: Any, spec: DrafterSpec, row: Row, device: torch.device) -> Roles:
    start_afresh()
    model = random_model(config, LAYERS_TIMED, device)
    layout = spec.feature_layout(settings.train.loss, model.dtype)
    layers, tokens = len(model.get_decoder().layers), len(row.token_ids)
    fast = None if why_not_fast(config, settings, device) else FastPath(tokens, settings.target.precision)
    layer_gib = sum(each.nbytes for each in model.get_decoder().layers.parameters()) / layers / GIB
    target, out = (
        Target(model, [layers - 1], fast),
        replace(layout, taps=(layers - 1,), final_layer=None).buffer(tokens, device),
    )
    with compiling(settings.compile):
        target.features(row, out)
    target_s = (
        sustained_seconds(partial(target.features, row, out)) * (layout.layers[-1] + 1) / layers / settings.target.gpus
    )
    target_rest = max(0, peak_gib() - layer_gib * layers)
    del model, target, out

    rank = DrafterRank(settings, spec, row, device, buffers=1)
    costs, buffer = Costs(target_s, sustained_seconds(rank.learn), sustained_seconds(rank.update, 0.3)), rank.buffers[0]
    return Roles(
        costs=costs,
        target_weights=layer_gib * spec.target_layers,  # All are loaded, in bf16, for the self-check.
        target_rest=target_rest,
        drafter=max(0, peak_gib() - buffer.nbytes / GIB),
        buffer=buffer.nbytes / GIB,
        gradient=4 * parameter_count(spec) / GIB,
    )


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
        projections.append(Projection(split, rows, rate, target_gib, drafter_gib))
    return max(projections, key=lambda each: each.tokens_per_second, default=None)


def plan(settings: Settings) -> None:
    device, spec, data = claim_device(settings, Launch()), planned_spec(settings), settings.data
    gpus = settings.plan.nodes * settings.plan.gpus_per_node if settings.plan.nodes else settings.plan.gpus
    if not possible_splits(gpus, settings.target.gpus):
        raise UserError(f"plan.gpus={gpus} leaves no room for a drafter beside target.gpus={settings.target.gpus}.")
    check_precision(settings, spec, device)
    tokens, fullness = settings.plan.tokens, 1.0
    if data.path is not None or settings.target.name == DEFAULT_TARGET:
        corpus = prepare_corpus(settings, load_tokenizer(settings.target))
        row, tokens, fullness = corpus.row(len(corpus) // 2), tokens or corpus.tokens, corpus.fullness
    else:
        count = math.ceil(data.row_tokens / min(data.max_length, 3072))
        row = random_row([(data.row_tokens + i) // count for i in range(count)], spec.vocab_size)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
    log.info(f"Measuring both roles on {name}. From an empty compile cache this takes a few minutes.")
    try:
        with forgetting_graphs(settings.compile):
            roles = measure_roles(settings, load_config(settings.target), spec, row, device)
    except torch.OutOfMemoryError as error:
        raise UserError("One role alone overflows this GPU. Lower train.anchors_per_row or data.row_tokens.") from error
    gpu_gib = torch.cuda.get_device_properties(device).total_memory / GIB if device.type == "cuda" else math.inf
    log.info(describe(settings, roles, gpus, data.row_tokens * fullness, tokens, gpu_gib))


def describe(
    settings: Settings, roles: Roles, gpus: int, tokens_per_row: float, tokens: float | None, gpu_gib: float
) -> str:
    costs, train, plan = roles.costs, settings.train, settings.plan
    passes = epochs(train, (tokens or 1e9) / tokens_per_row)
    to_read = passes * (tokens or 1e9)
    if train.steps:
        to_read = train.steps / train.replay * train.rows_per_step * tokens_per_row
    lines = [
        f"Measured: a row takes the target {costs.target_row:.3g} s and a drafter {costs.drafter_row:.3g} s; "
        f"the optimizer takes {costs.step:.3g} s a step.",
        f"Projected, for reading {to_read:,.0f} tokens"
        + ("" if tokens or train.steps else f" ({passes} epochs of 1e9: set data.path or plan.tokens)")
        + f", with train.replay={train.replay}:",
        "  GPUs  targets+drafters  rows a step  tokens/s     hours  GPU-hours  target GiB  drafter GiB",
    ]
    found = {size: project(settings, roles, size, tokens_per_row) for size in sorted({gpus, 1, 2, 4, 8, 16, 32, 64})}
    for size, each in found.items():
        if each and (size > 1 or settings.target.gpus == 1):
            hours, drafters = to_read / each.tokens_per_second / 3600, each.split.drafters
            needed = each.target_gib + each.drafter_gib if size == 1 else max(each.target_gib, each.drafter_gib)
            split = f"{size - drafters}+{drafters}" if size > 1 else "both"
            lines.append(
                f"{'>' if size == gpus else ' '} {size:4}  {split:>16}  {each.rows_per_step:11}  "
                f"{each.tokens_per_second:8,.0f}  {hours:8.2f}  {hours * size:9.1f}  {each.target_gib:10.1f}  "
                f"{each.drafter_gib:11.1f}" + ("  too large for this GPU" if needed > gpu_gib else "")
            )
    chosen = found[gpus]
    assert chosen
    overrides = f"topology.drafters={chosen.split.drafters} train.rows_per_step={chosen.rows_per_step}"
    return "\n".join(
        [
            *lines,
            f"This assumes GPUs like this one, links of plan.link_gb_s={plan.link_gb_s:g} in a node and "
            f"plan.network_gb_s={plan.network_gb_s:g} between nodes, and that target.gpus scales perfectly. "
            "More rows a step mean fewer, larger steps, which may want another train.lr.",
            f"For {gpus} GPUs, add: {overrides}",
        ]
    )
