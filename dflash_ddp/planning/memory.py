"""What a rank needs of its GPU, from shapes alone: to choose rows and anchors, and to refuse what cannot fit."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of, load_config
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.history import reach
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.ring import drafter_buffers
from dflash_ddp.target.loading import weight_bytes

GIB = 2**30
CONTEXT = GIB  # CUDA's own, and the links'
COMMUNICATOR = 0.25 * GIB  # NCCL's buffers for a link, or for the drafters' group. An assumption.
FEWEST_SLOTS, SHORTEST_ROW = 1024, 2048  # below which nothing is chosen for the user


class DrafterBytes(NamedTuple):
    """Tests hold the sum to the peaks in docs/benchmarks.md."""

    state: float  # weights, gradients, the optimizer's state, the embedding and the head
    row: float  # what grows with the row
    blocks: float  # and with the anchors
    history: float  # of a long conversation

    @property
    def total(self) -> float:
        return self.state + self.row + self.blocks + self.history


def optimizer_bytes(settings: Settings, spec: DrafterSpec, drafters: int = 1) -> float:
    """On one of that many."""
    shards = drafters if settings.topology.shard_optimizer else 1
    return parameter_count(spec, settings.train) * (8 if settings.train.optimizer == "adamw" else 4) / shards


def history_bytes(settings: Settings, spec: DrafterSpec) -> float:
    """The earlier chunks' features that any layer sees; and each layer's keys and values, with gradients and copies."""
    tokens, data = settings.data.row_tokens, settings.data
    if not data.in_chunks:
        return 0
    held = [tokens * (1 + math.ceil(reach(spec, each, tokens, data.max_length) / tokens)) for each in spec.windows]
    width, key_value = (
        spec.feature_layout(settings.train.loss, torch.bfloat16).width,
        2 * spec.kv_heads * spec.head_size,
    )
    return 2 * ((max(held) - tokens) * width + 2 * max(held) * key_value + 3 * sum(held) * key_value)


def cache_bytes(settings: Settings, config: Any) -> float:
    """A target rank's keys and values of the longest conversation, if that comes in chunks."""
    facts, text, tokens = facts_of(config), config.get_text_config(), settings.data.max_length
    window = min(tokens, getattr(text, "sliding_window", None) or tokens)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * facts.layers
    held = sum({"linear_attention": 0, "sliding_attention": window}.get(kind, tokens) for kind in kinds)
    return settings.data.in_chunks * held * 4 * math.ceil(facts.kv_heads / settings.target.gpus) * facts.head_size


def drafter_bytes(settings: Settings, spec: DrafterSpec, buffers: int, drafters: int = 1) -> DrafterBytes:
    train, tokens, layers, hidden = settings.train, settings.data.row_tokens, len(spec.windows), spec.hidden_size
    in_fp8, slots = train.precision == "fp8", train.anchors_per_row * spec.block_size
    # In float32, and again as the matmuls take them. The taps' projection is scaled and cast as a whole.
    weights = parameter_count(spec, train) * (8 + (1 if in_fp8 else 4)) + optimizer_bytes(settings, spec, drafters)
    weights += 5 * len(spec.target_layer_ids) * hidden**2
    vocabulary = spec.vocab_size * hidden * (6 if in_fp8 else 4)
    query, key_value = spec.heads * spec.head_size, 2 * spec.kv_heads * spec.head_size
    features = 2 * buffers * spec.feature_layout(train.loss, torch.bfloat16).width
    kept = 2 * (2 * spec.mlp_size + 3 * query + 2 * key_value + (6 if spec.kind == "dflash2" else 3) * hidden)
    kept += 2 * hidden if train.feature_loss else 0  # That loss's gradient waits for the layer's backward pass.
    logits = 6 * spec.vocab_size * min(4096, max(512, slots / 8))
    context, blocks = 28 * tokens * hidden, slots * layers * kept + max(logits, 6 * slots * spec.mlp_size)
    return DrafterBytes(
        state=weights + vocabulary,
        row=context + tokens * (features + 4 * layers * key_value),
        blocks=blocks,
        # A chunk's context and its blocks go backward at different times.
        history=max(0, history_bytes(settings, spec) - min(context, blocks)),
    )


def fitted_sizes(settings: Settings, stated: Collection[str], spec: DrafterSpec, gpu: Gpu) -> dict[str, Any]:
    """By dotted key: halves the anchors or the row, whichever takes more, until a drafter rank fits with room to spare.

    It is the same for any split, and leaves the `stated` keys alone.
    """
    values: dict[str, Any] = {}
    while True:
        now = settings.with_values(values)
        needed = drafter_bytes(now, spec, drafter_buffers(now.train, Split(2, 1)))
        anchors, tokens, choices = now.train.anchors_per_row // 2, now.data.row_tokens // 2, []
        if "train.anchors_per_row" not in stated and anchors * spec.block_size >= FEWEST_SLOTS:
            choices.append((needed.blocks, {"train.anchors_per_row": anchors}))
        if "data.row_tokens" not in stated and tokens >= SHORTEST_ROW:
            follows = "data.max_length" not in stated and not settings.data.in_chunks
            longest = {"data.max_length": min(tokens, now.data.max_length)} if follows else {}
            choices.append((needed.row, {"data.row_tokens": tokens} | longest))
        if needed.total + CONTEXT <= 0.97 * gpu.memory or not choices:
            return values
        values |= max(choices, key=lambda choice: choice[0])[1]


def check_drafter_fits(settings: Settings, spec: DrafterSpec, split: Split, device: torch.device) -> None:
    """The estimate may be too high, so only what is clearly too large is refused."""
    if device.type != "cuda":
        return
    drafter = drafter_bytes(settings, spec, drafter_buffers(settings.train, split), split.drafters)
    memory = Gpu.of(device).memory
    target = 0
    if split.role(0) == "both":
        layers = spec.feature_layout(settings.train.loss, torch.bfloat16).layers[-1] + 1
        target = weight_bytes(settings.target, layers, in_fp8=settings.target.precision == "fp8")
    if target + drafter.state + 0.7 * (drafter.total - drafter.state) > memory:
        beside = f", beside {target / GIB:.0f} for the target" if target else ""
        raise UserError(
            f"The drafter needs about {drafter.total / GIB:.0f} GiB{beside}, and this GPU has {memory / GIB:.0f}. "
            f"Its state takes {drafter.state / GIB:.0f}: lower drafter.mlp_size={spec.mlp_size} or drafter.layers, or "
            "set train.optimizer=normuon. For the rest, lower train.anchors_per_row or data.row_tokens."
            + f" Long conversations take {drafter.history / GIB:.0f}: lower data.max_length." * (drafter.history > GIB)
            + (" Or store the hidden states first, with python -m dflash_ddp.capture." if target else "")
        )


def check_target_fits(settings: Settings, device: torch.device) -> None:
    if device.type != "cuda":
        return
    if (needed := weight_bytes(settings.target)) > (memory := Gpu.of(device).memory):
        raise UserError(
            f"The weights of target.name={settings.target.name} take {needed / GIB:.0f} GiB on each of "
            f"target.gpus={settings.target.gpus} GPUs, which have {memory / GIB:.0f}. Raise target.gpus, or let vLLM "
            "run it: launch/vllm.sh starts the servers and sets features.url."
        )
    if cache := cache_bytes(settings, load_config(settings.target)):
        needed = weight_bytes(settings.target, in_fp8=settings.target.precision == "fp8")
        if needed + cache > memory:
            raise UserError(
                f"The target's KV cache takes {cache / GIB:.0f} GiB for data.max_length={settings.data.max_length}, "
                f"beside {needed / GIB:.0f} of weights, and this GPU has {memory / GIB:.0f}. Lower that, or raise "
                "target.gpus."
            )
