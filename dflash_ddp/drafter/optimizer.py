"""From summed gradients to new weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dflash_ddp.config.training_keys import TrainSettings
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.normuon import NorMuon

WSD_FLOOR = 0.1  # of the peak rate
_NOT_FOR_MUON = ("_codebook", "markov_", "confidence_head")  # tables by token, and a single row


def learning_rate(train: TrainSettings, step: int, steps: int, warmup: int) -> float:
    """For step 1..steps: a linear rise over `warmup` steps, then a line or half a cosine. WSD puts that off."""
    if step <= warmup:
        return train.lr * step / warmup
    start, floor = warmup, 0.0
    if train.schedule == "wsd":
        start, floor = max(warmup, steps - max(1, round(train.decay_share * steps))), WSD_FLOOR
    fallen = max(0, step - 1 - start) / (steps - start)
    if train.schedule == "linear":
        return train.lr * (1 - fallen)
    return train.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * fallen)) / 2)


class _InFloat32(TorchFunctionMode):
    """torch's Muon orthogonalizes in bf16, which most CPUs emulate at a fiftieth of float32's speed."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


class Optimizer:
    """Fused AdamW on the float32 masters; train.optimizer may give the hidden matrices to Muon or NorMuon."""

    def __init__(self, drafter: Drafter, train: TrainSettings) -> None:
        self.parameters, self.max_grad_norm = dict(drafter.named_parameters()), train.max_grad_norm
        hidden: dict[str, Tensor] = {}
        matrices: list[Tensor] = []
        vectors: list[Tensor] = []
        # Made now rather than in the first step, so that the warm-up meets the run's true peak of memory.
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        for name, each in self.parameters.items():
            if train.optimizer != "adamw" and each.ndim == 2 and not any(part in name for part in _NOT_FOR_MUON):
                hidden[name] = each
            else:
                (matrices if each.ndim == 2 else vectors).append(each)
                moments = {"exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.zeros_like(each)}
                self._state[each] = {"step": each.new_zeros(())} | moments
        groups: list[dict[str, Any]] = [{"params": matrices, "weight_decay": train.weight_decay}, {"params": vectors}]
        self.optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, weight_decay=0.0, fused=True)]
        self.normuon = NorMuon(hidden if train.optimizer == "normuon" else {}, train.momentum, train.weight_decay)
        self._state |= self.normuon.state
        if train.optimizer == "muon":
            self._state |= {each: {"momentum_buffer": torch.zeros_like(each)} for each in hidden.values()}
            shared: dict[str, Any] = {"weight_decay": train.weight_decay, "momentum": train.momentum}
            self.optimizers.append(torch.optim.Muon(hidden.values(), adjust_lr_fn="match_rms_adamw", **shared))
        for optimizer in self.optimizers:
            optimizer.state.update({each: self._state[each] for g in optimizer.param_groups for each in g["params"]})
        self._arithmetic = nullcontext if drafter.fc.weight.is_cuda else _InFloat32

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients())

    def step(self, lr: float, weight: float, norm: float) -> None:
        """Apply the summed gradient over `weight`, clipped; `norm` is that of this quotient."""
        torch._foreach_div_(self._gradients(), weight * max(1.0, norm / self.max_grad_norm))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            with self._arithmetic():
                optimizer.step()
        self.normuon.step(lr)

    def state(self) -> Mapping[str, Tensor]:
        """The live tensors, by names that do not depend on the split."""
        named = self.parameters.items()
        return {f"{name}.{part}": tensor for name, each in named for part, tensor in self._state[each].items()}

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self.parameters.values() if each.grad is not None]
