"""A layer's weights as the fast path's graphs take them, and how they are made from a transformers layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core import fp8
from dflash_ddp.target.piecewise import as_stored
from dflash_ddp.target.taps import mlp_of, router_of

# A matrix is [outputs, inputs]. It is plain, or in FP8 with a scale for each output, or in FP8 as it was published.
Matrix = Tensor | fp8.Scaled | fp8.Tiled


class Attention(NamedTuple):
    """Softmax attention, up to its kernel."""

    norm: Tensor
    qkv: Matrix
    q_norm: Tensor | None
    k_norm: Tensor | None
    head_size: int
    kv_heads: int
    gated: bool  # In `qkv`, each query head is followed by the gate for its output.
    query_scale: float = 1.0  # This multiplies the kernel's own scale, which is one over the root of the head size.


class DeltaNet(NamedTuple):
    """Qwen3.5's linear attention, Gated DeltaNet, up to its kernel."""

    norm: Tensor
    qkv: Matrix
    gate: Matrix
    ab: Tensor  # The projections for the decay and the step size. They are too small and too sensitive for FP8.
    conv: Tensor  # [lags, channels]
    decay: Tensor
    decay_bias: Tensor
    keys: tuple[int, int]  # The number of key heads, and their size.
    values: tuple[int, int]  # The number of value heads, and their size.


class Mlp(NamedTuple):
    gate_up: Matrix
    down: Matrix


class Mixture(NamedTuple):
    """A mixture of experts, in place of an MLP."""

    router: Tensor  # [experts, hidden]
    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    active: int  # The number of experts for each token.
    renormalized: bool  # The weights of a token's experts are scaled to add up to one.
    shared: Mlp | None  # An expert that every token passes through.
    shared_gate: Tensor | None  # [1, hidden]


class AfterAttention(NamedTuple):
    """All of a layer that follows its attention kernel."""

    output_norm: Tensor | None  # Only a DeltaNet has one.
    out: Matrix
    norm: Tensor
    mlp: Mlp | Mixture
    residual_scale: float = 1.0  # It scales what attention and the MLP add to the residual stream.


class Layer(NamedTuple):
    attention: Attention | DeltaNet
    rest: AfterAttention


def layer_weights(layer: Any, config: Any, hybrid: bool) -> Layer:
    """Gather the weights of a transformers layer. `hybrid` says that the layer belongs to Qwen3.5 or 3.6."""

    def norm_weight(norm: Any) -> Any:
        if norm is None:
            return None
        weight = norm.weight.detach().float()
        return weight + 1 if hybrid else weight  # Qwen3.5 stores each norm's weight minus one.

    attention: Attention | DeltaNet
    delta_net = getattr(layer, "linear_attn", None)
    if delta_net is not None:
        out_projection = delta_net.out_proj
        output_norm = delta_net.norm.weight.detach().float()
        attention = DeltaNet(
            norm=norm_weight(layer.input_layernorm),
            qkv=_concatenated(delta_net.in_proj_qkv),
            gate=_concatenated(delta_net.in_proj_z),
            ab=torch.cat([delta_net.in_proj_a.weight, delta_net.in_proj_b.weight]).detach(),
            conv=delta_net.conv1d.weight.detach()[:, 0].T.flip(0).float().contiguous(),
            decay=-delta_net.A_log.detach().float().exp(),
            decay_bias=delta_net.dt_bias.detach().float(),
            keys=(delta_net.num_k_heads, delta_net.head_k_dim),
            values=(delta_net.num_v_heads, delta_net.head_v_dim),
        )
    else:
        self_attn = layer.self_attn
        out_projection = self_attn.o_proj
        output_norm = None
        attention = Attention(
            norm=norm_weight(layer.input_layernorm),
            qkv=_concatenated(self_attn.q_proj, self_attn.k_proj, self_attn.v_proj),
            q_norm=norm_weight(getattr(self_attn, "q_norm", None)),
            k_norm=norm_weight(getattr(self_attn, "k_norm", None)),
            head_size=self_attn.head_dim,
            kv_heads=config.num_key_value_heads,
            gated=hybrid,
            query_scale=self_attn.scaling / self_attn.head_dim**-0.5,
        )
    rest = AfterAttention(
        mlp=_mlp_weights(mlp_of(layer)),
        output_norm=output_norm,
        out=_concatenated(out_projection),
        norm=norm_weight(layer.post_attention_layernorm),
        residual_scale=getattr(layer, "residual_multiplier", 1.0),
    )
    return Layer(attention, rest)


def _mlp_weights(mlp: Any) -> Any:
    if not hasattr(mlp, "experts"):
        return Mlp(_concatenated(mlp.gate_proj, mlp.up_proj), _concatenated(mlp.down_proj))
    has_shared_expert = hasattr(mlp, "shared_expert")
    router = router_of(mlp)
    return Mixture(
        router=router.weight.detach(),
        gate_up=as_stored(mlp.experts, "gate_up_proj"),
        down=as_stored(mlp.experts, "down_proj"),
        active=router.top_k,
        renormalized=getattr(router, "norm_topk_prob", True),
        shared=_mlp_weights(mlp.shared_expert) if has_shared_expert else None,
        shared_gate=mlp.shared_expert_gate.weight.detach() if has_shared_expert else None,
    )


def _concatenated(*projections: Any) -> Matrix:
    """Join linear layers into one matrix. Those published in FP8 stay in FP8, if their tiles have the same height."""
    parts: list[Any] = [as_stored(each) for each in projections]
    if all(isinstance(part, fp8.Tiled) for part in parts):
        tile_heights = {len(part.data) // len(part.scales) for part in parts}
        if len(tile_heights) == 1:
            return fp8.Tiled(torch.cat([part.data for part in parts]), torch.cat([part.scales for part in parts]))
    return torch.cat([each.weight.detach() for each in projections])


def layer_in_fp8(layer: Layer, dtype: torch.dtype) -> Layer:
    """Return the layer with its large matrices in FP8, with a scale for each output."""
    return Layer(_in_fp8(layer.attention, dtype), _in_fp8(layer.rest, dtype))


def _in_fp8(record: Any, dtype: torch.dtype) -> Any:
    changed = {}
    for name, part in record._asdict().items():
        if isinstance(part, Mlp | Mixture):
            changed[name] = _in_fp8(part, dtype)
    for name in ("down", "gate", "gate_up", "out", "qkv"):
        if name in record._fields:
            changed[name] = fp8.cast(dequantized(getattr(record, name), dtype), by_row=True)
    return record._replace(**changed)


def dequantized(weight: Matrix, dtype: torch.dtype) -> Any:
    """Dequantize a matrix that was published in FP8, since no kernel here takes its tiles. Others stay as they are."""
    return weight.dequantized(dtype) if isinstance(weight, fp8.Tiled) else weight
