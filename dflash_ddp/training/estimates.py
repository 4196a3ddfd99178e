"""Rates from the shapes and a moment's timing of the device, where there is no time to run the models."""

import time
from collections.abc import Callable
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import compute_dtype, synchronize
from dflash_ddp.core.pretrained import TargetFacts, facts_of
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.continuous import CACHE_SHARE, MOST_SLOTS, USUAL_PROMPT
from dflash_ddp.generation.request import FEW
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.training.balance import Costs
from dflash_ddp.training.bill import Rates, Work

# These come from docs/benchmarks.md.
EFFICIENCY = 0.7  # of what the device does in its first moments
FP8_SPEEDUP = 1.5
LAYER_S = 1e-3  # The host launches one of transformers' layers in this time.
PADDED_WASTE = 3  # A padded batch's longest answer, over the mean.


class Machine:
    """What a device sustains, in a second."""

    def __init__(self, device: torch.device) -> None:
        side, entries = (8192, 2**28) if device.type == "cuda" else (256, 2**22)
        self.device, self.entry_bytes = device, compute_dtype(device).itemsize
        draw = torch.Generator(device).manual_seed(0)
        square = torch.randn(side, side, dtype=compute_dtype(device), device=device, generator=draw)
        long = square.new_zeros(entries)
        self.flops = EFFICIENCY * 2 * side**3 / self._seconds(lambda: square @ square)
        self.bytes = EFFICIENCY * 2 * long.nbytes / self._seconds(long.neg_)
        self.memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

    def _seconds(self, work: Callable[[], object], runs: int = 8) -> float:
        for _ in range(2):  # The first round warms up.
            started = time.perf_counter()
            for _ in range(runs):
                work()
            synchronize(self.device)
        return (time.perf_counter() - started) / runs


def estimated_rates(settings: Settings, config: Any, spec: DrafterSpec, work: Work, machine: Machine) -> Rates:
    facts, train, tokens = facts_of(config), settings.train, settings.data.row_tokens
    target_flops, drafter_flops = (
        machine.flops * (FP8_SPEEDUP if each.precision == "fp8" and machine.memory else 1)
        for each in (settings.target, train)
    )
    taught = 0 if train.loss in ("ce", "dpace") else min(tokens, train.anchors_per_row * spec.drafts)
    row_flops = flops_of_row(spec, tokens, train.anchors_per_row, work.tokens / work.conversations, taught)
    orthogonalizing = 0 if train.optimizer == "adamw" else 13 * spec.hidden_size / machine.flops
    costs = Costs(
        target_row=2 * _active_weights(facts) * tokens / target_flops / settings.target.gpus,
        drafter_row=row_flops / drafter_flops,
        step=parameter_count(spec) * (orthogonalizing + 48 / machine.bytes),
    )
    decoding_s = max(LAYER_S * facts.layers, machine.entry_bytes * _active_weights(facts) / machine.bytes)
    return Rates(costs, tokens, generation_rate(settings, config, work, machine), decoding_s)


def generation_rate(settings: Settings, config: Any, work: Work, machine: Machine) -> float:
    """For each GPU. vLLM and other servers are taken to do as well as our continuous batches."""
    facts, text, asked, gpus = facts_of(config), config.get_text_config(), settings.regenerate, settings.target.gpus
    linear = list(getattr(text, "layer_types", None) or []).count("linear_attention")
    for_token = (facts.layers - linear) * 2 * facts.kv_heads * facts.head_size * machine.entry_bytes
    for_slot = linear and linear * 4 * text.linear_num_value_heads * text.linear_key_head_dim**2
    experts = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None)
    sparsity = experts / text.num_experts_per_tok if getattr(text, "num_experts_per_tok", None) and experts else 1
    head = facts.vocab_size * facts.hidden_size
    weights = machine.entry_bytes * (_active_weights(facts, sparsity) + 2 * head)
    served = asked.engine == "vllm" or asked.url is not None
    padded = not served and why_no_static_cache(config, machine.device)
    slots: float = FEW
    if machine.memory and not padded:
        reserved = work.prompt + work.answer if served else USUAL_PROMPT + asked.max_new_tokens
        slots = CACHE_SHARE * (gpus * machine.memory - weights) / (for_slot + reserved * for_token)
    slots = (not served and asked.batch_size) or min(max(slots, 1), MOST_SLOTS)
    read_s = (weights / slots + 4 * for_slot + (work.prompt + work.answer) * for_token) / machine.bytes
    decode_s = read_s + 2 * (_active_weights(facts) + head) / machine.flops
    if padded:
        decode_s = PADDED_WASTE * max(decode_s, LAYER_S * facts.layers / slots)
    return 1 / (decode_s + 2 * _active_weights(facts) * work.prompt / max(1, work.answer) / machine.flops)


def _active_weights(facts: TargetFacts, experts: float = 1) -> float:
    """Of the layers, for one token; or with `experts` times its MLP. Linear attention is about as large as full."""
    attention = 2 * (facts.heads + facts.kv_heads) * facts.head_size
    return facts.layers * facts.hidden_size * (attention + 3 * facts.mlp_size * experts)


def flops_of_row(spec: DrafterSpec, tokens: int, anchors: int, length: float, taught: int = 0) -> float:
    """The drafter's useful work, forward and backward: nothing recomputed, and no gradient for what is frozen.

    `length` is a conversation's, and `taught` is at how many positions the teacher passes through the head.
    """
    hidden, slots = spec.hidden_size, anchors * spec.block_size
    query, key_value = spec.heads * spec.head_size, 2 * spec.kv_heads * spec.head_size
    convolutions = 4 * spec.conv_lags * hidden // spec.conv_group if spec.kind == "dflash2" else 0
    matmuls = 6 * hidden * (slots * (2 * query + key_value + 3 * spec.mlp_size + convolutions) + tokens * key_value)
    attention = 12 * query * slots * (length / 2 + spec.block_size)
    ends = 4 * hidden * (tokens * spec.feature_size + (anchors * spec.drafts + taught / 2) * spec.vocab_size)
    return len(spec.windows) * (matmuls + attention) + ends
