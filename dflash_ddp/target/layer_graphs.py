"""The fast path's arithmetic between its kernels. Weights are arguments, so all layers of a kind share a graph."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.core import fp8
from dflash_ddp.core.ops import rms_norm, rotate

Matrix = Tensor | fp8.Scaled | fp8.Tiled


class Attention(NamedTuple):
    norm: Tensor
    qkv: Matrix
    q_norm: Tensor | None
    k_norm: Tensor | None
    head_size: int
    kv_heads: int
    gated: bool  # each query head is followed by the gate of its output
    query_scale: float = 1.0  # beyond the kernel's own, which is one over the root of the head size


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


class Mlp(NamedTuple):
    gate_up: Matrix
    down: Matrix


class Mixture(NamedTuple):
    router: Tensor  # [experts, hidden]
    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    active: int  # experts for each token
    renormalized: bool  # their weights add up to one
    shared: Mlp | None
    shared_gate: Tensor | None  # [1, hidden]


class Rest(NamedTuple):
    output_norm: Tensor | None  # a DeltaNet's
    out: Matrix
    norm: Tensor
    mlp: Mlp | Mixture
    residual_scale: float = 1.0  # of what attention and the MLP add to the residual stream


class Seam(NamedTuple):
    """Where the convolution passes from one chunk to the next."""

    earlier: Tensor  # [lags - 1, channels]: its last inputs in the chunk before
    last: Tensor  # [lags - 1] int64: the places of those in this one


def in_fp8(weights: Any, dtype: torch.dtype) -> Any:
    """Any of these records, with its large matrices scaled by output."""
    changed = {name: in_fp8(part, dtype) for name, part in weights._asdict().items() if isinstance(part, Mlp | Mixture)}
    for name in sorted({"qkv", "gate", "out", "gate_up", "down"} & set(weights._fields)):
        changed[name] = fp8.cast(multipliable(getattr(weights, name), dtype), by_row=True)
    return weights._replace(**changed)


def multipliable(weight: Matrix, dtype: torch.dtype) -> Any:
    return weight.dequantized(dtype) if isinstance(weight, fp8.Tiled) else weight


def input_for(x: Tensor, weight: Matrix) -> Any:
    """FP8 scales each token and each output by itself: real residual streams have a few huge entries."""
    return fp8.cast(x, by_row=True) if isinstance(weight, fp8.Scaled) else x


def linear(x: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight, fp8.Scaled):
        return fp8.matmul(input_for(x, weight), weight, x.dtype)
    return x @ multipliable(weight, x.dtype).T


def scaled(x: Tensor, factor: float) -> Tensor:
    """Only Granite has such factors, and other families' graphs should not hold a multiplication by one."""
    return x if factor == 1 else x * factor


def before_attention(x: Tensor, table: Tensor, w: Attention, eps: float) -> tuple[Tensor, Tensor, Tensor, Any]:
    heads = linear(rms_norm(x, w.norm, eps), w.qkv).unflatten(1, (-1, w.head_size))
    query, key, value = heads.split([heads.shape[1] - 2 * w.kv_heads, w.kv_heads, w.kv_heads], 1)
    query, gate = (query[:, ::2], query[:, 1::2]) if w.gated else (query, None)
    if w.q_norm is not None and w.k_norm is not None:
        query, key = rms_norm(query, w.q_norm, eps), rms_norm(key, w.k_norm, eps)
    return scaled(rotate(query, table), w.query_scale), rotate(key, table), value, gate


def before_delta_rule(
    x: Tensor, position: Tensor, w: DeltaNet, eps: float, seam: Seam | None = None
) -> tuple[Any, ...]:
    """The kernel's inputs, the gate of its output, and the next chunk's `earlier`."""
    normed, channels = rms_norm(x, w.norm, eps), w.conv.shape[1]
    projected, (a, b) = linear(normed, w.qkv), (normed @ w.ab.T).chunk(2, 1)
    key_size = w.keys[0] * w.keys[1]

    def convolved(start: int, end: int, heads: tuple[int, int]) -> Tensor:
        """Causal, and never reaching back past the start of a conversation."""
        total = projected[:, start:end] * w.conv[0, start:end]
        for lag in range(1, len(w.conv)):
            earlier = F.pad(projected[:-lag, start:end], (0, 0, lag, 0))
            if seam is not None:
                earlier = earlier + F.pad(seam.earlier[-lag:, start:end], (0, 0, 0, len(x) - lag))
            total = total + torch.where(position[:, None] >= lag, earlier, 0) * w.conv[lag, start:end]
        return F.silu(total).unflatten(1, heads)

    query, key = (convolved(start, start + key_size, w.keys) for start in (0, key_size))
    query, key = ((each * torch.rsqrt(each.square().sum(-1, True) + 1e-6)).to(x.dtype) for each in (query, key))
    value = convolved(2 * key_size, channels, w.values).to(x.dtype)
    log_decay = w.decay * F.softplus(a.float() + w.decay_bias)
    gate = linear(normed, w.gate).unflatten(1, w.values)
    return query, key, value, log_decay, b.sigmoid(), gate, None if seam is None else projected[seam.last]


def after_attention(x: Tensor, output: Tensor, gate: Tensor | None, w: Rest, eps: float) -> Any:
    """A dense layer's result. Of a mixture: the stream so far, the experts' input, who is chosen, and their weights."""
    if gate is not None:
        output = (
            output * gate.sigmoid() if w.output_norm is None else rms_norm(output, w.output_norm, eps) * F.silu(gate)
        )
    x = x + scaled(linear(output.flatten(1), w.out), w.residual_scale)
    normed, mlp = rms_norm(x, w.norm, eps), w.mlp
    if isinstance(mlp, Mlp):
        return x + scaled(_mlp(normed, mlp), w.residual_scale)
    if mlp.shared is not None and mlp.shared_gate is not None:
        x = x + _mlp(normed, mlp.shared) * (normed.float() * mlp.shared_gate).sum(1, True).sigmoid().to(x.dtype)
    weights, chosen = _top_k((normed @ mlp.router.T).float().softmax(1), mlp.active)
    return x, input_for(normed, mlp.gate_up), chosen, weights / weights.sum(1, True) if mlp.renormalized else weights


def after_experts(x: Tensor, outputs: Tensor, weights: Tensor, residual_scale: float) -> Tensor:
    """`outputs` is [tokens * active, hidden]."""
    each = outputs.unflatten(0, weights.shape).unbind(1)
    weights = scaled(weights, residual_scale)
    return (x + sum(output * weights[:, place, None] for place, output in enumerate(each))).to(x.dtype)


def _mlp(normed: Tensor, w: Mlp) -> Tensor:
    opening, up = linear(normed, w.gate_up).chunk(2, 1)
    return linear(F.silu(opening) * up, w.down)


def _top_k(shares: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """One maximum after another, which compiles into the softmax's kernel, as torch.topk does not."""
    places, found = torch.arange(shares.shape[1], device=shares.device), []
    for _ in range(count):
        found.append(shares.max(1))
        shares = torch.where(places == found[-1].indices[:, None], -1, shares)
    return torch.stack([each.values for each in found], 1), torch.stack([each.indices for each in found], 1).int()
