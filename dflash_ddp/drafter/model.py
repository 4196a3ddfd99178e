"""The drafter. Parameter names are those of the export. The three kinds are this one model, with parts left out.

Only the narrow key and value projections are joined: splitting a wide product again costs the backward pass more than
the joint matmul saves.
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
from dflash_ddp.drafter.dflash2 import Convolution, Selector
from dflash_ddp.drafter.dspark import ConfidenceHead, MarkovHead
from dflash_ddp.drafter.mask import Mask, layer_masks
from dflash_ddp.drafter.projection import STD, Projection, linear, project, with_bias
from dflash_ddp.drafter.spec import DrafterSpec


def rotary_table(positions: Tensor, spec: DrafterSpec) -> Tensor:
    return ops.rotary_table(positions, spec.head_size, spec.rope_theta, spec.yarn, spec.llama3)


class Norm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def _by_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None]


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
        """Each [tokens, kv_heads, head_size]. Context and slots go through the same weights."""
        return self._split(project(context, [self.k_proj, self.v_proj])[0], table)

    def forward(self, x: Tensor, table: Tensor, context: tuple[Tensor, Tensor], mask: Mask) -> Tensor:
        query, joined = project(x, [self.q_proj], [self.k_proj, self.v_proj])
        query = rotate(self.q_norm(query.unflatten(-1, (-1, self.head_size))), table)
        key, value = self._split(joined, table)
        gap = x.new_zeros(mask.gap, *context[0].shape[1:])
        key, value = torch.cat([context[0], gap, key]), torch.cat([context[1], gap, value])
        if isinstance(mask.visible, BlockMask):
            return self._sparse(query, key, value, mask.visible, mask.tiles)
        if x.is_cuda:  # There the fused kernel takes a mask or shared keys, but not both.
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        output = F.scaled_dot_product_attention(*_by_head(query, key, value), mask.visible, enable_gqa=not x.is_cuda)
        return project(output[0].transpose(0, 1).flatten(1), [self.o_proj])[0]

    def _sparse(self, query: Tensor, key: Tensor, value: Tensor, visible: BlockMask, tiles: Any) -> Tensor:
        """Heads that share their keys become neighbouring queries of one head.

        A tile then spans fewer anchors, and the backward kernel runs one long loop, not a short one for each head.
        """

        def regrouped(heads: Tensor) -> Tensor:  # [rows, heads * head_size] to [rows, group, kv_heads, head_size]
            return heads.unflatten(1, (key.shape[1], -1, self.head_size)).transpose(1, 2)

        folded = regrouped(query.flatten(1)).flatten(0, 1)
        output = flex_attention(*_by_head(folded, key, value), None, visible, kernel_options=tiles)
        # The heads keep their new order, and the weight takes it too: that is the smaller copy.
        weight = regrouped(self.o_proj.weight).flatten(1)
        product = linear(output[0].transpose(0, 1).reshape(len(query), -1), weight, self.o_proj.in_fp8)
        return with_bias(product, [self.o_proj])

    def _split(self, joined: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        key, value = joined.unflatten(-1, (-1, self.head_size)).chunk(2, 1)
        return rotate(self.k_norm(key), table), value


class MLP(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = Projection(spec.hidden_size, spec.mlp_size)
        self.up_proj = Projection(spec.hidden_size, spec.mlp_size)
        self.down_proj = Projection(spec.mlp_size, spec.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj], [self.up_proj])
        return project(F.silu(gate) * up, [self.down_proj])[0]


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)
        self.attention_conv = Convolution(spec) if spec.kind == "dflash2" else None
        self.mlp_conv = Convolution(spec) if spec.kind == "dflash2" else None

    def forward(self, slots: Tensor, table: Tensor, context: tuple[Tensor, Tensor], mask: Mask) -> Tensor:
        """`slots` is [blocks, block_size, hidden]; `context` is this layer's keys and values of the context."""

        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x.flatten(0, 1), table, context, mask).view_as(x)

        def feed_forward(x: Tensor) -> Tensor:
            return self.mlp(x.flatten(0, 1)).view_as(x)

        for norm, sublayer, convolution in (
            (self.input_layernorm, attend, self.attention_conv),
            (self.post_attention_layernorm, feed_forward, self.mlp_conv),
        ):
            slots = slots + (sublayer(norm(slots)) if convolution is None else convolution(norm(slots), sublayer))
        return slots


@dataclass(frozen=True)
class DrafterInput:
    """Blocks to draft, and the context before them: a packed row in training, one request when decoding."""

    features: Tensor  # [tokens, width], of the context that no cache holds yet
    position: Tensor  # [tokens] int64, in their conversations
    anchor_token: Tensor  # [blocks] int64
    anchor: Tensor  # [blocks] int64: each anchor's index in the whole context
    start: Tensor  # [blocks] int64: where its conversation starts there
    slots: int  # in each block
    cached: int = 0  # context tokens before `features`
    keys: Mapping[int | None, int] | None = None  # by window: that a layer has of the context's end, if not all


class Stages(Protocol):
    """How the parts of the forward pass run: compiled and cut apart in training, with a KV cache when decoding."""

    sparse: bool  # whether attention is flex_attention with a block mask

    def context(self, drafter: "Drafter", features: Tensor) -> Tensor: ...

    def layer(
        self, layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor: ...

    def drafts(self, drafter: "Drafter", slots: Tensor) -> Tensor: ...


class Drafter(nn.Module):
    feature_scale: Tensor | None

    def __init__(self, spec: DrafterSpec, scales_features: bool = False, reads_out: bool = False) -> None:
        super().__init__()
        self.spec = spec
        # Fixed, and evens out the channels before `fc`, which takes it over in the export.
        self.register_buffer("feature_scale", torch.ones(spec.feature_size) if scales_features else None)
        self.fc = Projection(spec.feature_size, spec.hidden_size)
        self.hidden_norm = Norm(spec.hidden_size, spec.norm_eps)
        self.layers = nn.ModuleList(Layer(spec) for _ in spec.windows)
        self.norm = Norm(spec.hidden_size, spec.norm_eps)
        self.candidate_selector = Selector(spec) if spec.kind == "dflash2" else None
        self.markov_head = MarkovHead(spec) if spec.kind == "dspark" and spec.rank else None
        self.confidence_head = ConfidenceHead(spec) if spec.confidence_inputs else None
        # Only another trainer's drafter has these. They stay on the host, and are never trained or exported.
        self.own_embedding: Tensor | None = None  # [its vocabulary, hidden], which may lack the target's padding
        self.own_head: Tensor | None = None  # [vocabulary, hidden], with zeros for the tokens that it leaves out
        self.left_out: Tensor | None = None  # [vocabulary] bool: the tokens that it never drafts
        for module in self.modules():
            if isinstance(module, Projection):
                nn.init.normal_(module.weight, std=STD)
        # Only train.feature_loss has these, one for each layer. They are never exported.
        self.readouts = nn.ModuleList(Projection(spec.hidden_size, spec.hidden_size) for _ in spec.windows if reads_out)
        for readout in self.readouts.parameters():
            nn.init.zeros_(readout)

    def forward(self, given: DrafterInput, vocabulary: Vocabulary, stages: Stages) -> Tensor:
        """The head's input, [blocks, drafts, hidden]."""
        spec, anchor, start = self.spec, given.anchor, given.start
        context = stages.context(self, given.features)  # First, so that the GPU works while the host makes the masks.
        positions = (anchor - start)[:, None] + torch.arange(given.slots, device=anchor.device)
        table, context_table = rotary_table(positions.flatten(), spec), rotary_table(given.position, spec)
        masks = layer_masks(spec, anchor, start, given.cached + len(context), given.slots, stages.sparse, given.keys)
        tokens = F.pad(given.anchor_token[:, None], (0, given.slots - 1), value=spec.mask_token_id)
        slots = vocabulary.embed(tokens)
        for layer, mask in zip(self.layers, masks, strict=True):
            slots = stages.layer(cast(Layer, layer), slots, table, context, context_table, mask)
        return stages.drafts(self, slots)

    def context(self, features: Tensor) -> Tensor:
        """[tokens, taps * hidden] to the [tokens, hidden] that every layer reads. Further columns are not for it."""
        taps = features[:, : self.spec.feature_size]
        if self.feature_scale is not None:
            taps = (taps * self.feature_scale).to(taps.dtype)
        return self.hidden_norm(project(taps, [self.fc])[0])

    def drafts(self, slots: Tensor) -> Tensor:
        """The last layer's output to the head's input, [blocks, drafts, hidden]."""
        return self.norm(slots if self.spec.from_anchor else slots[:, 1:])


def parameter_count(spec: DrafterSpec, train: TrainSettings | None = None) -> int:
    """Of the export; or with `train`, all that such a run trains."""
    with torch.device("meta"):
        drafter = Drafter(spec, reads_out=bool(train and train.feature_loss))
    return sum(parameter.numel() for parameter in drafter.parameters())
