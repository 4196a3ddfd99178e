"""The fast path: Llama, Granite, Qwen3 and Qwen3.5/3.6, dense or mixtures, as compiled graphs over rows of one shape.

A layer is the graphs of `layer_graphs`, with the `kernels` between them. The self-check holds the result to
transformers' own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core import fp8
from dflash_ddp.core.devices import to_device
from dflash_ddp.core.ops import graph
from dflash_ddp.core.row import Row
from dflash_ddp.target import kernels, layer_graphs
from dflash_ddp.target.layer_graphs import Attention, DeltaNet, Matrix, Mixture, Mlp, Rest, Seam
from dflash_ddp.target.mixture_check import Routing, mlp_of, router_of
from dflash_ddp.target.published_fp8 import as_stored
from dflash_ddp.target.quantized import quantization_of

HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text")
FAMILIES = ("llama", "granite", "granitemoe", "qwen3", "qwen3_moe", *HYBRIDS)
# fla tunes its kernels once, on the first row it sees. That one is mostly padding, which must look like real work.
USUAL_LENGTH = 2048


@dataclass(frozen=True)
class FastPath:
    row_tokens: int
    precision: str = "bf16"
    compiled: bool = True


class Layout(NamedTuple):
    """Where the conversations lie in a padded row."""

    position: Tensor  # [row_tokens]
    table: Tensor  # [2, row_tokens, 1, pairs]: the rotary cosines and sines
    bounds: kernels.Bounds


def why_not_fast(whole_config: Any, settings: Settings, device: torch.device) -> str | None:
    config = whole_config.get_text_config()
    reasons = {
        "target.fast=false": not settings.target.fast,
        "the fast path needs a GPU": device.type != "cuda",
        "the fast path needs compile.enabled": not settings.compile.enabled,
        "the fast path needs target.gpus=1": settings.target.gpus > 1,
        f"{config.model_type} has no fast path": config.model_type not in FAMILIES,
        "the fast path takes no biases, windows, length-dependent rotary or packed weights": (
            any(getattr(config, name, None) for name in ("attention_bias", "mlp_bias", "sliding_window", "auto_map"))
            or getattr(config, "hidden_act", None) != "silu"
            or config.rope_parameters.get("rope_type") in ("longrope", "dynamic")
            or quantization_of(whole_config).get("quant_method", "fp8") != "fp8"
        ),
        "the fast path needs pip install fla-core": config.model_type in HYBRIDS and not find_spec("fla"),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class FastLayers:
    """Takes the layers out of `decoder` one by one, so that no weight is held twice for long."""

    def __init__(self, decoder: Any, taps: Sequence[int], path: FastPath) -> None:
        self.decoder, self.taps, self.config = decoder, list(taps), decoder.config
        self.hybrid = self.config.model_type in HYBRIDS
        self.dtype = decoder.get_input_embeddings().weight.dtype
        self.layers: list[Any] = [self._take(decoder.layers.pop(0)) for _ in range(len(decoder.layers))]
        self._carried: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, from one chunk to the next
        self.follow(path)

    def follow(self, path: FastPath) -> None:
        """There is no way back from FP8."""
        self.path = path
        for index, layer in enumerate(self.layers if path.precision == "fp8" else []):
            self.layers[index] = tuple(layer_graphs.in_fp8(part, self.dtype) for part in layer)
        compiled = partial(graph, compiled=path.compiled)
        self._to_attention, self._to_delta_rule = map(
            compiled, (layer_graphs.before_attention, layer_graphs.before_delta_rule)
        )
        self._onward, self._after_experts = map(compiled, (layer_graphs.after_attention, layer_graphs.after_experts))
        self._cast = compiled(partial(fp8.cast, by_row=True))
        self._dequantized = compiled(layer_graphs.multipliable)

    def features(self, row: Row, out: Tensor, after_layer: Callable[[int, Tensor], None] | None = None) -> None:
        """A row shorter than the compiled shape is padded; padding is read as more conversations."""
        eps, layout = self.config.rms_norm_eps, self._layout(row, out.device)
        token_ids = to_device(F.pad(row.token_ids[: row.tokens], (0, self.path.row_tokens - row.tokens)), out.device)
        x = self.decoder.get_input_embeddings()(token_ids[None])[0]
        x = layer_graphs.scaled(x, getattr(self.decoder, "embedding_multiplier", 1.0))
        columns = dict(zip(self.taps, out[: row.tokens].chunk(len(self.taps), 1), strict=True))
        for index, (_, rest) in enumerate(self.layers):
            x = self._onward(x, *self._attend(index, row, x, layout), rest, eps)
            if isinstance(rest.mlp, Mixture):
                x = self._through_experts(rest, *x)
            if after_layer:
                after_layer(index, x[: row.tokens])
            if index in columns:
                last = index == self.config.num_hidden_layers - 1
                columns[index].copy_((self.decoder.norm(x) if last else x)[: row.tokens])

    @torch.no_grad()
    def mixture_alone(self, index: int, stream: Tensor, given: Routing) -> tuple[Routing, Tensor]:
        """For `mixture_check`. It runs the very graphs of `features`, with attention adding nothing to the stream."""
        rest, row = self.layers[index][1], Row.pack([], self.path.row_tokens)
        repeated = torch.arange(self.path.row_tokens, device=stream.device) % len(stream)
        x, routing = stream[repeated], (given.chosen[repeated].int(), given.weights[repeated].float())
        output, gate = self._attend(index, row, x, self._layout(row, x.device))
        x, normed, chosen, weights = self._onward(x, output.zero_(), gate, rest, self.config.rms_norm_eps)
        added = self._through_experts(rest, x.zero_(), normed, *routing)[: len(stream)]
        return Routing(chosen[: len(stream)], weights[: len(stream)]), added.float() / rest.residual_scale

    def _layout(self, row: Row, device: torch.device) -> Layout:
        tokens = self.path.row_tokens
        lengths = [*row.lengths, *(min(USUAL_LENGTH, tokens - at) for at in range(row.tokens, tokens, USUAL_LENGTH))]
        on_host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        of_padding = [torch.arange(length) for length in lengths[len(row.lengths) :]]
        position = to_device(torch.cat([row.position[: row.tokens], *of_padding]), device)
        in_float32 = torch.empty(1, dtype=torch.float32, device=device)
        angles = self.decoder.rotary_emb(in_float32, position.expand(3, 1, -1) if self.hybrid else position[None])
        table = torch.stack([each[0, :, None].chunk(2, -1)[0] for each in angles])
        return Layout(position, table, kernels.Bounds(to_device(on_host, device), on_host, max(lengths)))

    def _attend(self, index: int, row: Row, x: Tensor, layout: Layout) -> tuple[Tensor, Any]:
        if isinstance(self.layers[index][0], DeltaNet):
            return self._delta_rule(index, row, x, layout.position, layout.bounds)
        return self._attention(index, row, x, layout.table, layout.bounds)

    def _attention(self, index: int, row: Row, x: Tensor, table: Tensor, bounds: kernels.Bounds) -> tuple[Tensor, Any]:
        """Its output and gate. Between chunks it carries keys and values."""
        query, key, value, gate = self._to_attention(x, table, self.layers[index][0], self.config.rms_norm_eps)
        if row.start:
            key, value = map(torch.cat, zip(self._carried.pop(index), (key, value), strict=True))
        if row.goes_on:  # A copy, where it is a view of the queries' projection too.
            self._carried[index] = key[: row.start + row.tokens], value[: row.start + row.tokens].contiguous()
        return kernels.attention([query, key, value], bounds), gate

    def _delta_rule(
        self, index: int, row: Row, x: Tensor, position: Tensor, bounds: kernels.Bounds
    ) -> tuple[Tensor, Tensor]:
        """Its output and gate. Between chunks it carries the convolution's last inputs and the recurrent state."""
        w, eps = self.layers[index][0], self.config.rms_norm_eps
        if row.whole is None:
            *inputs, gate, _ = self._to_delta_rule(x, position, w, eps)
            return kernels.delta_rule(inputs, bounds), gate
        if row.start:
            earlier, state = self._carried.pop(index)
        else:
            earlier, state = x.new_zeros(w.conv[1:].shape), w.conv.new_zeros(w.values[0], w.keys[1], w.values[1])
        last = torch.arange(row.tokens - len(earlier), row.tokens, device=x.device).clamp_min(0)
        *inputs, gate, earlier = self._to_delta_rule(x, position, w, eps, Seam(earlier, last))
        output, state = kernels.delta_rule_from(state, inputs, bounds)
        if row.goes_on:
            self._carried[index] = earlier, state
        return output, gate

    def _through_experts(self, rest: Any, x: Tensor, normed: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        def matrices(stack: Matrix) -> Any:
            return self._dequantized(stack, self.dtype) if isinstance(stack, fp8.Tiled) else stack

        w: Mixture = rest.mlp
        routes = kernels.routes(chosen, len(w.router))
        inner = kernels.grouped_matmul(normed, matrices(w.gate_up), routes, gated=True)
        inner = self._cast(inner) if isinstance(w.down, fp8.Scaled) else inner
        outputs = kernels.grouped_matmul(inner, matrices(w.down), routes, gated=False)
        return self._after_experts(x, outputs, weights, rest.residual_scale)

    def _take(self, layer: Any) -> tuple[Attention | DeltaNet, Rest]:
        def gain(norm: Any) -> Any:  # Qwen3.5 stores each norm's weight less one.
            return None if norm is None else norm.weight.detach().float() + self.hybrid

        attention: Attention | DeltaNet
        if net := getattr(layer, "linear_attn", None):
            out, output_norm = net.out_proj, net.norm.weight.detach().float()
            attention = DeltaNet(
                norm=gain(layer.input_layernorm),
                qkv=joined(net.in_proj_qkv),
                gate=joined(net.in_proj_z),
                ab=torch.cat([net.in_proj_a.weight, net.in_proj_b.weight]).detach(),
                conv=net.conv1d.weight.detach()[:, 0].T.flip(0).float().contiguous(),
                decay=-net.A_log.detach().float().exp(),
                decay_bias=net.dt_bias.detach().float(),
                keys=(net.num_k_heads, net.head_k_dim),
                values=(net.num_v_heads, net.head_v_dim),
            )
        else:
            own = layer.self_attn
            out, output_norm = own.o_proj, None
            attention = Attention(
                norm=gain(layer.input_layernorm),
                qkv=joined(own.q_proj, own.k_proj, own.v_proj),
                q_norm=gain(getattr(own, "q_norm", None)),
                k_norm=gain(getattr(own, "k_norm", None)),
                head_size=own.head_dim,
                kv_heads=self.config.num_key_value_heads,
                gated=self.hybrid,
                query_scale=own.scaling / own.head_dim**-0.5,
            )
        mlp = _take_mlp(mlp_of(layer))
        residual_scale = getattr(layer, "residual_multiplier", 1.0)
        return attention, Rest(output_norm, joined(out), gain(layer.post_attention_layernorm), mlp, residual_scale)


def _take_mlp(mlp: Any) -> Any:
    if not hasattr(mlp, "experts"):
        return Mlp(joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj))
    shares = hasattr(mlp, "shared_expert")
    router = router_of(mlp)
    return Mixture(
        router=router.weight.detach(),
        gate_up=as_stored(mlp.experts, "gate_up_proj"),
        down=as_stored(mlp.experts, "down_proj"),
        active=router.top_k,
        renormalized=getattr(router, "norm_topk_prob", True),
        shared=_take_mlp(mlp.shared_expert) if shares else None,
        shared_gate=mlp.shared_expert_gate.weight.detach() if shares else None,
    )


def joined(*projections: Any) -> Matrix:
    """Their outputs side by side. Matrices that were published in FP8 stay so, if their tiles are alike."""
    parts: list[Any] = [as_stored(each) for each in projections]
    if all(isinstance(part, fp8.Tiled) for part in parts) and len({len(a) // len(b) for a, b in parts}) == 1:
        return fp8.Tiled(*map(torch.cat, zip(*parts, strict=True)))
    return torch.cat([each.weight.detach() for each in projections])
