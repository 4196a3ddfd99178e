"""Tensor parallelism: one replica of the target over several ranks.

Every rank holds the whole residual stream, so taps, logits and decoding work as they do on one rank.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.target.piecewise import Keeping
from dflash_ddp.target.taps import decoder_of

# The projections of each kind of block. The last one closes the block, and the others open it.
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")

# How a linear layer is split.
#   column:    Each rank computes a share of the outputs, and keeps it.
#   gathered:  Each rank computes a share of the outputs, and the ranks all-gather them.
#   row:       Each rank takes a share of the inputs, and the ranks all-reduce the outputs.
Style = Literal["column", "gathered", "row"]


class Sharding:
    """Cuts this rank's share from each tensor as it is read, so no weights are sent. Embedding and head stay whole."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup) -> None:
        self._device = device
        self._group = group
        self._styles: dict[nn.Module, Style] = {}
        self._mixtures: list[tuple[Any, range]] = []  # Each module that has experts, and this rank's share of them.

    def keeping(self, model: Any) -> Keeping:
        layers = decoder_of(model).layers
        ranks = self._group.size()
        kept: dict[tuple[nn.Module, str], Callable[[Tensor], Tensor]] = {}
        for owner in layers.modules():
            for name, _ in owner.named_parameters(recurse=False):
                kept[owner, name] = self._whole

        self._styles = _choose_styles(layers, ranks)
        for linear, style in self._styles.items():
            if style == "row":
                kept[linear, "weight"] = partial(self._share, axis=1)
                kept[linear, "bias"] = self._on_first_rank_only
            else:
                kept[linear, "weight"] = self._share
                kept[linear, "bias"] = self._share

        for owner in layers.modules():
            experts: Any = getattr(owner, "experts", None)
            if not isinstance(getattr(experts, "down_proj", None), nn.Parameter):  # These are not stacked experts.
                continue
            total = len(experts.down_proj)
            if total < ranks:
                raise UserError(
                    f"target.gpus={ranks} is more than the target's {counted(total, 'expert')} a layer; lower it."
                )
            self._mixtures.append((owner, _own_part(total, self._group)))
            for name, _ in experts.named_parameters(recurse=False):
                kept[experts, name] = self._share
        return kept

    def finish(self) -> None:
        """Add the collectives to the loaded model."""
        for linear, style in self._styles.items():
            if style == "row":
                linear.register_forward_hook(self._all_reduce)
            elif style == "gathered":
                linear.register_forward_hook(self._all_gather)
        for owner, part in self._mixtures:
            owner.experts = ExpertShare(owner.experts, part, self._group)

    def _whole(self, whole: Tensor) -> Tensor:
        return whole.to(self._device, copy=True)

    def _share(self, whole: Tensor, axis: int = 0) -> Tensor:
        part = _own_part(whole.shape[axis], self._group)
        return whole.narrow(axis, part.start, len(part)).to(self._device, copy=True).contiguous()

    def _on_first_rank_only(self, bias: Tensor) -> Tensor:
        """The all-reduce would otherwise add the bias once for each rank."""
        return bias.clone() if self._group.rank() == 0 else torch.zeros_like(bias)

    def _all_reduce(self, _linear: nn.Module, _inputs: Any, output: Tensor) -> None:
        dist.all_reduce(output, group=self._group)

    def _all_gather(self, _linear: nn.Module, _inputs: Any, share: Tensor) -> Tensor:
        shares = [share.new_empty(share.shape) for _ in range(self._group.size())]
        dist.all_gather(shares, share.contiguous(), group=self._group)
        return torch.cat(shares, dim=-1)


def _own_part(total: int, group: dist.ProcessGroup) -> range:
    return range(total * group.rank() // group.size(), total * (group.rank() + 1) // group.size())


def _choose_styles(layers: nn.Module, ranks: int) -> dict[nn.Module, Style]:
    """Choose how to split each linear layer. One that is left out of the result stays whole."""
    # Splitting the outputs and gathering them at once is right for any projection, fused ones included.
    styles: dict[nn.Module, Style] = {}
    for module in layers.modules():
        if isinstance(module, nn.Linear) and module.out_features % ranks == 0:
            styles[module] = "gathered"

    # In Gemma 4, a layer without keys of its own reads another layer's. Then no layer may hold only some of the heads.
    all_have_keys = all(hasattr(block, "k_proj") for block in layers.modules() if hasattr(block, "q_proj"))
    kinds_of_block = (ATTENTION, MLP) if all_have_keys else (MLP,)

    # Where it is possible, it is cheaper for a block to work on its share throughout and to all-reduce once.
    for block in layers.modules():
        for names in kinds_of_block:
            if _splits_as_a_block(block, names, ranks):
                for name in names[:-1]:
                    styles[getattr(block, name)] = "column"
                styles[getattr(block, names[-1])] = "row"
    return styles


def _splits_as_a_block(block: Any, projections: tuple[str, ...], ranks: int) -> bool:
    """Whether the block has these projections, each rank gets whole heads, and no other weight spans several heads."""
    if not all(isinstance(getattr(block, name, None), nn.Linear) for name in projections):
        return False
    head_size = getattr(block, "head_dim", 1)
    divides_evenly = all(getattr(block, name).out_features % (head_size * ranks) == 0 for name in projections[:-1])
    other_weights = [weight for name, weight in block.named_parameters() if not name.startswith(projections)]
    others_span_one_head = all(weight.shape == (head_size,) for weight in other_weights)
    return divides_evenly and others_span_one_head and not hasattr(block, "sinks")


class ExpertShare(nn.Module):
    """This rank's experts. They serve the tokens that are routed to them, and the ranks all-reduce the results."""

    def __init__(self, experts: Any, part: range, group: dist.ProcessGroup) -> None:
        super().__init__()
        experts.num_experts = len(part)
        self.experts = experts
        self.first = part.start
        self.end = part.stop
        self.group = group

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [tokens, hidden]. `chosen` and `weights` are [tokens, active experts]."""
        token, choice = torch.where((chosen >= self.first) & (chosen < self.end))
        total = torch.zeros_like(hidden, dtype=torch.float32)
        if len(token):
            served = self.experts(hidden[token], chosen[token, choice, None] - self.first, weights[token, choice, None])
            total.index_add_(0, token, served.float())
        total = total.to(hidden.dtype)
        dist.all_reduce(total, group=self.group)
        return total
