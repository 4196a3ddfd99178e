"""What is counted over rows. It travels as one float64 vector, so that it adds up on the device and over ranks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Sums(NamedTuple):
    """The vector's parts, in its order."""

    loss: Tensor
    weight: Tensor
    skipped_rows: Tensor
    blocks: Tensor
    accepted: Tensor  # drafts in each block's leading run of correct ones
    decoded_tokens: Tensor  # These two are counted only on held-out greedy answers.
    rounds: Tensor
    correct: Tensor  # [drafts]
    valid: Tensor  # [drafts]

    @classmethod
    def of_row(cls, loss: Tensor, weight: Tensor, correct: Tensor, valid: Tensor) -> "Sums":
        """`correct` and `valid` are [blocks, drafts]."""
        correct = correct & valid
        return cls(
            loss=loss,
            weight=weight,
            skipped_rows=torch.zeros_like(loss),
            blocks=valid.any(1).sum(),
            accepted=correct.cumprod(1).sum(),
            decoded_tokens=torch.zeros_like(loss),
            rounds=torch.zeros_like(loss),
            correct=correct.sum(0),
            valid=valid.sum(0),
        )

    @classmethod
    def viewing(cls, vector: Tensor) -> "Sums":
        return cls(*vector[:_SCALARS], *vector[_SCALARS:].chunk(2))

    def vector(self) -> Tensor:
        return torch.cat([each.double().flatten() for each in self])


_SCALARS = Sums._fields.index("correct")


def zero_sums(drafts: int, device: torch.device) -> Tensor:
    return torch.zeros(_SCALARS + 2 * drafts, dtype=torch.float64, device=device)


@dataclass(frozen=True)
class Totals:
    """The vector, read on the host. A mean over nothing is NaN."""

    loss: float
    weight: float
    skipped_rows: int
    acceptance: float  # 1 plus the leading run of correct drafts; it only estimates that of real decoding
    acceptance_length: float  # that of real greedy decoding
    accuracy: float
    accuracy_by_position: list[float]

    @classmethod
    def read(cls, vector: Tensor) -> "Totals":
        sums = Sums.viewing(vector.cpu())
        return cls(
            loss=float(sums.loss) / (float(sums.weight) or math.nan),
            weight=float(sums.weight),
            skipped_rows=int(sums.skipped_rows),
            acceptance=float(1 + sums.accepted / sums.blocks),
            acceptance_length=float(sums.decoded_tokens / sums.rounds),
            accuracy=float(sums.correct.sum() / sums.valid.sum()),
            accuracy_by_position=(sums.correct / sums.valid).tolist(),
        )
