"""Which conversations are held out, and which share a row."""

from bisect import bisect_right
from collections import defaultdict, deque

import numpy as np

_SEED = 0  # not the run's seed: runs that differ only in that share a corpus
MOST_HELD_OUT = 5  # one conversation in this many


def hold_out(openings: np.ndarray, candidates: list[int], wanted: int) -> list[int]:
    """The openings to keep out of training. Each takes with it every conversation that opens alike."""
    values, counts = np.unique(openings, return_counts=True)
    sizes = counts[np.searchsorted(values, np.array(candidates, np.uint64))].tolist()
    room, chosen = min(wanted, len(openings) // MOST_HELD_OUT), []
    for size, opening in sorted(zip(sizes, candidates, strict=True)):
        if size <= room:
            chosen.append(opening)
            room -= size
    return chosen


def pack(lengths: np.ndarray, row_tokens: int) -> tuple[list[int], list[int]]:
    """The conversations' numbers, row after row, and where each row starts among them (then their count).

    Conversations enter in random order, so that a row mixes sources and lengths. When the next does not fit, the
    longest ones that still do close the gap.
    """
    order = np.random.RandomState(_SEED).permutation(len(lengths))  # numpy promises this generator's stream
    queue = list(zip(order.tolist(), lengths[order].tolist(), strict=True))
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for number, length in queue:
        waiting[length].append(number)
    available = sorted(waiting)
    packed: list[int] = []

    def take(length: int) -> int:
        packed.append(waiting[length].popleft())
        if not waiting[length]:
            del available[bisect_right(available, length) - 1]
        return length

    row_starts, room = [], 0
    for number, length in queue:
        if not waiting[length] or waiting[length][0] != number:
            continue  # It has closed an earlier row's gap.
        if length > room:
            while fitting := bisect_right(available, room):
                room -= take(available[fitting - 1])
            row_starts.append(len(packed))
            room = row_tokens
        room -= take(length)
    return packed, [*row_starts, len(packed)]
