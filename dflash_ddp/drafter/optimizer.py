"""From summed gradients to new weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.normuon import NorMuon, flops_of_matrix

WSD_FLOOR = 0.1  # of the peak rate
_NOT_FOR_MUON = ("_codebook", "markov_", "confidence_head")  # tables by token, and a single row


def peak_rate(train: TrainSettings, steps: int) -> float:
    return train.lr * min(1, (train.lr_steps or steps) / steps) ** (1 / 3)


def learning_rate(train: TrainSettings, step: int, steps: int, warmup: int) -> float:
    """For step 1..steps: a linear rise over `warmup` steps, perhaps a plateau, then a line or half a cosine."""
    peak = peak_rate(train, steps)
    if step <= warmup:
        return peak * step / warmup
    start = warmup
    if train.schedule in ("wsd", "trapezoid"):
        start = max(warmup, steps - max(1, round(train.decay_share * steps)))
    fallen = max(0, step - 1 - start) / (steps - start)
    if train.schedule in ("linear", "trapezoid"):
        return peak * (1 - fallen)
    floor = WSD_FLOOR if train.schedule == "wsd" else 0.0
    return peak * (floor + (1 - floor) * (1 + math.cos(math.pi * fallen)) / 2)


class _InFloat32(TorchFunctionMode):
    """torch's Muon orthogonalizes in bf16, which most CPUs emulate at a fiftieth of float32's speed."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


def is_for_muon(name: str, parameter: Tensor, train: TrainSettings) -> bool:
    return train.optimizer != "adamw" and parameter.ndim == 2 and not any(part in name for part in _NOT_FOR_MUON)


def state_shapes(name: str, parameter: Tensor, train: TrainSettings) -> dict[str, tuple[int, ...]]:
    if not is_for_muon(name, parameter, train):
        return {"step": (), "exp_avg": parameter.shape, "exp_avg_sq": parameter.shape}
    by_row: dict[str, tuple[int, ...]] = {"row_power": (len(parameter), 1)} if train.optimizer == "normuon" else {}
    return {"momentum_buffer": parameter.shape, **by_row}


def owners(parameters: Mapping[str, Tensor], train: TrainSettings, shards: int) -> dict[str, int]:
    """Which shard steps each parameter. Muon needs whole matrices, and its work is evened out first; then memory."""
    work, memory, found = [0] * shards, [0] * shards, {}

    def cost(name: str) -> tuple[int, int]:
        each = parameters[name]
        size = sum(map(math.prod, state_shapes(name, each, train).values()))
        return flops_of_matrix(each) if is_for_muon(name, each, train) else 0, size

    for name in sorted(parameters, key=cost, reverse=True):
        flops, size = cost(name)
        shard = found[name] = min(range(shards), key=(work if flops else memory).__getitem__)
        work[shard] += flops
        memory[shard] += size
    return {name: found[name] for name in parameters}


class Optimizer:
    """Fused AdamW on the float32 masters; train.optimizer may give the hidden matrices to Muon or NorMuon.

    As one of several `shards`, it holds state for its own parameters, and steps only those.
    """

    def __init__(self, drafter: Drafter, train: TrainSettings, shard: int = 0, shards: int = 1) -> None:
        self.parameters, self.train, self.device = dict(drafter.named_parameters()), train, drafter.fc.weight.device
        self.shard, self.shards, self.owners = shard, shards, owners(self.parameters, train, shards)
        self._own = {name: each for name, each in self.parameters.items() if self.owners[name] == shard}
        hidden = {name: each for name, each in self._own.items() if is_for_muon(name, each, train)}
        self.normuon = NorMuon(hidden if train.optimizer == "normuon" else {}, train.momentum, train.weight_decay)
        # Made now rather than in the first step, so that the warm-up meets the run's true peak of memory.
        self._state: dict[Tensor, dict[str, Tensor]] = {
            each: self.normuon.state.get(each)
            or {part: each.new_zeros(shape) for part, shape in state_shapes(name, each, train).items()}
            for name, each in self._own.items()
        }
        rest = [each for name, each in self._own.items() if name not in hidden]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in rest if each.ndim == 2], "weight_decay": train.weight_decay},
            {"params": [each for each in rest if each.ndim != 2]},
        ]
        self.optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, weight_decay=0.0, fused=True)]
        if train.optimizer == "muon" and hidden:
            shared: dict[str, Any] = {"weight_decay": train.weight_decay, "momentum": train.momentum}
            self.optimizers.append(torch.optim.Muon(hidden.values(), adjust_lr_fn="match_rms_adamw", **shared))
        for optimizer in self.optimizers:
            optimizer.state.update({each: self._state[each] for g in optimizer.param_groups for each in g["params"]})
        self._arithmetic = nullcontext if drafter.fc.weight.is_cuda else _InFloat32

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(_gradients(self.parameters))

    def step(self, lr: float, weight: float, norm: float) -> None:
        """Apply the summed gradient over `weight`, clipped; `norm` is that of this quotient."""
        if not self._own:
            return
        torch._foreach_div_(_gradients(self._own), weight * max(1.0, norm / self.train.max_grad_norm))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            with self._arithmetic():
                optimizer.step()
        self.normuon.step(lr)

    def state(self) -> Mapping[str, Tensor]:
        """This shard's live tensors, by names that do not depend on the split."""
        return {
            f"{name}.{part}": tensor for name, each in self._own.items() for part, tensor in self._state[each].items()
        }

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """By the same names, of all shards."""
        return {
            f"{name}.{part}": shape
            for name, each in self.parameters.items()
            for part, shape in state_shapes(name, each, self.train).items()
        }


def _gradients(parameters: Mapping[str, Tensor]) -> list[Tensor]:
    return [each.grad for each in parameters.values() if each.grad is not None]
