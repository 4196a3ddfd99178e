"""From summed gradients to new weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_ddp.config.training import TrainSettings
from dflash_ddp.drafter.model import Drafter


def learning_rate(train: TrainSettings, step: int, steps: int) -> float:
    """For step 1..steps: a linear rise, then half a cosine. It has no state, so a resumed run cannot lose any."""
    warmup = round(train.warmup_share * steps)
    if step <= warmup:
        return train.lr * step / warmup
    return train.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


class Optimizer:
    """Fused AdamW on the float32 masters."""

    def __init__(self, drafter: Drafter, train: TrainSettings) -> None:
        self.parameters, self.max_grad_norm = dict(drafter.named_parameters()), train.max_grad_norm
        groups = [
            {"params": [each for each in drafter.parameters() if each.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((2, train.weight_decay), (1, 0.0))
        ]
        self.adamw = torch.optim.AdamW(groups, fused=True)
        # Made now rather than in the first step, so that the warm-up meets the run's true peak of memory.
        for parameter in drafter.parameters():
            self.adamw.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([each.grad for each in self.parameters.values() if each.grad is not None])

    def step(self, lr: float, weight: float, norm: float) -> None:
        """Apply the summed gradient over `weight`, clipped; `norm` is that of this quotient."""
        divisor = weight * max(1.0, norm / self.max_grad_norm)
        for group in self.adamw.param_groups:
            group["lr"] = lr
            torch._foreach_div_([parameter.grad for parameter in group["params"]], divisor)
        self.adamw.step()

    def state(self) -> Mapping[str, Tensor]:
        """The live tensors, by names that do not depend on the split."""
        return {
            f"{name}.{part}": tensor
            for name, parameter in self.parameters.items()
            for part, tensor in self.adamw.state[parameter].items()
        }
