"""Confidence intervals of 95% for ratios of sums over conversations, by the delta method with Student's t."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Student's t for 95%, by degrees of freedom. It is nearly linear in their inverse.
_STUDENT = {np.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


def ratio_and_influence(tops: Sequence[Any], bottoms: Sequence[int]) -> tuple[float, np.ndarray]:
    """The ratio of their sums, and each conversation's part in that ratio's error."""
    top, bottom = np.array(tops, float), np.array(bottoms, float)
    ratio = top.sum() / bottom.sum()
    return float(ratio), (top - ratio * bottom) / bottom.sum()


def standard_error(influence: np.ndarray) -> float | None:
    """None for a single conversation."""
    count = len(influence)
    return float(np.sqrt(np.square(influence).sum() * count / (count - 1))) if count > 1 else None


def interval_around(value: float, influence: np.ndarray) -> list[float] | None:
    if (error := standard_error(influence)) is None:
        return None
    student = np.interp(1 / (len(influence) - 1), 1 / np.array(list(_STUDENT)), list(_STUDENT.values()))
    return [value - error * float(student), value + error * float(student)]


def paired_difference(ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Our acceptance length less theirs. Both have the tokens and the rounds of the same conversations, in one order.

    What makes a conversation easy for both drafters cancels, so this interval is narrower than their own two suggest.
    """
    ours_length, ours_influence = ratio_and_influence(*zip(*ours, strict=True))
    theirs_length, theirs_influence = ratio_and_influence(*zip(*theirs, strict=True))
    difference = ours_length - theirs_length
    return {"difference": difference, "interval": interval_around(difference, ours_influence - theirs_influence)}
