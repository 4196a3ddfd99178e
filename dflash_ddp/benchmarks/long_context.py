"""One conversation of 128K tokens through each role, in the 27B recipe's rows; and one of three sharded drafters."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dflash_ddp.benchmarks.drafter_speed import DrafterRank
from dflash_ddp.benchmarks.timing import milliseconds, peak_gib, start_afresh
from dflash_ddp.benchmarks.workloads import WORKLOADS, random_row
from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.drafter.stages import flat_gradients
from dflash_ddp.features.ring import RING
from dflash_ddp.planning.memory import GIB, drafter_bytes
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.prefill import checked_target
from dflash_ddp.training.compile_cache import compiling, graphs_traced
from dflash_ddp.training.models import random_model

TOKENS, DRAFTERS = 2**17, 3
WORKLOAD = WORKLOADS["27b"]


def measure_long_target(settings: Settings, device: torch.device) -> dict[str, Any]:
    config, short = WORKLOAD.config(), WORKLOAD.row()
    layout = WORKLOAD.fitted(settings)[1].feature_layout("ce", torch.bfloat16)
    samples = [(ids.numpy(), ids.numpy() >= 0) for ids in short.token_ids[:512].chunk(4)]
    model = random_model(config, config.num_hidden_layers, device)
    with compiling(settings.compile, "target"):
        target, _ = checked_target(model, facts_of(config), layout.layers, samples, FastPath(short.tokens), True)
    del model, _
    ring, graphs = [layout.buffer(short.tokens, device) for _ in range(RING)], graphs_traced()
    chunks = random_row([TOKENS], config.vocab_size).chunks(short.tokens)
    short_ms = milliseconds(partial(target.features, short, ring[0]), settings.bench.repeats)
    long_ms = milliseconds(lambda: [target.features(each, ring[0]) for each in chunks], settings.bench.repeats)
    return {
        "short_tokens_per_second": 1e3 * short.tokens / short_ms["median"],
        "long_ms": long_ms,
        "long_tokens_per_second": 1e3 * TOKENS / long_ms["median"],
        "peak_gib": peak_gib(),
        "recompiles": graphs_traced() - graphs,
    }


def measure_long_drafter(settings: Settings, device: torch.device, full_layers: int) -> dict[str, Any]:
    """Every chunk has a row's anchors, so `for_each_anchor` is a chunk's time over a row's of short conversations."""
    settings, spec = WORKLOAD.fitted(settings)
    settings = settings.with_values({"data.max_length": TOKENS})
    spec = replace(spec, windows=[WORKLOAD.window] * (len(spec.windows) - full_layers) + [None] * full_layers)
    rank = DrafterRank(settings, spec, WORKLOAD.row(), device, RING, DRAFTERS)
    graphs, short_ms = graphs_traced(), milliseconds(rank.learn, settings.bench.repeats)
    rank.chunks = random_row([TOKENS], spec.vocab_size).chunks(settings.data.row_tokens)
    long_ms = milliseconds(rank.learn, settings.bench.repeats)
    rank.update()
    return {
        "short_ms": short_ms,
        "long_ms": long_ms,
        "for_each_anchor": long_ms["median"] / len(rank.chunks) / short_ms["median"],
        "peak_gib": peak_gib(),
        "estimated_gib": drafter_bytes(settings, spec, RING, DRAFTERS).total / GIB,
        "recompiles": graphs_traced() - graphs,
    }


def measure_shards(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Each optimizer's state and step, whole and then for each shard. The exchange of weights is not in it."""
    with device:
        drafter = Drafter(WORKLOAD.fitted(settings)[1])
    gradients, results = list(flat_gradients(drafter)), dict[str, Any]()

    def measured(name: str, *shard: int) -> dict[str, float]:
        start_afresh()
        for each in gradients:
            each.normal_()
        before = torch.cuda.memory_allocated()
        optimizer = Optimizer(drafter, replace(settings.train, optimizer=name), *shard)
        state = torch.cuda.memory_allocated() - before
        step_ms = milliseconds(partial(optimizer.step, 1e-6, 1, 0), settings.bench.repeats)
        return {"state_gib": state / GIB, "step_ms": step_ms["median"]}

    for name in ("adamw", "muon", "normuon"):
        results[name] = {"whole": measured(name), "shards": [measured(name, n, DRAFTERS) for n in range(DRAFTERS)]}
    return results
