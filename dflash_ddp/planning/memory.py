"""What a rank needs of its GPU, from shapes alone: enough memory, and FP8 arithmetic if the settings ask for it.

recipe=auto sizes its rows and anchors by these estimates, and a run refuses what its GPU clearly cannot do.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import GIB, NO_FP8, Gpu, why_fp8_is_miscompiled
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.fp8 import ALIGNMENT
from dflash_ddp.core.pretrained import TargetFacts, facts_of, load_config
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.drafter.stages import reach
from dflash_ddp.features.transport import drafter_buffers
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.loading import weight_bytes

CUDA_CONTEXT = GIB  # the memory of CUDA itself and of the links
COMMUNICATOR = 0.25 * GIB  # NCCL's buffers for one process group. This is an assumption.
SURE_FIT = 0.9  # An estimate up to this share of a GPU leaves room for its error, and for the target's activations.
# The anchors and the row are never halved to less than these.
FEWEST_SLOTS = 1024
SHORTEST_ROW = 2048

_parameter_counts: dict[tuple[str, bool], int] = {}


class DrafterBytes(NamedTuple):
    """The parts of a drafter rank's peak. Their factors were fitted to the peaks in docs/benchmarks.md."""

    weights: float  # the float32 weights and their gradients
    optimizer: float
    casts: float  # the weights again, in the precision of the matmuls
    vocabulary: float  # the target's embedding and head
    buffers: float  # rows of hidden states
    context: float  # activations of the row's tokens
    activations: float  # what the layers keep of each slot for the backward pass
    scratch: float  # the logits of one chunk, or one MLP's gradients
    history: float  # what a long conversation adds

    @property
    def state(self) -> float:
        """The part that depends only on the model."""
        return self.weights + self.optimizer + self.casts + self.vocabulary

    @property
    def row(self) -> float:
        """The part that grows with data.row_tokens."""
        return self.buffers + self.context

    @property
    def blocks(self) -> float:
        """The part that grows with train.anchors_per_row."""
        return self.activations + self.scratch

    @property
    def total(self) -> float:
        return self.state + self.row + self.blocks + self.history


def drafter_bytes(settings: Settings, spec: DrafterSpec, buffers: int, drafters: int = 1) -> DrafterBytes:
    """Estimates the peak of one of `drafters` drafter ranks, which holds `buffers` rows of hidden states."""
    train = settings.train
    tokens = settings.data.row_tokens
    slots = train.anchors_per_row * spec.block_size
    layers = len(spec.windows)
    hidden = spec.hidden_size
    query = spec.heads * spec.head_size
    key_value = 2 * spec.kv_heads * spec.head_size
    parameters = trained_parameters(spec, train)
    in_fp8 = train.precision == "fp8"

    casts = parameters * (1 if in_fp8 else 4)
    casts += 5 * len(spec.target_layer_ids) * hidden**2  # The taps' projection is scaled and cast as a whole.
    kept_width = 2 * spec.mlp_size + 3 * query + 2 * key_value + spec.rules.kept_activations * hidden
    if train.feature_loss:
        kept_width += hidden  # That loss's gradient waits for the layer's backward pass.
    activations = 2 * slots * layers * kept_width
    logits = 6 * spec.vocab_size * min(4096, max(512, slots / 8))
    scratch = max(logits, 6 * slots * spec.mlp_size)
    projected_taps = 28 * tokens * hidden
    # A chunk's context and its blocks go backward at different times, so the history has the room of the smaller.
    history = max(0, history_bytes(settings, spec) - min(projected_taps, activations + scratch))
    return DrafterBytes(
        weights=8 * parameters,
        optimizer=optimizer_bytes(settings, spec, drafters),
        casts=casts,
        vocabulary=spec.vocab_size * hidden * (6 if in_fp8 else 4),
        buffers=2 * buffers * tokens * _feature_width(settings, spec),
        context=projected_taps + 4 * tokens * layers * key_value,
        activations=activations,
        scratch=scratch,
        history=history,
    )


def trained_parameters(spec: DrafterSpec, train: TrainSettings) -> int:
    """Returns `parameter_count`, which is remembered because it builds a model and so takes most of auto's time."""
    key = repr(spec), bool(train.feature_loss)
    if key not in _parameter_counts:
        _parameter_counts[key] = parameter_count(spec, train)
    return _parameter_counts[key]


def optimizer_shards(settings: Settings, drafters: int) -> int:
    return drafters if settings.topology.shard_optimizer else 1


def optimizer_bytes(settings: Settings, spec: DrafterSpec, drafters: int = 1) -> float:
    """The optimizer's state on one of that many drafter ranks."""
    bytes_per_parameter = 8 if settings.train.optimizer == "adamw" else 4
    return trained_parameters(spec, settings.train) * bytes_per_parameter / optimizer_shards(settings, drafters)


def history_bytes(settings: Settings, spec: DrafterSpec) -> float:
    """What a drafter rank holds of the earlier chunks of the longest conversation."""
    data = settings.data
    if not data.in_chunks:
        return 0
    held = []  # tokens, for each layer
    for window in spec.windows:
        earlier_chunks = math.ceil(reach(spec, window, data.row_tokens, data.max_length) / data.row_tokens)
        held.append((1 + earlier_chunks) * data.row_tokens)
    key_value = 2 * spec.kv_heads * spec.head_size
    features = (max(held) - data.row_tokens) * _feature_width(settings, spec)
    keys_and_values = 3 * sum(held) * key_value  # They also have their gradients, and a copy that joins the chunks.
    in_backward = 2 * max(held) * key_value  # One layer at a time has two more copies.
    return 2 * (features + keys_and_values + in_backward)


def cache_bytes(settings: Settings, config: Any) -> float:
    """A target rank's KV cache for the longest conversation. It needs one only if that comes in chunks."""
    if not settings.data.in_chunks:
        return 0
    facts = facts_of(config)
    text_config = config.get_text_config()
    tokens = settings.data.max_length
    window = min(tokens, getattr(text_config, "sliding_window", None) or tokens)
    layer_types = getattr(text_config, "layer_types", None) or ["sliding_attention"] * facts.layers
    held_by_type = {"linear_attention": 0, "sliding_attention": window}
    held = sum(held_by_type.get(layer_type, tokens) for layer_type in layer_types)
    return held * 4 * math.ceil(facts.kv_heads / settings.target.gpus) * facts.head_size


def _feature_width(settings: Settings, spec: DrafterSpec) -> int:
    return spec.feature_layout(settings.train.loss, torch.bfloat16).width


def fitted_sizes(settings: Settings, stated: Collection[str], spec: DrafterSpec, gpu: Gpu) -> dict[str, Any]:
    """Halves the anchors or the row, whichever takes more memory, until a drafter rank fits with room to spare.

    Returns the changed values by dotted key. They are the same for any split, and include no `stated` key.
    """
    values: dict[str, Any] = {}
    while True:
        current = settings.with_values(values)
        needed = drafter_bytes(current, spec, drafter_buffers(current.train, Split(2, 1)))
        if needed.total + CUDA_CONTEXT <= 0.97 * gpu.memory:
            return values
        anchors = current.train.anchors_per_row // 2
        tokens = current.data.row_tokens // 2
        can_halve_anchors = "train.anchors_per_row" not in stated and anchors * spec.block_size >= FEWEST_SLOTS
        can_halve_row = "data.row_tokens" not in stated and tokens >= SHORTEST_ROW
        if can_halve_anchors and (needed.blocks >= needed.row or not can_halve_row):
            values["train.anchors_per_row"] = anchors
        elif can_halve_row:
            values["data.row_tokens"] = tokens
            if "data.max_length" not in stated and not settings.data.in_chunks:
                values["data.max_length"] = min(tokens, current.data.max_length)
        else:
            return values


def check_drafter_fits(settings: Settings, spec: DrafterSpec, split: Split, device: torch.device) -> None:
    """Refuses a drafter only if it is clearly too large, since the estimate may be too high."""
    if device.type != "cuda":
        return
    drafter = drafter_bytes(settings, spec, drafter_buffers(settings.train, split), split.drafters)
    memory = Gpu.of(device).memory
    target = _tapped_target_bytes(settings, spec) if split.has_both_roles else 0
    if target + drafter.state + 0.7 * (drafter.total - drafter.state) <= memory:
        return
    beside = f", beside {target / GIB:.0f} for the target" if target else ""
    message = (
        f"The drafter needs about {drafter.total / GIB:.0f} GiB{beside}, and this GPU has {memory / GIB:.0f}. "
        f"The drafter's weights and optimizer take {drafter.state / GIB:.0f} GiB: lower drafter.mlp_size="
        f"{spec.mlp_size} or drafter.layers, or set train.optimizer=normuon. To shrink the rest, lower "
        "train.anchors_per_row or data.row_tokens."
    )
    if drafter.history > GIB:
        message += f" Long conversations take {drafter.history / GIB:.0f} GiB: lower data.max_length."
    if target:
        message += " You can also store the hidden states first, with python -m dflash_ddp.capture."
    raise UserError(message)


def both_roles_fit(settings: Settings, spec: DrafterSpec, world: int, memory: float) -> bool:
    """Whether every one of that many GPUs surely has room for the target beside its part of the drafter."""
    split = Split(world, world)
    train = replace(settings.train, rows_per_step=max(settings.train.rows_per_step, world))
    drafter = drafter_bytes(settings, spec, drafter_buffers(train, split), world)
    target = _tapped_target_bytes(settings, spec) + cache_bytes(settings, load_config(settings.target))
    return target + drafter.total + CUDA_CONTEXT + COMMUNICATOR <= SURE_FIT * memory


def _tapped_target_bytes(settings: Settings, spec: DrafterSpec) -> int:
    """The target's weights, up to the last layer that training needs."""
    layers = spec.feature_layout(settings.train.loss, torch.bfloat16).layers[-1] + 1
    return weight_bytes(settings.target, layers, in_fp8=settings.target.precision == "fp8")


def check_target_fits(settings: Settings, device: torch.device) -> None:
    if device.type != "cuda":
        return
    weights = weight_bytes(settings.target)
    memory = Gpu.of(device).memory
    if weights > memory:
        raise UserError(
            f"The weights of target.name={settings.target.name} take {weights / GIB:.0f} GiB on each of "
            f"target.gpus={settings.target.gpus} GPUs, and a GPU has {memory / GIB:.0f}. Raise target.gpus, or let "
            "vLLM run the target: launch/vllm.sh starts the servers and sets features.url."
        )
    cache = cache_bytes(settings, load_config(settings.target))
    if not cache:
        return
    weights = weight_bytes(settings.target, in_fp8=settings.target.precision == "fp8")
    if weights + cache > memory:
        raise UserError(
            f"The target's KV cache takes {cache / GIB:.0f} GiB for data.max_length={settings.data.max_length}, "
            f"beside {weights / GIB:.0f} GiB of weights, and this GPU has {memory / GIB:.0f}. Lower data.max_length, "
            "or raise target.gpus."
        )


def check_precision(settings: Settings, spec: DrafterSpec, device: torch.device, roles: Sequence[str] = ()) -> None:
    """Refuses FP8 where it cannot run. `roles` may name the sections to check, which are "target" and "train"."""
    if device.type != "cuda":
        return
    if not roles:
        roles = ["train"] if settings.features.external else ["target", "train"]
    for section in roles:
        if getattr(settings, section).precision != "fp8":
            continue
        reason = why_not_fp8(spec, Gpu.of(device))
        if not reason and section == "target":
            reason = why_not_fast(load_config(settings.target), settings, device)
        if reason:
            raise UserError(f"{section}.precision=fp8 is not possible: {reason}. Set {section}.precision=bf16.")


def why_not_fp8(sizes: DrafterSpec | TargetFacts, gpu: Gpu) -> str | None:
    if not gpu.has_fp8:
        return NO_FP8
    if any(size % ALIGNMENT for size in (sizes.hidden_size, sizes.mlp_size, sizes.vocab_size)):
        return f"the target's width, MLP and vocabulary must be multiples of {ALIGNMENT}"
    return why_fp8_is_miscompiled(gpu.capability)
