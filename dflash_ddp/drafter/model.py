"""The draft model. All kinds share these layers, and each adds its own modules. Parameter names are the export's.

Only the narrow key and value projections share a matmul. Splitting a wide product again costs the backward pass more
than the joint matmul saves.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core import ops
from dflash_ddp.core.ops import rms_norm, rotate
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.blocks import Mask, layer_masks
from dflash_ddp.drafter.projection import STD, Projection, project, project_reordered
from dflash_ddp.drafter.spec import DrafterSpec


@dataclass(frozen=True)
class DrafterInput:
    """The blocks to draft, and the context before them: a packed row in training, and one request when decoding."""

    features: Tensor  # [tokens, width]: the target's features for the context that no cache holds yet
    position: Tensor  # [tokens] int64: each of those tokens' position in its conversation
    anchor_token: Tensor  # [blocks] int64
    anchor: Tensor  # [blocks] int64: each anchor's index in the whole context
    start: Tensor  # [blocks] int64: the index at which the anchor's conversation starts
    slots: int  # how many slots each block has
    cached: int = 0  # how many context tokens come before `features`
    keys: Mapping[int | None, int] | None = None  # by window, how many of the last keys a layer holds; None is all


class Stages(Protocol):
    """How the parts of the forward pass run: compiled and cut apart in training, and with a KV cache when decoding."""

    sparse: bool  # whether attention is flex_attention with a block mask

    def context(self, drafter: "Drafter", features: Tensor) -> Tensor: ...

    def layer(
        self, layer: "Layer", slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor: ...

    def drafts(self, drafter: "Drafter", slots: Tensor) -> Tensor: ...


class Drafter(nn.Module):
    """The order in which modules are made here decides which random numbers each one starts from."""

    feature_scale: Tensor | None

    def __init__(self, spec: DrafterSpec, scales_features: bool = False, reads_out: bool = False) -> None:
        super().__init__()
        self.spec = spec
        # This fixed scale evens out the features' channels before `fc`. The export folds it into `fc`.
        self.register_buffer("feature_scale", torch.ones(spec.feature_size) if scales_features else None)
        self.fc = Projection(spec.feature_size, spec.hidden_size)
        self.hidden_norm = Norm(spec.hidden_size, spec.norm_eps)
        self.layers = nn.ModuleList(Layer(spec) for _ in spec.windows)
        self.norm = Norm(spec.hidden_size, spec.norm_eps)
        for name, head in spec.rules.new_heads(spec).items():
            self.register_module(name, head)
        for module in self.modules():
            if isinstance(module, Projection):
                nn.init.normal_(module.weight, std=STD)

        # train.feature_loss needs one readout for each layer. The readouts are never exported.
        self.readouts = nn.ModuleList()
        if reads_out:
            self.readouts.extend(Projection(spec.hidden_size, spec.hidden_size) for _ in spec.windows)
        for weight in self.readouts.parameters():
            nn.init.zeros_(weight)

        # Only another trainer's drafter has these three. They stay on the host, and are never trained or exported.
        self.own_embedding: Tensor | None = None  # [its vocabulary, hidden], which may lack the target's padding
        self.own_head: Tensor | None = None  # [vocabulary, hidden], with zeros for the tokens that it leaves out
        self.left_out: Tensor | None = None  # [vocabulary] bool: the tokens that it never drafts

    def forward(self, given: DrafterInput, vocabulary: Vocabulary, stages: Stages) -> Tensor:
        """Returns the LM head's input, [blocks, drafts, hidden]."""
        spec = self.spec
        # The context comes first, so that the GPU has work while the host makes the masks.
        context = stages.context(self, given.features)
        positions = (given.anchor - given.start)[:, None] + torch.arange(given.slots, device=given.anchor.device)
        table = rotary_table(positions.flatten(), spec)
        context_table = rotary_table(given.position, spec)
        context_tokens = given.cached + len(context)
        masks = layer_masks(spec, given.anchor, given.start, context_tokens, given.slots, stages.sparse, given.keys)
        tokens = F.pad(given.anchor_token[:, None], (0, given.slots - 1), value=spec.mask_token_id)
        slots = vocabulary.embed(tokens)
        for layer, mask in zip(self.layers, masks, strict=True):
            slots = stages.layer(cast(Layer, layer), slots, table, context, context_table, mask)
        return stages.drafts(self, slots)

    def context(self, features: Tensor) -> Tensor:
        """Turns the taps into the [tokens, hidden] that every layer reads. Columns after the taps are ignored."""
        taps = features[:, : self.spec.feature_size]
        if self.feature_scale is not None:
            taps = (taps * self.feature_scale).to(taps.dtype)
        return self.hidden_norm(project(taps, [self.fc])[0])

    def drafts(self, slots: Tensor) -> Tensor:
        """Turns the last layer's output into the LM head's input, [blocks, drafts, hidden]."""
        return self.norm(slots if self.spec.from_anchor else slots[:, 1:])


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)
        # Each of these runs one sublayer, between the convolutions that the drafter's kind has, if any.
        self.attention_conv = spec.rules.new_convolution(spec)
        self.mlp_conv = spec.rules.new_convolution(spec)

    def forward(self, slots: Tensor, table: Tensor, context: tuple[Tensor, Tensor], mask: Mask) -> Tensor:
        """`slots` is [blocks, block_size, hidden], and `context` is this layer's keys and values of the context."""

        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x.flatten(0, 1), table, context, mask).view_as(x)

        def feed_forward(x: Tensor) -> Tensor:
            return self.mlp(x.flatten(0, 1)).view_as(x)

        slots = slots + self.attention_conv(self.input_layernorm(slots), attend)
        return slots + self.mlp_conv(self.post_attention_layernorm(slots), feed_forward)


class Attention(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.head_size = spec.head_size
        self.q_proj = Projection(spec.hidden_size, spec.heads * spec.head_size, spec.attention_bias)
        self.k_proj = Projection(spec.hidden_size, spec.kv_heads * spec.head_size, spec.attention_bias)
        self.v_proj = Projection(spec.hidden_size, spec.kv_heads * spec.head_size, spec.attention_bias)
        self.o_proj = Projection(spec.heads * spec.head_size, spec.hidden_size, spec.attention_bias)
        self.q_norm = Norm(spec.head_size, spec.norm_eps)
        self.k_norm = Norm(spec.head_size, spec.norm_eps)

    def keys_values(self, context: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """The context's keys and values, each [tokens, kv_heads, head_size]. The slots use the same weights."""
        return self._split_keys_values(project(context, [self.k_proj, self.v_proj])[0], table)

    def forward(self, x: Tensor, table: Tensor, context: tuple[Tensor, Tensor], mask: Mask) -> Tensor:
        """`x` is [all blocks' slots, hidden], and `table` has their rotary angles."""
        context_key, context_value = context
        query, joined = project(x, [self.q_proj], [self.k_proj, self.v_proj])
        query = rotate(self.q_norm(query.unflatten(-1, (-1, self.head_size))), table)
        key, value = self._split_keys_values(joined, table)
        gap = x.new_zeros(mask.gap, *context_key.shape[1:])
        key = torch.cat([context_key, gap, key])
        value = torch.cat([context_value, gap, value])
        if isinstance(mask.visible, BlockMask):
            return self._sparse(query, key, value, mask.visible, mask.tiles)
        return self._dense(query, key, value, mask.visible)

    def _dense(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        if query.is_cuda:  # The GPU's fused kernel takes a mask or grouped-query attention, but not both.
            heads_in_group = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(heads_in_group, 1)
            value = value.repeat_interleave(heads_in_group, 1)
        output = F.scaled_dot_product_attention(*_by_head(query, key, value), visible, enable_gqa=not query.is_cuda)
        return project(output[0].transpose(0, 1).flatten(1), [self.o_proj])[0]

    def _sparse(self, query: Tensor, key: Tensor, value: Tensor, visible: BlockMask, tiles: Any) -> Tensor:
        """Runs flex_attention, with the heads that share their keys folded into neighbouring queries of one head.

        A tile then spans fewer anchors, and the backward kernel runs one long loop, not a short one for each head.
        """

        def regrouped(heads: Tensor) -> Tensor:  # [rows, heads * head_size] to [rows, group, kv_heads, head_size]
            return heads.unflatten(1, (key.shape[1], -1, self.head_size)).transpose(1, 2)

        folded = regrouped(query.flatten(1)).flatten(0, 1)
        output = flex_attention(*_by_head(folded, key, value), None, visible, kernel_options=tiles)
        # The heads keep their new order, and the weight is reordered to match, since it is the smaller copy.
        weight = regrouped(self.o_proj.weight).flatten(1)
        return project_reordered(output[0].transpose(0, 1).reshape(len(query), -1), self.o_proj, weight)

    def _split_keys_values(self, joined: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        key, value = joined.unflatten(-1, (-1, self.head_size)).chunk(2, 1)
        return rotate(self.k_norm(key), table), value


def _by_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns each from [tokens, heads, head_size] into [1, heads, tokens, head_size]."""
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None]


class MLP(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = Projection(spec.hidden_size, spec.mlp_size)
        self.up_proj = Projection(spec.hidden_size, spec.mlp_size)
        self.down_proj = Projection(spec.mlp_size, spec.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj], [self.up_proj])
        return project(F.silu(gate) * up, [self.down_proj])[0]


class Norm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def rotary_table(positions: Tensor, spec: DrafterSpec) -> Tensor:
    return ops.rotary_table(positions, spec.head_size, spec.rope_theta, spec.yarn, spec.llama3)


def parameter_count(spec: DrafterSpec, train: TrainSettings | None = None) -> int:
    """How many parameters the export has. With `train`, it counts all that such a run trains."""
    with torch.device("meta"):
        drafter = Drafter(spec, reads_out=bool(train and train.feature_loss))
    return sum(parameter.numel() for parameter in drafter.parameters())
