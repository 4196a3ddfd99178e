"""What a rank needs of its GPU, from shapes alone: to choose rows and anchors, and to refuse what cannot fit."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.ring import drafter_buffers
from dflash_ddp.target.loading import weight_bytes

GIB = 2**30
CONTEXT = GIB  # CUDA's own, and the links'
FEWEST_SLOTS, SHORTEST_ROW = 1024, 2048  # below which nothing is chosen for the user


class DrafterBytes(NamedTuple):
    """Tests hold the sum to the peaks in docs/benchmarks.md."""

    state: float  # weights, gradients, the optimizer's state, the embedding and the head
    row: float  # what grows with the row
    blocks: float  # and with the anchors

    @property
    def total(self) -> float:
        return self.state + self.row + self.blocks


def drafter_bytes(settings: Settings, spec: DrafterSpec, buffers: int) -> DrafterBytes:
    train, tokens, layers, hidden = settings.train, settings.data.row_tokens, len(spec.windows), spec.hidden_size
    in_fp8, slots = train.precision == "fp8", train.anchors_per_row * spec.block_size
    # In float32, and again as the matmuls take them. The taps' projection is scaled and cast as a whole.
    weights = parameter_count(spec) * ((16 if train.optimizer == "adamw" else 12) + (1 if in_fp8 else 4))
    weights += 5 * len(spec.target_layer_ids) * hidden**2
    vocabulary = spec.vocab_size * hidden * (6 if in_fp8 else 4)
    query, key_value = spec.heads * spec.head_size, 2 * spec.kv_heads * spec.head_size
    features = 2 * buffers * spec.feature_layout(train.loss, torch.bfloat16).width
    kept = 2 * (2 * spec.mlp_size + 3 * query + 2 * key_value + (6 if spec.kind == "dflash2" else 3) * hidden)
    logits = 6 * spec.vocab_size * min(4096, max(512, slots / 8))
    return DrafterBytes(
        state=weights + vocabulary,
        row=tokens * (features + 28 * hidden + 4 * layers * key_value),
        blocks=slots * layers * kept + max(logits, 6 * slots * spec.mlp_size),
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
        least = max(SHORTEST_ROW, now.data.max_length * ("data.max_length" in stated))
        if "data.row_tokens" not in stated and tokens >= least:
            choices.append(
                (needed.row, {"data.row_tokens": tokens, "data.max_length": min(tokens, now.data.max_length)})
            )
        if needed.total + CONTEXT <= 0.97 * gpu.memory or not choices:
            return values
        values |= max(choices, key=lambda choice: choice[0])[1]


def check_drafter_fits(settings: Settings, spec: DrafterSpec, split: Split, device: torch.device) -> None:
    """The estimate may be too high, so only what is clearly too large is refused."""
    if device.type != "cuda":
        return
    drafter, memory = drafter_bytes(settings, spec, drafter_buffers(settings.train, split)), Gpu.of(device).memory
    target = 0
    if split.role(0) == "both":
        layers = spec.feature_layout(settings.train.loss, torch.bfloat16).layers[-1] + 1
        target = weight_bytes(settings.target, layers, in_fp8=settings.target.precision == "fp8")
    if target + drafter.state + 0.7 * (drafter.row + drafter.blocks) > memory:
        beside = f", beside {target / GIB:.0f} for the target" if target else ""
        raise UserError(
            f"The drafter needs about {drafter.total / GIB:.0f} GiB{beside}, and this GPU has {memory / GIB:.0f}. "
            f"Its state takes {drafter.state / GIB:.0f}: lower drafter.mlp_size={spec.mlp_size} or drafter.layers, or "
            "set train.optimizer=normuon. For the rest, lower train.anchors_per_row or data.row_tokens."
            + (" Or store the hidden states first, with python -m dflash_ddp.capture." if target else "")
        )


def check_target_fits(settings: Settings, device: torch.device) -> None:
    if device.type == "cuda" and (needed := weight_bytes(settings.target)) > (memory := Gpu.of(device).memory):
        raise UserError(
            f"The weights of target.name={settings.target.name} take {needed / GIB:.0f} GiB on each of "
            f"target.gpus={settings.target.gpus} GPUs, which have {memory / GIB:.0f}. Raise target.gpus, or let vLLM "
            "run it: launch/vllm.sh starts the servers and sets features.url."
        )
