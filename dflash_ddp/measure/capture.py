"""Memory and speed of a target rank, on random weights of Qwen3.6-27B's shape."""

import statistics
import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.training import DrafterSettings
from dflash_ddp.drafter.spec import choose_taps
from dflash_ddp.pretrained import facts_of
from dflash_ddp.ranks.topology import Launch, claim_device, compute_dtype
from dflash_ddp.row import Row
from dflash_ddp.target.capture import checked_target
from dflash_ddp.target.checking import tolerance

QWEN3_6_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,  # three of linear attention, then one of full attention, and so on
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
ROW = (16384, 8192, 4096, 4096, 2048, 2048, 1024, 1024, 512, 576)  # 40,000 tokens, from the recipe's longest down


def measure_capture(settings: Settings, shape: dict[str, Any] = QWEN3_6_27B, lengths: tuple[int, ...] = ROW) -> dict:
    """Go through a target rank's start-up, then fill one row again and again into a ring of two buffers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    device = claim_device(settings, Launch())
    on_gpu, dtype = device.type == "cuda", compute_dtype(device)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    config, draw = AutoConfig.for_model("qwen3_5_text", **shape), np.random.default_rng(settings.seed)
    facts = facts_of(config)
    taps = choose_taps(DrafterSettings(), facts.layers)
    chats = [(draw.integers(facts.vocab_size, size=length), np.arange(length) >= length // 8) for length in lengths]
    row = Row.pack(chats, sum(lengths))

    torch.manual_seed(settings.seed)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    target, vocabulary = checked_target(model, facts, taps, chats[-4:])
    del model
    ring = [torch.empty(row.tokens, len(taps) * facts.hidden_size, dtype=dtype, device=device) for _ in range(2)]

    def fill(out: torch.Tensor) -> float:
        started = time.perf_counter()
        target.features(row, out)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started

    first_row_s = fill(ring[0])
    del vocabulary  # A rank keeps the head until its first row is done.
    rates = [row.tokens / fill(ring[repeat % 2]) for repeat in range(settings.bench.repeats)]
    return {
        "peak_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None,
        "tokens_per_second": statistics.median(rates),
        "tokens_per_second_range": [min(rates), max(rates)],
        "first_row_s": first_row_s,
        "row_tokens": row.tokens,
        "finite": bool(ring[0].isfinite().all()),
        "fla": on_gpu and find_spec("fla") is not None,
        "self_check_passed": target.packing is not None,
        "self_check_errors": target.errors,
        "self_check_tolerances": [tolerance(dtype, layers=tap + 1) for tap in taps],
    }
