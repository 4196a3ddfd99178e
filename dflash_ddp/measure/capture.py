"""Speed and memory of a target rank, at full depth, beside stock transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.measure.timing import matmul_tflops, milliseconds, peak_gib, profile, start_afresh
from dflash_ddp.measure.workloads import WORKLOADS, Workload
from dflash_ddp.pipeline.transport import RING, feature_buffer
from dflash_ddp.pipeline.warming import random_model
from dflash_ddp.pretrained import facts_of
from dflash_ddp.ranks.compile_cache import compiling
from dflash_ddp.target.capture import checked_target
from dflash_ddp.target.fast import FastPath


def measure_target(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    workload, figures = WORKLOADS[shape], {}
    with compiling(settings.compile):
        for path in ("stock", "bf16", "fp8"):
            figures[path] = _measure(settings, device, workload, path)
            figures[path]["over_stock"] = figures[path]["tokens_per_second"] / figures["stock"]["tokens_per_second"]
    return figures


def _measure(settings: Settings, device: torch.device, workload: Workload, path: str) -> dict[str, Any]:
    """Stock gets its best case: one batch of equal lengths, no head, no layer past the last tap, and no tap to keep."""
    start_afresh()
    limit = matmul_tflops(path, device)
    config, row, taps = workload.config(), workload.row(), workload.fitted(settings)[1].target_layer_ids
    model = random_model(config, config.num_hidden_layers, device)
    weights = sum(each.numel() for each in model.model.layers[: taps[-1] + 1].parameters())
    figures: dict[str, Any] = {}
    read: Callable[[], object]
    if path == "stock":
        del model.model.layers[taps[-1] + 1 :]
        read = partial(model.model, row.token_ids.view(workload.conversations, -1).to(device), use_cache=False)
    else:  # A rank's whole start-up, self-check included, then its ring.
        samples = [(ids.numpy(), ids.numpy() >= 0) for ids in row.token_ids[:512].chunk(4)]
        target, _ = checked_target(model, facts_of(config), taps, samples, FastPath(row.tokens, path))
        del model
        ring = [feature_buffer((row.tokens, len(taps) * config.hidden_size), device) for _ in range(RING)]
        read, figures["self_check_errors"] = partial(target.features, row, ring[0]), target.errors
    row_ms = milliseconds(read, settings.bench.repeats)
    return figures | {
        "row_ms": row_ms,
        "tokens_per_second": 1e3 * row.tokens / row_ms["median"],
        "share_of_limit": 2 * weights * row.tokens / row_ms["median"] / 1e9 / limit,
        "peak_gib": peak_gib(),
        "profile": profile(read),
    }
