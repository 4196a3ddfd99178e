"""Which sequences share a row."""

from bisect import bisect_right
from collections import defaultdict, deque

import numpy as np

_SEED = 0  # not the run's seed: runs that differ only in that share a corpus


def pack(lengths: np.ndarray, row_tokens: int) -> tuple[list[int], list[int]]:
    """The sequences' numbers, row after row, and where each row starts among them (then their count).

    Sequences enter in random order, so that a row mixes sources and lengths. When the next does not fit, the
    longest ones that still do close the gap. One that is longer than a row stands alone.
    """
    order = np.random.RandomState(_SEED).permutation(len(lengths))  # numpy promises this generator's stream
    numbers, sizes = order.tolist(), lengths[order].tolist()
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for number, length in zip(numbers, sizes, strict=True):
        waiting[length].append(number)
    available = sorted(waiting)
    packed: list[int] = []

    def take(length: int) -> int:
        packed.append(waiting[length].popleft())
        if not waiting[length]:
            del available[bisect_right(available, length) - 1]
        return length

    row_starts, room = [], 0
    for number, length in zip(numbers, sizes, strict=True):
        if not waiting[length] or waiting[length][0] != number:
            continue  # It has closed an earlier row's gap.
        if length > room:
            while fitting := bisect_right(available, room):
                room -= take(available[fitting - 1])
            row_starts.append(len(packed))
            room = row_tokens
        room -= take(length)
    return packed, [*row_starts, len(packed)]
