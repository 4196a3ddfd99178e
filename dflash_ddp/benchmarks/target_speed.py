"""The speed and memory of a target rank at full depth, beside those of transformers' own layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from dflash_ddp.benchmarks.timing import matmul_tflops, milliseconds, peak_gib, profile, reset_peak
from dflash_ddp.benchmarks.workloads import LONG_CONVERSATION, WORKLOADS, Workload, random_row
from dflash_ddp.config import Settings
from dflash_ddp.core.compile_cache import compiling, graphs_traced
from dflash_ddp.core.pretrained import active_experts, facts_of
from dflash_ddp.features.transport import RING
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.self_check import checked_target
from dflash_ddp.training.models import random_model

# Of transformers' other implementations, batched_mm copies an expert for each token, and the rest download kernels.
EXPERT_IMPLEMENTATIONS = ("eager", "grouped_mm")


def measure_target(settings: Settings, device: torch.device, shape: str, loss: str = "ce") -> dict[str, Any]:
    """Times a row's prefill on the reference and on the fast path. A `loss` that distils needs all the layers."""
    results = {}
    with compiling(settings.compile, "target"):
        for path in ("reference", "bf16", "fp8"):
            results[path] = _measure_path(settings, device, WORKLOADS[shape], path, loss)
            results[path]["speedup"] = results[path]["tokens_per_second"] / results["reference"]["tokens_per_second"]
    return results


def _measure_path(settings: Settings, device: torch.device, workload: Workload, path: str, loss: str) -> dict[str, Any]:
    reset_peak()
    limit = matmul_tflops(path, device)
    config = workload.config()
    row = workload.row()
    model = random_model(config, config.num_hidden_layers, device)
    _, spec = workload.fitted(settings)
    layout = spec.feature_layout(loss, model.dtype)
    depth = layout.layers[-1] + 1
    weights = _active_weights(model.model.layers[:depth], config)
    results: dict[str, Any] = {}
    prefill: Callable[[], object]
    if path == "reference":
        # This is its best case: one batch of equal lengths, with no head, no later layer and no tap kept.
        del model.model.layers[depth:]
        prefill = partial(model.model, row.token_ids.view(workload.conversations, -1).to(device), use_cache=False)
        if active_experts(config):
            results["experts_ms"] = _take_fastest_experts(model, prefill)
    else:
        # This is a rank's whole start-up, with the self-check and then the ring of buffers.
        samples = _as_samples(*row.token_ids[:512].chunk(4), row.token_ids)
        target, _ = checked_target(model, facts_of(config), layout.layers, samples, FastPath(row.tokens, path))
        del model
        ring = [layout.buffer(row.tokens, device) for _ in range(RING)]
        prefill = partial(target.features, row, ring[0])
        results["self_check_errors"] = target.errors
        results["worst_layer_error"] = max(target.layer_errors)
        results["start_up_peak_gib"] = peak_gib()
        reset_peak()
    row_ms = milliseconds(prefill, settings.bench.repeats)
    return results | {
        "row_ms": row_ms,
        "tokens_per_second": 1e3 * row.tokens / row_ms["median"],
        "share_of_limit": 2 * weights * row.tokens / row_ms["median"] / 1e9 / limit,
        "peak_gib": peak_gib(),
        "profile": profile(prefill),
    }


def _active_weights(layers: torch.nn.Module, config: Any) -> float:
    """Counts the weights that one token meets."""
    active_share = active_experts(config) / getattr(config, "num_experts", 1)
    return sum(
        weight.numel() * (active_share if ".experts." in name else 1) for name, weight in layers.named_parameters()
    )


def _take_fastest_experts(model: Any, prefill: Callable[[], object]) -> dict[str, float]:
    """Leaves the model with its fastest implementation of experts, and returns the milliseconds of each."""
    times = {}
    for name in EXPERT_IMPLEMENTATIONS:
        model.set_experts_implementation(name)
        times[name] = milliseconds(prefill, 1)["median"]
    model.set_experts_implementation(min(times, key=lambda name: times[name]))
    return times


def _as_samples(*sequences: torch.Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
    """The token ids as conversations for the self-check, with every token in the loss mask."""
    return [(token_ids.numpy(), np.ones(len(token_ids), bool)) for token_ids in sequences]


def measure_long_target(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Times one long conversation in the 27B recipe's rows, beside a row of short conversations."""
    workload = WORKLOADS["27b"]
    config = workload.config()
    short = workload.row()
    _, spec = workload.fitted(settings)
    layout = spec.feature_layout("ce", torch.bfloat16)
    samples = _as_samples(*short.token_ids[:512].chunk(4))
    model = random_model(config, config.num_hidden_layers, device)
    with compiling(settings.compile, "target"):
        target = checked_target(model, facts_of(config), layout.layers, samples, FastPath(short.tokens), True)[0]
    del model
    ring = [layout.buffer(short.tokens, device) for _ in range(RING)]
    graphs_before = graphs_traced()
    chunks = random_row([LONG_CONVERSATION], config.vocab_size).chunks(short.tokens)
    short_ms = milliseconds(partial(target.features, short, ring[0]), settings.bench.repeats)
    long_ms = milliseconds(lambda: [target.features(chunk, ring[0]) for chunk in chunks], settings.bench.repeats)
    return {
        "short_tokens_per_second": 1e3 * short.tokens / short_ms["median"],
        "long_ms": long_ms,
        "long_tokens_per_second": 1e3 * LONG_CONVERSATION / long_ms["median"],
        "peak_gib": peak_gib(),
        "recompiles": graphs_traced() - graphs_before,
    }
