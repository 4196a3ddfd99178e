"""One copy of the target over several ranks, by tensor parallelism.

Every rank holds the whole residual stream, so taps, logits and decoding work as on one rank.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash_ddp.core.errors import UserError
from dflash_ddp.target.piecewise import Keeping
from dflash_ddp.target.taps import decoder_of

# The projections that open a block, and the one that closes it.
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")

# A rank has a share of a projection's outputs, which it keeps or gathers; or a share of its inputs, and sums.
Style = Literal["outputs", "gathered", "inputs"]


class Sharding:
    """Each rank cuts its own share from the files, so nothing is sent. Embedding and head stay whole."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup) -> None:
        self._device, self._group = device, group
        self._styles: dict[nn.Module, Style] = {}
        self._mixtures: list[Any] = []

    def keeping(self, model: Any) -> Keeping:
        layers, ranks = decoder_of(model).layers, self._group.size()
        # A layer without keys of its own reads another's (Gemma 4), so then no layer may hold a share of the heads.
        own_keys = all(hasattr(block, "k_proj") for block in layers.modules() if hasattr(block, "q_proj"))
        self._styles = _styles(layers, ranks, (ATTENTION, MLP) if own_keys else (MLP,))
        kept: dict[tuple[nn.Module, str], Callable[[Tensor], Tensor]] = {
            (owner, name): lambda whole: whole.to(self._device, copy=True)
            for owner in layers.modules()
            for name, _ in owner.named_parameters(recurse=False)
        }
        for linear, style in self._styles.items():
            kept[linear, "weight"] = partial(self._share, axis=int(style == "inputs"))
            kept[linear, "bias"] = self._counted_once if style == "inputs" else self._share
        for owner in layers.modules():
            if isinstance(getattr(experts := getattr(owner, "experts", nn.Module()), "down_proj", None), nn.Parameter):
                if (total := len(experts.down_proj)) < ranks:  # type: ignore[arg-type]
                    raise UserError(f"target.gpus={ranks} is more than the target's {total} experts a layer; lower it.")
                self._mixtures.append((owner, _own_part(total, self._group)))
                kept |= {(experts, name): self._share for name, _ in experts.named_parameters(recurse=False)}
        return kept

    def finish(self) -> None:
        for linear, style in self._styles.items():
            if style != "outputs":
                linear.register_forward_hook(self._sum if style == "inputs" else self._gather)
        for owner, part in self._mixtures:
            owner.experts = ExpertShare(owner.experts, part, self._group)

    def _share(self, whole: Tensor, axis: int = 0) -> Tensor:
        part = _own_part(whole.shape[axis], self._group)
        return whole.narrow(axis, part.start, len(part)).to(self._device, copy=True).contiguous()

    def _counted_once(self, bias: Tensor) -> Tensor:
        return bias * (self._group.rank() == 0)

    def _sum(self, _linear: nn.Module, _inputs: Any, output: Tensor) -> None:
        dist.all_reduce(output, group=self._group)

    def _gather(self, _linear: nn.Module, _inputs: Any, share: Tensor) -> Tensor:
        shares = [share.new_empty(share.shape) for _ in range(self._group.size())]
        dist.all_gather(shares, share.contiguous(), group=self._group)
        return torch.cat(shares, dim=-1)


def _own_part(total: int, group: dist.ProcessGroup) -> range:
    return range(total * group.rank() // group.size(), total * (group.rank() + 1) // group.size())


def _styles(layers: nn.Module, ranks: int, blocks: tuple[tuple[str, ...], ...]) -> dict[nn.Module, Style]:
    linears = [module for module in layers.modules() if isinstance(module, nn.Linear)]
    # Right for any projection, fused ones included: split its outputs, and gather them at once.
    styles: dict[nn.Module, Style] = {linear: "gathered" for linear in linears if linear.out_features % ranks == 0}
    # Cheaper where it applies: the block works on its share throughout, and sums once at the end.
    for block in layers.modules():
        for names in blocks:
            *opening, closing = projections = [getattr(block, name, nn.Module()) for name in names]
            if all(isinstance(each, nn.Linear) for each in projections) and _divides(block, names, ranks):
                styles.update(dict.fromkeys(opening, "outputs"))
                styles[closing] = "inputs"
    return styles


def _divides(block: Any, projections: tuple[str, ...], ranks: int) -> bool:
    """Whether each rank gets whole heads, and the block has no other weight that spans heads or channels."""
    unit = getattr(block, "head_dim", 1)
    others = (weight for name, weight in block.named_parameters() if not name.startswith(projections))
    even = all(getattr(block, each).out_features % (unit * ranks) == 0 for each in projections[:-1])
    return even and all(weight.shape == (unit,) for weight in others) and not hasattr(block, "sinks")


class ExpertShare(nn.Module):
    """This rank's experts serve the tokens routed to them, and the ranks sum the results."""

    def __init__(self, experts: Any, part: range, group: dist.ProcessGroup) -> None:
        super().__init__()
        experts.num_experts = len(part)
        self.experts, self.first, self.end, self.group = experts, part.start, part.stop, group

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
