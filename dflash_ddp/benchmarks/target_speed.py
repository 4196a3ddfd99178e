"""Speed and memory of a target rank, at full depth, beside transformers' own layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dflash_ddp.benchmarks.timing import matmul_tflops, milliseconds, peak_gib, profile, start_afresh
from dflash_ddp.benchmarks.workloads import WORKLOADS, Workload
from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.features.ring import RING
from dflash_ddp.target.capture import checked_target
from dflash_ddp.target.fast import FastPath
from dflash_ddp.training.compile_cache import compiling
from dflash_ddp.training.compile_warmup import random_model


def measure_target(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    workload, results = WORKLOADS[shape], {}
    with compiling(settings.compile):
        for path in ("reference", "bf16", "fp8"):
            results[path] = _measure(settings, device, workload, path)
            results[path]["speedup"] = results[path]["tokens_per_second"] / results["reference"]["tokens_per_second"]
    return results


def _measure(settings: Settings, device: torch.device, workload: Workload, path: str) -> dict[str, Any]:
    """The reference's best case: one batch of equal lengths, no head, no layer past the last tap, no tap kept."""
    start_afresh()
    limit = matmul_tflops(path, device)
    config, row = workload.config(), workload.row()
    model = random_model(config, config.num_hidden_layers, device)
    layout = workload.fitted(settings)[1].feature_layout("ce", model.dtype)
    taps = layout.layers
    weights = sum(each.numel() for each in model.model.layers[: taps[-1] + 1].parameters())
    results: dict[str, Any] = {}
    read: Callable[[], object]
    if path == "reference":
        del model.model.layers[taps[-1] + 1 :]
        read = partial(model.model, row.token_ids.view(workload.conversations, -1).to(device), use_cache=False)
    else:  # A rank's whole start-up, self-check included, then its ring.
        samples = [(ids.numpy(), ids.numpy() >= 0) for ids in row.token_ids[:512].chunk(4)]
        target, _ = checked_target(model, facts_of(config), taps, samples, FastPath(row.tokens, path))
        del model
        ring = [layout.buffer(row.tokens, device) for _ in range(RING)]
        read, results["self_check_errors"] = partial(target.features, row, ring[0]), target.errors
    row_ms = milliseconds(read, settings.bench.repeats)
    return results | {
        "row_ms": row_ms,
        "tokens_per_second": 1e3 * row.tokens / row_ms["median"],
        "share_of_limit": 2 * weights * row.tokens / row_ms["median"] / 1e9 / limit,
        "peak_gib": peak_gib(),
        "profile": profile(read),
    }
