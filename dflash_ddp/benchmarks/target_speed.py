"""Speed and memory of a target rank, at full depth, beside transformers' own layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dflash_ddp.benchmarks.timing import matmul_tflops, milliseconds, peak_gib, profile, start_afresh
from dflash_ddp.benchmarks.workloads import WORKLOADS, Workload
from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import active_experts, facts_of
from dflash_ddp.features.ring import RING
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.prefill import checked_target
from dflash_ddp.training.compile_cache import compiling
from dflash_ddp.training.models import random_model

# Of transformers' others, batched_mm copies an expert for each token, and the rest fetch kernels from the hub.
EXPERTS = ("eager", "grouped_mm")


def measure_target(settings: Settings, device: torch.device, shape: str, loss: str = "ce") -> dict[str, Any]:
    """A `loss` that distils needs all layers."""
    workload, results = WORKLOADS[shape], {}
    with compiling(settings.compile, "target"):
        for path in ("reference", "bf16", "fp8"):
            results[path] = _measure(settings, device, workload, path, loss)
            results[path]["speedup"] = results[path]["tokens_per_second"] / results["reference"]["tokens_per_second"]
    return results


def _measure(settings: Settings, device: torch.device, workload: Workload, path: str, loss: str) -> dict[str, Any]:
    """The reference's best case: one batch of equal lengths, no head, no layer past the last tap, no tap kept."""
    start_afresh()
    limit = matmul_tflops(path, device)
    config, row = workload.config(), workload.row()
    model = random_model(config, config.num_hidden_layers, device)
    layout = workload.fitted(settings)[1].feature_layout(loss, model.dtype)
    taps = layout.layers
    used = active_experts(config) / getattr(config, "num_experts", 1)
    named = model.model.layers[: taps[-1] + 1].named_parameters()
    weights = sum(each.numel() * (used if ".experts." in name else 1) for name, each in named)
    results: dict[str, Any] = {}
    read: Callable[[], object]
    if path == "reference":
        del model.model.layers[taps[-1] + 1 :]
        read = partial(model.model, row.token_ids.view(workload.conversations, -1).to(device), use_cache=False)
        if used:
            times = results["experts_ms"] = {}
            for name in EXPERTS:
                model.set_experts_implementation(name)
                times[name] = milliseconds(read, 1)["median"]
            model.set_experts_implementation(min(times, key=times.__getitem__))
    else:  # A rank's whole start-up, self-check included, then its ring.
        samples = [(ids.numpy(), ids.numpy() >= 0) for ids in [*row.token_ids[:512].chunk(4), row.token_ids]]
        target, _ = checked_target(model, facts_of(config), taps, samples, FastPath(row.tokens, path))
        del model
        ring = [layout.buffer(row.tokens, device) for _ in range(RING)]
        read, results["self_check_errors"] = partial(target.features, row, ring[0]), target.errors
        results |= {"worst_layer_error": max(target.layer_errors), "start_up_peak_gib": peak_gib()}
        start_afresh()
    row_ms = milliseconds(read, settings.bench.repeats)
    return results | {
        "row_ms": row_ms,
        "tokens_per_second": 1e3 * row.tokens / row_ms["median"],
        "share_of_limit": 2 * weights * row.tokens / row_ms["median"] / 1e9 / limit,
        "peak_gib": peak_gib(),
        "profile": profile(read),
    }
