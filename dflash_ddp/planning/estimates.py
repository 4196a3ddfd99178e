"""Rates from the shapes and a moment's timing of the device, where there is no time to run the models."""

import time
from collections.abc import Callable
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import Gpu, compute_dtype, synchronize
from dflash_ddp.core.pretrained import TargetFacts, facts_of
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.continuous import CACHE_SHARE, MOST_SLOTS, USUAL_PROMPT
from dflash_ddp.generation.request import FEW
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.planning.balance import Costs, most_shards
from dflash_ddp.planning.bill import Rates, Work

# Round figures. Tests hold the estimates to docs/benchmarks.md, which has no padded batch and no lone sequence.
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
        self.memory = Gpu.of(device).memory if device.type == "cuda" else None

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
    row_flops = flops_of_row(spec, train, tokens, work.tokens / work.conversations, taught)
    # For each weight, Muon's matmuls grow with the width, and any optimizer moves some 48 bytes.
    orthogonalizing = 0 if train.optimizer == "adamw" else 13 * spec.hidden_size / machine.flops
    costs = Costs(
        target_row=2 * _active_weights(facts) * tokens / target_flops / settings.target.gpus,
        drafter_row=row_flops / drafter_flops,
        step=parameter_count(spec, train) * (orthogonalizing + 48 / machine.bytes),
        shards=most_shards(settings),
    )
    decoding_s = max(LAYER_S * facts.layers, machine.entry_bytes * _active_weights(facts) / machine.bytes)
    return Rates(costs, tokens, generation_rate(settings, config, work, machine), decoding_s)


def generation_rate(settings: Settings, config: Any, work: Work, machine: Machine) -> float:
    """For each GPU. vLLM and other servers are taken to have our kernels' speed, and a paged cache."""
    facts, text, asked = facts_of(config), config.get_text_config(), settings.regenerate
    served = asked.engine == "vllm" or asked.url is not None
    padded = not served and why_no_static_cache(config, machine.device)

    def given(name: str) -> Any:
        return getattr(text, name, None) or 0

    linear = facts.linear_layers
    for_token = (facts.layers - linear) * 2 * facts.kv_heads * facts.head_size * machine.entry_bytes
    for_slot = linear * given("linear_num_value_heads") * given("linear_key_head_dim") ** 2 * torch.float32.itemsize
    mlps = facts.experts / facts.active_experts if facts.experts else 1
    head = facts.vocab_size * facts.hidden_size
    weights = machine.entry_bytes * (_active_weights(facts, mlps) + 2 * head)

    slots: float = FEW
    if machine.memory and not padded:
        reserved = work.prompt + work.answer if served else USUAL_PROMPT + asked.max_new_tokens
        slots = CACHE_SHARE * (settings.target.gpus * machine.memory - weights) / (for_slot + reserved * for_token)
    slots = (not served and asked.batch_size) or min(max(slots, 1), MOST_SLOTS)
    # A recurrent state is read and written by its kernel, and in our engine again by the copy into its slot.
    moved = weights / slots + (2 if served else 4) * for_slot + (work.prompt + work.answer) * for_token
    token_s = moved / machine.bytes + 2 * (_active_weights(facts) + head) / machine.flops
    if padded:
        token_s = PADDED_WASTE * max(token_s, LAYER_S * facts.layers / slots)
    prompt_s = 2 * _active_weights(facts) * work.prompt / machine.flops + (0 if served else LAYER_S * linear)
    return 1 / (token_s + prompt_s / max(1, work.answer))


def _active_weights(facts: TargetFacts, mlps: float = 1) -> float:
    """Of the layers, for one token; or with that many times its MLP. Linear attention is about as large as full."""
    attention = 2 * (facts.heads + facts.kv_heads) * facts.head_size
    return facts.layers * facts.hidden_size * (attention + 3 * facts.mlp_size * mlps)


def flops_of_row(spec: DrafterSpec, train: TrainSettings, tokens: int, length: float, taught: int = 0) -> float:
    """The drafter's useful work, forward and backward: nothing recomputed, and no gradient for what is frozen.

    `length` is a conversation's, and `taught` is at how many positions the teacher passes through the head.
    """
    hidden, anchors = spec.hidden_size, train.anchors_per_row
    slots = anchors * spec.block_size
    query, key_value = spec.heads * spec.head_size, 2 * spec.kv_heads * spec.head_size
    widths = 2 * query + key_value + 3 * spec.mlp_size + spec.convolution_size
    matmuls = 6 * hidden * (slots * widths + tokens * key_value)
    attention = 12 * query * slots * (length / 2 + spec.block_size)
    ends = 4 * hidden * (tokens * spec.feature_size + (anchors * spec.drafts + taught / 2) * spec.vocab_size)
    readout = 6 * slots * hidden**2 if train.feature_loss else 0
    return len(spec.windows) * (matmuls + attention + readout) + ends
