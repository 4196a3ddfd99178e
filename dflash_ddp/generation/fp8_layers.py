"""FP8 matmuls for transformers' own layers. Each token and each output channel has a scale of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from dflash_ddp.core import fp8
from dflash_ddp.core.torch_internals import scaled_mm
from dflash_ddp.target import kernels

# Routers, and a DeltaNet's decay and step size, are too small and too sensitive for FP8.
PROJECTIONS = (
    *("q_proj", "k_proj", "v_proj", "o_proj"),
    *("in_proj_qkv", "in_proj_z", "out_proj"),
    *("gate_proj", "up_proj", "down_proj"),
)


def change_to_fp8(decoder: Any) -> None:
    """Replaces the layers' modules one after another, so that each bf16 matrix is freed before the next is rounded."""
    # The experts' kernel needs a GPU, and has SwiGLU built in.
    with_experts = decoder.device.type == "cuda" and getattr(decoder.config, "hidden_act", None) == "silu"
    for owner in decoder.layers.modules():
        for name in PROJECTIONS:
            if _suits_fp8(getattr(owner, name, None)):
                setattr(owner, name, Fp8Linear(getattr(owner, name)))
        if with_experts and hasattr(getattr(owner, "experts", None), "gate_up_proj"):
            owner.experts = Fp8Experts(owner.experts)


def _suits_fp8(module: Any) -> bool:
    if not isinstance(module, nn.Linear):
        return False
    return module.in_features % fp8.ALIGNMENT == 0 and module.out_features % fp8.ALIGNMENT == 0


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.matrix = fp8.cast(linear.weight.detach(), by_row=True)
        self.bias = linear.bias
        # Nothing is compiled here, so the matmul should apply the scales itself. On Blackwell it cannot always do so.
        device = linear.weight.device
        self._scales_in_matmul = device.type == "cuda" and torch.cuda.get_device_capability(device) < (10, 0)

    def forward(self, x: Tensor) -> Tensor:
        rows = _cast_tokens(x.flatten(0, -2))
        matrix = self.matrix
        if self._scales_in_matmul:
            product = scaled_mm(rows.data, matrix.data.T, rows.scale, matrix.scale.view(1, -1), x.dtype, fast=True)
        else:
            product = fp8.matmul(rows, matrix, x.dtype)
        product = product.unflatten(0, x.shape[:-1])
        return product if self.bias is None else product + self.bias


class Fp8Experts(nn.Module):
    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up = fp8.cast(experts.gate_up_proj.detach(), by_row=True)
        self.down = fp8.cast(experts.down_proj.detach(), by_row=True)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`x` is [tokens, hidden], and `chosen` and `weights` are [tokens, active experts]."""
        routes = kernels.routes(chosen, len(self.down.data))
        inner = kernels.grouped_matmul(_cast_tokens(x), self.gate_up, routes, gated=True)
        outputs = kernels.grouped_matmul(_cast_tokens(inner), self.down, routes, gated=False)
        return (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(x.dtype)


def _cast_tokens(x: Tensor) -> fp8.Scaled:
    """Each token has a scale of its own, so no answer depends on the others in its batch."""
    if not x.is_cuda:
        return fp8.cast(x, by_row=True)
    from dflash_ddp.generation.kernels import cast_rows

    return cast_rows(x)
