"""What is counted over rows. It travels as one float64 vector, so that it adds up on the device and over ranks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def totals_size(drafts: int) -> int:
    return 5 + 2 * drafts


def row_totals(loss: Tensor, weight: Tensor, correct: Tensor, valid: Tensor, skipped: Tensor) -> Tensor:
    """`correct` and `valid` are [blocks, drafts]."""
    correct = correct & valid
    accepted = correct.cumprod(1).sum()
    counts = loss, weight, skipped, valid.any(1).sum(), accepted, correct.sum(0), valid.sum(0)
    return torch.cat([each.double().flatten() for each in counts])


@dataclass(frozen=True)
class Totals:
    """The vector, read on the host. A mean over nothing is NaN."""

    loss: float
    weight: float
    skipped_rows: int
    acceptance: float  # 1 plus the leading run of correct drafts; it only estimates that of real decoding
    accuracy: float
    accuracy_by_position: list[float]

    @classmethod
    def read(cls, vector: list[float]) -> "Totals":
        loss, weight, skipped, blocks, accepted, *by_position = vector
        correct, valid = by_position[: len(by_position) // 2], by_position[len(by_position) // 2 :]
        return cls(
            loss=loss / (weight or math.nan),
            weight=weight,
            skipped_rows=int(skipped),
            acceptance=1 + accepted / (blocks or math.nan),
            accuracy=sum(correct) / (sum(valid) or math.nan),
            accuracy_by_position=[right / (all_ or math.nan) for right, all_ in zip(correct, valid, strict=True)],
        )
