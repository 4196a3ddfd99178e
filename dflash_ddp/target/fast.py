"""The fast path: Llama, Granite, Qwen3, Qwen3-VL and Qwen3.5/3.6, as compiled graphs over rows of one shape.

A layer alternates between the graphs at the end of this file and the kernels of `kernels.py`. The graphs take their
weights as arguments, in the records of `fast_weights.py`, so all layers of one kind share a compiled graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.core.ops import rms_norm, rotate
from dflash_ddp.core.records import Row
from dflash_ddp.target import kernels
from dflash_ddp.target.checkpoint_files import quantization_of
from dflash_ddp.target.fast_weights import (
    AfterAttention,
    Attention,
    DeltaNet,
    Layer,
    Matrix,
    Mixture,
    Mlp,
    dequantized,
    layer_in_fp8,
    layer_weights,
)
from dflash_ddp.target.image_inputs import ImageInputs
from dflash_ddp.target.layer_check import Routing
from dflash_ddp.target.taps import LayerHook

HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text")
THREE_AXES = (*HYBRIDS, "qwen3_vl_text")  # These have positions of time, height and width, which differ in an image.
FAMILIES = ("llama", "granite", "granitemoe", "qwen3", "qwen3_moe", *THREE_AXES)
# Padding is read as conversations of this length. fla tunes its kernels once, on the first row that it sees. That row
# is mostly padding, which must therefore look like real work.
USUAL_LENGTH = 2048


@dataclass(frozen=True)
class FastPath:
    """How to run the fast path."""

    row_tokens: int
    precision: str = "bf16"
    compiled: bool = True


def why_not_fast(whole_config: Any, settings: Settings, device: torch.device) -> str | None:
    """Return the reason why this target must run transformers' own layers, or None if it can take the fast path."""
    config = whole_config.get_text_config()
    if not settings.target.fast:
        return "target.fast=false"
    if device.type != "cuda":
        return "the fast path needs a GPU"
    if not settings.compile.enabled:
        return "the fast path needs compile.enabled"
    if settings.target.gpus > 1:
        return "the fast path needs target.gpus=1"
    if config.model_type not in FAMILIES:
        return f"{config.model_type} has no fast path"
    if (
        any(getattr(config, name, None) for name in ("attention_bias", "mlp_bias", "sliding_window", "auto_map"))
        or getattr(config, "hidden_act", None) != "silu"
        or config.rope_parameters.get("rope_type") in ("longrope", "dynamic")
        or quantization_of(whole_config).get("quant_method", "fp8") != "fp8"
    ):
        return "the fast path takes no biases, windows, length-dependent rotary or packed weights"
    if config.model_type in HYBRIDS and not find_spec("fla"):
        return "the fast path needs pip install fla-core"
    return None


class Layout(NamedTuple):
    """Where the conversations lie in a padded row."""

    position: Tensor  # [row_tokens]
    table: Tensor  # [2, row_tokens, 1, pairs]: the rotary cosines and sines
    bounds: kernels.Bounds


class ConvState(NamedTuple):
    """What a DeltaNet's convolution needs in order to pass from one chunk to the next."""

    earlier: Tensor  # [lags - 1, channels]: its last inputs in the chunk before
    last: Tensor  # [lags - 1] int64: the indices of its last inputs in this chunk


# It takes a convolution's inputs [tokens, channels], some of the channels, and a lag. For each token, it returns the
# input that lies so many tokens earlier.
Lagged = Callable[[Tensor, slice, int], Tensor]


class FastLayers:
    """The target's layers on the fast path. They move out of `decoder`, which keeps its embedding and norm."""

    def __init__(self, decoder: Any, taps: Sequence[int], path: FastPath) -> None:
        self.decoder = decoder
        self.taps = list(taps)
        self.config = decoder.config
        self.hybrid = self.config.model_type in HYBRIDS
        self.dtype = decoder.get_input_embeddings().weight.dtype
        self.layers: list[Layer] = []
        while decoder.layers:  # Each layer is freed before the next is copied, so the weights are never held twice.
            self.layers.append(layer_weights(decoder.layers.pop(0), self.config, self.hybrid))
        self._carried: dict[int, tuple[Tensor, Tensor]] = {}  # What each layer passes from one chunk to the next.
        self.configure(path)

    def configure(self, path: FastPath) -> None:
        """Change the row length, the precision and whether to compile. There is no way back from FP8."""
        self.path = path
        if path.precision == "fp8":
            for index, layer in enumerate(self.layers):
                self.layers[index] = layer_in_fp8(layer, self.dtype)
        self._before_attention = graph(before_attention, path.compiled)
        self._before_delta_rule = graph(before_delta_rule, path.compiled)
        self._after_attention = graph(after_attention, path.compiled)
        self._after_experts = graph(after_experts, path.compiled)
        self._cast = graph(partial(fp8.cast, by_row=True), path.compiled)
        self._dequantized = graph(dequantized, path.compiled)

    def features(
        self, row: Row, out: Tensor, after_layer: LayerHook | None = None, images: ImageInputs | None = None
    ) -> None:
        """Fill the first `row.tokens` of `out`. A row that is shorter than the compiled shape is padded to it."""
        layout = self._layout(row, out.device, images and images.rope_position)
        token_ids = F.pad((images or row).token_ids[: row.tokens], (0, self.path.row_tokens - row.tokens))
        x = self.decoder.get_input_embeddings()(to_device(token_ids, out.device)[None])[0]
        if images:
            places = images.places()
            x.index_copy_(0, places, images.embeddings)
        x = _scaled(x, getattr(self.decoder, "embedding_multiplier", 1.0))
        columns = dict(zip(self.taps, out[: row.tokens].chunk(len(self.taps), 1), strict=True))
        for index, (_, rest) in enumerate(self.layers):
            x = self._after_attention(x, *self._attend(index, row, x, layout), rest, self.config.rms_norm_eps)
            if isinstance(rest.mlp, Mixture):  # Here the graph has returned the experts' inputs too.
                x = self._run_experts(rest, *x)
            if images and index < len(images.after_layers):
                x.index_add_(0, places, images.after_layers[index])
            if after_layer:
                after_layer(index, x[: row.tokens])
            if index in columns:
                is_last = index == self.config.num_hidden_layers - 1
                columns[index].copy_((self.decoder.norm(x) if is_last else x)[: row.tokens])

    @torch.no_grad()
    def mixture_alone(self, index: int, stream: Tensor, given: Routing) -> tuple[Routing, Tensor]:
        """Return one layer's own routing of `stream`, and its experts' output under the `given` routing.

        This serves the self-check. It runs the same graphs as `features`, with attention adding nothing to the stream.
        """
        rest = self.layers[index].rest
        row = Row.pack([], self.path.row_tokens)
        tokens = len(stream)
        repeated = torch.arange(self.path.row_tokens, device=stream.device) % tokens  # It fills the compiled shape.
        x = stream[repeated]
        given_chosen = given.chosen[repeated].int()
        given_weights = given.weights[repeated].float()
        output, gate = self._attend(index, row, x, self._layout(row, x.device))
        x, normed, chosen, weights = self._after_attention(x, output.zero_(), gate, rest, self.config.rms_norm_eps)
        added = self._run_experts(rest, x.zero_(), normed, given_chosen, given_weights)[:tokens]
        return Routing(chosen[:tokens], weights[:tokens]), added.float() / rest.residual_scale

    def _layout(self, row: Row, device: torch.device, rope_position: Any = None) -> Layout:
        tokens = self.path.row_tokens
        padding_lengths = [min(USUAL_LENGTH, tokens - start) for start in range(row.tokens, tokens, USUAL_LENGTH)]
        padding_positions = [torch.arange(length) for length in padding_lengths]
        position = to_device(torch.cat([row.position[: row.tokens], *padding_positions]), device)
        for_rope = position.expand(3, 1, -1) if self.config.model_type in THREE_AXES else position[None]
        if rope_position is not None:
            for_rope = to_device(F.pad(rope_position, (0, tokens - row.tokens))[:, None], device)
        # transformers reads only the dtype and device of its first argument.
        in_float32 = torch.empty(1, dtype=torch.float32, device=device)
        cos_and_sin = self.decoder.rotary_emb(in_float32, for_rope)
        table = rope_table(*(each[0] for each in cos_and_sin))
        return Layout(position, table, kernels.Bounds.of([*row.lengths, *padding_lengths], device))

    def _attend(self, index: int, row: Row, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
        """Return the output of a layer's attention, and the gate for that output if the layer has one."""
        weights = self.layers[index].attention
        if isinstance(weights, DeltaNet):
            return self._delta_rule(index, weights, row, x, layout)
        return self._softmax_attention(index, weights, row, x, layout)

    def _softmax_attention(
        self, index: int, w: Attention, row: Row, x: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        """Between chunks, this carries the keys and values."""
        query, key, value, gate = self._before_attention(x, layout.table, w, self.config.rms_norm_eps)
        if row.start:
            key, value = map(torch.cat, zip(self._carried.pop(index), (key, value), strict=True))
        if row.goes_on:
            end = row.start + row.tokens
            # The values may be a view of the whole QKV projection, which a copy lets go of.
            self._carried[index] = key[:end], value[:end].contiguous()
        return kernels.attention([query, key, value], layout.bounds), gate

    def _delta_rule(self, index: int, w: DeltaNet, row: Row, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Between chunks, this carries the convolution's last inputs and the recurrent state."""
        eps = self.config.rms_norm_eps
        if row.whole is None:
            *inputs, gate, _ = self._before_delta_rule(x, layout.position, w, eps)
            output, _ = kernels.delta_rule(inputs, layout.bounds)
            return output, gate
        if row.start:
            earlier, state = self._carried.pop(index)
        else:
            _, key_size = w.keys
            value_heads, value_size = w.values
            earlier = x.new_zeros(w.conv[1:].shape)
            state = w.conv.new_zeros(value_heads, key_size, value_size)
        last = torch.arange(row.tokens - len(earlier), row.tokens, device=x.device).clamp_min(0)
        *inputs, gate, earlier = self._before_delta_rule(x, layout.position, w, eps, ConvState(earlier, last))
        output, states = kernels.delta_rule(inputs, layout.bounds, state, keep_states=True)
        if row.goes_on:
            self._carried[index] = earlier, states[0].clone()
        return output, gate

    def _run_experts(self, rest: Any, x: Tensor, normed: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        def for_kernel(stack: Matrix) -> Any:
            return self._dequantized(stack, self.dtype) if isinstance(stack, fp8.Tiled) else stack

        w: Mixture = rest.mlp
        routes = kernels.routes(chosen, len(w.router))
        inner = kernels.grouped_matmul(normed, for_kernel(w.gate_up), routes, gated=True)
        if isinstance(w.down, fp8.Scaled):
            inner = self._cast(inner)
        outputs = kernels.grouped_matmul(inner, for_kernel(w.down), routes, gated=False)
        return self._after_experts(x, outputs, weights, rest.residual_scale)


# The graphs. In each of them, `x` is the residual stream, [row_tokens, hidden].


def rope_table(cos: Tensor, sin: Tensor) -> Tensor:
    """Return the table for `before_attention`. transformers' [tokens, size] hold their values twice, side by side."""
    return torch.stack([each[:, None].chunk(2, -1)[0] for each in (cos, sin)])


def before_attention(x: Tensor, table: Tensor, w: Attention, eps: float) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Return the queries, keys and values, and the gate for attention's output if there is one."""
    heads = _linear(rms_norm(x, w.norm, eps), w.qkv).unflatten(1, (-1, w.head_size))
    query, key, value = heads.split([heads.shape[1] - 2 * w.kv_heads, w.kv_heads, w.kv_heads], 1)
    gate = None
    if w.gated:
        query, gate = query[:, ::2], query[:, 1::2]
    if w.q_norm is not None and w.k_norm is not None:
        query = rms_norm(query, w.q_norm, eps)
        key = rms_norm(key, w.k_norm, eps)
    return _scaled(rotate(query, table), w.query_scale), rotate(key, table), value, gate


def before_delta_rule(
    x: Tensor, position: Tensor, w: DeltaNet, eps: float, conv_state: ConvState | None = None
) -> tuple[Any, ...]:
    """Return the kernel's five inputs, the gate for its output, and the next chunk's `ConvState.earlier`."""
    *inputs, gate, projected = delta_rule_inputs(x, w, eps, lagged_in_row(position, conv_state))
    return *inputs, gate, None if conv_state is None else projected[conv_state.last]


def lagged_in_row(position: Tensor, conv_state: ConvState | None = None) -> Lagged:
    """The convolution of a packed row reads the row's earlier tokens, but none from before a conversation's start."""

    def lagged(projected: Tensor, channels: slice, lag: int) -> Tensor:
        earlier = F.pad(projected[:-lag, channels], (0, 0, lag, 0))
        if conv_state is not None:
            earlier = earlier + F.pad(conv_state.earlier[-lag:, channels], (0, 0, 0, len(projected) - lag))
        return torch.where(position[:, None] >= lag, earlier, 0)

    return lagged


def delta_rule_inputs(x: Tensor, w: DeltaNet, eps: float, lagged: Lagged) -> tuple[Tensor, ...]:
    """Return the kernel's five inputs, the gate for its output, and the inputs of the convolution."""
    normed = rms_norm(x, w.norm, eps)
    projected = _linear(normed, w.qkv)
    a, b = (normed @ w.ab.T).chunk(2, 1)
    key_channels = w.keys[0] * w.keys[1]

    def convolved(start: int, end: int, heads: tuple[int, int]) -> Tensor:
        total = projected[:, start:end] * w.conv[0, start:end]
        for lag in range(1, len(w.conv)):
            total = total + lagged(projected, slice(start, end), lag) * w.conv[lag, start:end]
        return F.silu(total).unflatten(1, heads)

    query = convolved(0, key_channels, w.keys)
    key = convolved(key_channels, 2 * key_channels, w.keys)
    query = _unit_length(query).to(x.dtype)
    key = _unit_length(key).to(x.dtype)
    value = convolved(2 * key_channels, w.conv.shape[1], w.values).to(x.dtype)
    log_decay = w.decay * F.softplus(a.float() + w.decay_bias)
    gate = _linear(normed, w.gate).unflatten(1, w.values)
    return query, key, value, log_decay, b.sigmoid(), gate, projected


def after_attention(x: Tensor, output: Tensor, gate: Tensor | None, w: AfterAttention, eps: float) -> Any:
    """Finish a dense layer, and return the new residual stream.

    For a mixture, return the stream so far, the experts' input, each token's chosen experts, and their weights.
    """
    if gate is not None and w.output_norm is None:
        output = output * gate.sigmoid()
    elif gate is not None and w.output_norm is not None:
        output = rms_norm(output, w.output_norm, eps) * F.silu(gate)
    x = x + _scaled(_linear(output.flatten(1), w.out), w.residual_scale)
    normed = rms_norm(x, w.norm, eps)
    mlp = w.mlp
    if isinstance(mlp, Mlp):
        return x + _scaled(_swiglu(normed, mlp), w.residual_scale)
    if mlp.shared is not None and mlp.shared_gate is not None:
        shared_output = _swiglu(normed, mlp.shared)
        shared_weight = (normed.float() * mlp.shared_gate).sum(1, True).sigmoid().to(x.dtype)
        x = x + shared_output * shared_weight
    weights, chosen = _top_k((normed @ mlp.router.T).float().softmax(1), mlp.active)
    experts_input = _input_for(normed, mlp.gate_up)
    if mlp.renormalized:
        weights = weights / weights.sum(1, True)
    return x, experts_input, chosen, weights


def after_experts(x: Tensor, outputs: Tensor, weights: Tensor, residual_scale: float) -> Tensor:
    """Add the weighted sum of the experts' `outputs`, [tokens * active experts, hidden], to the residual stream."""
    by_choice = outputs.unflatten(0, weights.shape).unbind(1)
    weights = _scaled(weights, residual_scale)
    return (x + sum(output * weights[:, choice, None] for choice, output in enumerate(by_choice))).to(x.dtype)


def _linear(x: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight, fp8.Scaled):
        return fp8.matmul(_input_for(x, weight), weight, x.dtype)
    return x @ dequantized(weight, x.dtype).T


def _input_for(x: Tensor, weight: Matrix) -> Any:
    """Cast the input of an FP8 matrix. Each token has its own scale, since real streams have a few huge entries."""
    return fp8.cast(x, by_row=True) if isinstance(weight, fp8.Scaled) else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    """Only Granite has such factors, and other families' graphs should not hold a multiplication by one."""
    return x if factor == 1 else x * factor


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, True) + 1e-6)


def _swiglu(normed: Tensor, w: Mlp) -> Tensor:
    gate, up = _linear(normed, w.gate_up).chunk(2, 1)
    return _linear(F.silu(gate) * up, w.down)


def _top_k(probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Take one maximum after another. Unlike torch.topk, this compiles into the softmax's kernel."""
    experts = torch.arange(probabilities.shape[1], device=probabilities.device)
    values = []
    indices = []
    for _ in range(count):
        best = probabilities.max(1)
        values.append(best.values)
        indices.append(best.indices)
        probabilities = torch.where(experts == best.indices[:, None], -1, probabilities)
    return torch.stack(values, 1), torch.stack(indices, 1).int()
