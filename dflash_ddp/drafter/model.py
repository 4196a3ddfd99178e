"""The DFlash drafter. Parameter names are those of the export.

Weights are cast to their input's dtype where they are used, so float32 masters compute in bf16 with no second copy
to keep in step. Projections of the same input are joined in that cast, and run as one matmul.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_ddp.drafter.spec import DrafterSpec


def project(x: Tensor, *linears: nn.Linear) -> Tensor:
    weights = [linear.weight.to(x.dtype) for linear in linears]
    return F.linear(x, torch.cat(weights) if len(weights) > 1 else weights[0])


def rotary_table(positions: Tensor, spec: DrafterSpec) -> Tensor:
    """[2, tokens, 1, head_size / 2] float32: cosines, then sines."""
    channel = torch.arange(0, spec.head_size, 2, device=positions.device, dtype=torch.float32)
    angle = positions[:, None, None] * (1 / spec.rope_theta ** (channel / spec.head_size))
    return torch.stack([angle.cos(), angle.sin()])


def rotate(x: Tensor, table: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), table
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps) * self.weight).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.head_size = spec.head_size
        self.q_proj = nn.Linear(spec.hidden_size, spec.heads * spec.head_size, bias=False)
        self.k_proj = nn.Linear(spec.hidden_size, spec.kv_heads * spec.head_size, bias=False)
        self.v_proj = nn.Linear(spec.hidden_size, spec.kv_heads * spec.head_size, bias=False)
        self.o_proj = nn.Linear(spec.heads * spec.head_size, spec.hidden_size, bias=False)
        self.q_norm = Norm(spec.head_size, spec.norm_eps)
        self.k_norm = Norm(spec.head_size, spec.norm_eps)

    def keys_values(self, x: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Each [tokens, kv_heads, head_size]. Context and slots go through the same weights."""
        key, value = project(x, self.k_proj, self.v_proj).unflatten(-1, (-1, self.head_size)).chunk(2, 1)
        return rotate(self.k_norm(key), table), value

    def forward(self, x: Tensor, table: Tensor, context: tuple[Tensor, Tensor], mask: BlockMask | Tensor) -> Tensor:
        query = rotate(self.q_norm(project(x, self.q_proj).unflatten(-1, (-1, self.head_size))), table)
        key, value = (torch.cat(pair) for pair in zip(context, self.keys_values(x, table), strict=True))
        query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
        if isinstance(mask, BlockMask):
            mixed: Tensor = flex_attention(query, key, value, block_mask=mask, enable_gqa=True)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return project(mixed[0].transpose(0, 1).flatten(1), self.o_proj)


class MLP(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(spec.hidden_size, spec.mlp_size, bias=False)
        self.up_proj = nn.Linear(spec.hidden_size, spec.mlp_size, bias=False)
        self.down_proj = nn.Linear(spec.mlp_size, spec.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj).chunk(2, -1)
        return project(F.silu(gate) * up, self.down_proj)


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)

    def forward(self, slots: Tensor, table: Tensor, context: tuple[Tensor, Tensor], mask: BlockMask | Tensor) -> Tensor:
        """`slots` is [blocks * block_size, hidden]; `context` is this layer's keys and values of the context."""
        slots = slots + self.self_attn(self.input_layernorm(slots), table, context, mask)
        return slots + self.mlp(self.post_attention_layernorm(slots))


class Drafter(nn.Module):
    """The weights and their stages. The learner runs them on a row, and `Drafting` on one request."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.fc = nn.Linear(spec.feature_size, spec.hidden_size, bias=False)
        self.hidden_norm = Norm(spec.hidden_size, spec.norm_eps)
        self.layers = nn.ModuleList(Layer(spec) for _ in spec.windows)
        self.norm = Norm(spec.hidden_size, spec.norm_eps)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def context(self, features: Tensor) -> Tensor:
        """[tokens, taps * hidden] to the [tokens, hidden] that every layer reads."""
        return self.hidden_norm(project(features, self.fc))

    def block_tokens(self, anchor_token: Tensor, slots: int) -> Tensor:
        """[blocks] to [blocks * slots]: each anchor, then mask tokens."""
        return F.pad(anchor_token[:, None], (0, slots - 1), value=self.spec.mask_token_id).flatten()

    def drafts(self, slots: Tensor, block_size: int) -> Tensor:
        """The last layer's output to the head's input, [blocks * (block_size - 1), hidden]: slot 0 drafts nothing."""
        return self.norm(slots.unflatten(0, (-1, block_size))[:, 1:]).flatten(0, 1)
