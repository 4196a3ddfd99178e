"""The fast path: dense Llama and Qwen3, and hybrid Qwen3.5/3.6, as a few compiled graphs over rows of one shape.

Every layer is two graphs, with the attention kernel between them. The graphs take weights as arguments, so
all layers of a kind share them. The self-check holds the result to transformers' own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core import fp8
from dflash_ddp.core.devices import to_device
from dflash_ddp.core.ops import graph, rms_norm, rotate
from dflash_ddp.core.row import Row
from dflash_ddp.target import kernels

FAMILIES = ("llama", "qwen3", "qwen3_5_text")
# fla tunes its kernels once, on the first row it sees. That one is mostly padding, which must look like real work.
USUAL_LENGTH = 2048
Matrix = Tensor | fp8.Scaled


@dataclass(frozen=True)
class FastPath:
    row_tokens: int
    precision: str = "bf16"
    compiled: bool = True


def why_not_fast(whole_config: Any, settings: Settings, device: torch.device) -> str | None:
    config = whole_config.get_text_config()
    quantized = getattr(whole_config, "quantization_config", None) or {}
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
            or quantized.get("quant_method", "fp8") != "fp8"
        ),
        "the fast path needs pip install fla-core": config.model_type == "qwen3_5_text" and not find_spec("fla"),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Attention(NamedTuple):
    norm: Tensor
    qkv: Matrix
    q_norm: Tensor | None
    k_norm: Tensor | None
    head_size: int
    kv_heads: int
    gated: bool  # each query head is followed by the gate of its output


class DeltaNet(NamedTuple):
    norm: Tensor
    qkv: Matrix
    gate: Matrix
    ab: Tensor  # too small, and too sensitive, for FP8
    conv: Tensor  # [lag, channels]
    decay: Tensor
    decay_bias: Tensor
    keys: tuple[int, int]  # heads, and their size
    values: tuple[int, int]


class Rest(NamedTuple):
    output_norm: Tensor | None  # a DeltaNet's
    out: Matrix
    norm: Tensor
    gate_up: Matrix
    down: Matrix


def linear(x: Tensor, weight: Matrix) -> Tensor:
    """FP8 scales each token and each output by itself: real residual streams have a few huge entries."""
    return fp8.matmul(fp8.cast(x, by_row=True), weight, x.dtype) if isinstance(weight, fp8.Scaled) else x @ weight.T


def before_attention(x: Tensor, table: Tensor, w: Attention, eps: float) -> tuple[Tensor, Tensor, Tensor, Any]:
    heads = linear(rms_norm(x, w.norm, eps), w.qkv).unflatten(1, (-1, w.head_size))
    query, key, value = heads.split([heads.shape[1] - 2 * w.kv_heads, w.kv_heads, w.kv_heads], 1)
    query, gate = (query[:, ::2], query[:, 1::2]) if w.gated else (query, None)
    if w.q_norm is not None and w.k_norm is not None:
        query, key = rms_norm(query, w.q_norm, eps), rms_norm(key, w.k_norm, eps)
    return rotate(query, table), rotate(key, table), value, gate


def before_delta_rule(x: Tensor, position: Tensor, w: DeltaNet, eps: float) -> tuple[Tensor, ...]:
    normed, channels = rms_norm(x, w.norm, eps), w.conv.shape[1]
    projected, (a, b) = linear(normed, w.qkv), (normed @ w.ab.T).chunk(2, 1)
    key_size = w.keys[0] * w.keys[1]

    def convolved(start: int, end: int, heads: tuple[int, int]) -> Tensor:
        """Causal, and never reaching back past the start of a conversation."""
        total = projected[:, start:end] * w.conv[0, start:end]
        for lag in range(1, len(w.conv)):
            earlier = F.pad(projected[:-lag, start:end], (0, 0, lag, 0))
            total = total + torch.where(position[:, None] >= lag, earlier, 0) * w.conv[lag, start:end]
        return F.silu(total).unflatten(1, heads)

    query, key = (convolved(start, start + key_size, w.keys) for start in (0, key_size))
    query, key = ((each * torch.rsqrt(each.square().sum(-1, True) + 1e-6)).to(x.dtype) for each in (query, key))
    value = convolved(2 * key_size, channels, w.values).to(x.dtype)
    log_decay = w.decay * F.softplus(a.float() + w.decay_bias)
    return query, key, value, log_decay, b.sigmoid(), linear(normed, w.gate).unflatten(1, w.values)


def after_attention(x: Tensor, output: Tensor, gate: Tensor | None, w: Rest, eps: float) -> Tensor:
    if gate is not None:
        output = (
            output * gate.sigmoid() if w.output_norm is None else rms_norm(output, w.output_norm, eps) * F.silu(gate)
        )
    x = x + linear(output.flatten(1), w.out)
    opening, up = linear(rms_norm(x, w.norm, eps), w.gate_up).chunk(2, 1)
    return x + linear(F.silu(opening) * up, w.down)


def _in_fp8(weights: Any) -> Any:
    matrices = {"qkv", "gate", "out", "gate_up", "down"} & set(weights._fields)
    return weights._replace(**{name: fp8.cast(getattr(weights, name), by_row=True) for name in sorted(matrices)})


class FastLayers:
    """Takes the layers out of `decoder` one by one, so that no weight is held twice for long."""

    def __init__(self, decoder: Any, taps: Sequence[int], path: FastPath) -> None:
        self.decoder, self.taps, self.config = decoder, list(taps), decoder.config
        self.hybrid = self.config.model_type == "qwen3_5_text"
        self.layers: list[Any] = [self._take(decoder.layers.pop(0)) for _ in range(len(decoder.layers))]
        self.follow(path)

    def follow(self, path: FastPath) -> None:
        """There is no way back from FP8."""
        self.path = path
        for index, layer in enumerate(self.layers if path.precision == "fp8" else []):
            self.layers[index] = tuple(map(_in_fp8, layer))
        self.graphs = [graph(each, path.compiled) for each in (before_attention, before_delta_rule, after_attention)]

    def features(self, row: Row, out: Tensor) -> None:
        """A row shorter than the compiled shape is padded; padding is read as more conversations."""
        (to_attention, to_delta_rule, onward), eps, tokens = self.graphs, self.config.rms_norm_eps, self.path.row_tokens
        lengths = [*row.lengths, *(min(USUAL_LENGTH, tokens - at) for at in range(row.tokens, tokens, USUAL_LENGTH))]
        on_host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        token_ids = to_device(F.pad(row.token_ids[: row.tokens], (0, tokens - row.tokens)), out.device)
        position = to_device(torch.cat([torch.arange(length) for length in lengths]), out.device)
        bounds = kernels.Bounds(to_device(on_host, out.device), on_host, max(lengths))

        x = self.decoder.get_input_embeddings()(token_ids[None])[0]
        angles = self.decoder.rotary_emb(x[:1].float(), position.expand(3, 1, -1) if self.hybrid else position[None])
        table = torch.stack([each[0, :, None].chunk(2, -1)[0] for each in angles])
        columns = dict(zip(self.taps, out[: row.tokens].chunk(len(self.taps), 1), strict=True))
        for index, (attention, rest) in enumerate(self.layers):
            if isinstance(attention, DeltaNet):
                *inputs, gate = to_delta_rule(x, position, attention, eps)
                x = onward(x, kernels.delta_rule(inputs, bounds), gate, rest, eps)
            else:
                *inputs, gate = to_attention(x, table, attention, eps)
                x = onward(x, kernels.attention(inputs, bounds), gate, rest, eps)
            if index in columns:
                last = index == self.config.num_hidden_layers - 1
                columns[index].copy_((self.decoder.norm(x) if last else x)[: row.tokens])

    def _take(self, layer: Any) -> tuple[Attention | DeltaNet, Rest]:
        def gain(norm: Any) -> Any:  # Qwen3.5 stores each norm's weight less one.
            return None if norm is None else norm.weight.detach().float() + self.hybrid

        def joined(*projections: Any) -> Tensor:
            return torch.cat([each.weight.detach() for each in projections])

        attention: Attention | DeltaNet
        if net := getattr(layer, "linear_attn", None):
            out, output_norm = net.out_proj, net.norm.weight.detach().float()
            attention = DeltaNet(
                norm=gain(layer.input_layernorm),
                qkv=joined(net.in_proj_qkv),
                gate=joined(net.in_proj_z),
                ab=joined(net.in_proj_a, net.in_proj_b),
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
            )
        mlp, norm = layer.mlp, gain(layer.post_attention_layernorm)
        return attention, Rest(
            output_norm, joined(out), norm, joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj)
        )
