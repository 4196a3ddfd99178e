"""One copy of the target over several ranks, by tensor parallelism.

Every rank holds the whole residual stream, so taps, logits and decoding work as on one rank.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from dflash_ddp.core.errors import UserError
from dflash_ddp.target.taps import decoder_of

# The projections that open a block, and the one that closes it.
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


def shard(model: Any, device: torch.device, group: dist.ProcessGroup) -> None:
    """Move this rank's share of each layer from host memory to `device`. Embedding and head stay whole."""
    mesh = DeviceMesh.from_group(group, device.type)
    layers = decoder_of(model).layers
    # A layer without keys of its own reads another's (Gemma 4), so then no layer may hold only a share of the heads.
    own_keys = all(hasattr(block, "k_proj") for block in layers.modules() if hasattr(block, "q_proj"))
    for layer in layers:
        for owner in list(layer.modules()):
            if isinstance(getattr(getattr(owner, "experts", None), "down_proj", None), nn.Parameter):
                owner.experts = ExpertShare(owner.experts, group)
        plan = _plan(layer, group.size(), (ATTENTION, MLP) if own_keys else (MLP,))
        # Each rank read the same files, so it cuts its own share and nothing is sent.
        parallelize_module(layer, mesh, plan, src_data_rank=None)
        for linear in map(layer.get_submodule, plan):
            linear.weight = nn.Parameter(linear.weight.detach().clone())  # A view would keep the whole matrix alive.
    model.to(device)


def _plan(layer: nn.Module, ranks: int, blocks: tuple[tuple[str, ...], ...]) -> dict[str, ParallelStyle]:
    linears = {name: module for name, module in layer.named_modules() if isinstance(module, nn.Linear)}
    # Right for any projection, fused ones included: split its outputs, and gather them at once.
    plan: dict[str, ParallelStyle] = {
        name: Gathered() for name, linear in linears.items() if linear.out_features % ranks == 0
    }
    # Cheaper where it applies: the block works on its share throughout, and sums once at the end.
    for name, block in layer.named_modules():
        for projections in blocks:
            if all(f"{name}.{each}" in linears for each in projections) and _divides(block, projections, ranks):
                plan |= {f"{name}.{each}": ColwiseParallel() for each in projections[:-1]}
                plan[f"{name}.{projections[-1]}"] = RowwiseParallel()
    return plan


def _divides(block: Any, projections: tuple[str, ...], ranks: int) -> bool:
    """Whether each rank gets whole heads, and the block has no other weight that spans heads or channels."""
    unit = getattr(block, "head_dim", 1)
    others = (weight for name, weight in block.named_parameters() if not name.startswith(projections))
    even = all(getattr(block, each).out_features % (unit * ranks) == 0 for each in projections[:-1])
    return even and all(weight.shape == (unit,) for weight in others) and not hasattr(block, "sinks")


class Gathered(ColwiseParallel):
    """Each rank computes a share of the outputs, and gets them all.

    DTensor could gather them itself, but over gloo its collective corrupts the heap now and then: the worker threads
    store each finished collective's name with no lock, and that one's is too long for a string's inline buffer.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        group = device_mesh.get_group()

        def gather(_module: nn.Module, _inputs: Any, share: Tensor) -> Tensor:
            shares = [share.new_empty(share.shape) for _ in range(group.size())]
            dist.all_gather(shares, share.contiguous(), group=group)
            return torch.cat(shares, dim=-1)

        super()._apply(module, device_mesh).register_forward_hook(gather)
        return module


class ExpertShare(nn.Module):
    """This rank's experts serve the tokens routed to them, and the ranks sum the results."""

    def __init__(self, experts: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        total, ranks = len(experts.down_proj), group.size()
        if total < ranks:
            raise UserError(f"target.gpus={ranks} is more than the target's {total} experts a layer; lower it.")
        self.first, self.end = total * group.rank() // ranks, total * (group.rank() + 1) // ranks
        for name, weight in list(experts.named_parameters(recurse=False)):
            setattr(experts, name, nn.Parameter(weight.detach()[self.first : self.end].clone()))
        experts.num_experts = self.end - self.first
        self.experts, self.group = experts, group

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [tokens, hidden]; `chosen` and `weights` are [tokens, experts a token]."""
        token, choice = torch.where((chosen >= self.first) & (chosen < self.end))
        total = torch.zeros_like(hidden, dtype=torch.float32)
        if len(token):
            served = self.experts(hidden[token], chosen[token, choice, None] - self.first, weights[token, choice, None])
            total.index_add_(0, token, served.float())
        total = total.to(hidden.dtype)
        dist.all_reduce(total, group=self.group)
        return total
