"""Which conversations are kept out of training, so that no question stands on both sides."""

from collections import deque
from typing import NamedTuple

import numpy as np

MOST_HELD_OUT = 5  # one conversation in this many, of each source
_MARGIN = 4  # times the number wanted: the groups that are looked at, and the size of the largest


class Candidates(NamedTuple):
    questions: np.ndarray  # the hashes of what the user says, in all conversations one after another
    counts: np.ndarray  # [conversations] how many of those each has; at least one
    source: np.ndarray  # [conversations]
    marked: np.ndarray  # [conversations] bool. In a source that has marks, only groups with one are chosen.


class Group(NamedTuple):
    """Conversations that go to one side together."""

    members: np.ndarray  # their numbers, a marked one first
    opens_alike: bool  # with too many others, so that a later question tells it from them


def hold_out(candidates: Candidates, wanted: int, weights: list[float] | None = None) -> list[Group]:
    """Sources take turns, in proportion to their weights or else their sizes. Small groups come first."""
    source, sizes = candidates.source, np.bincount(candidates.source, minlength=len(weights or []))
    most = sizes // MOST_HELD_OUT
    room, largest = min(wanted, most.sum()), min(_MARGIN * wanted, most.sum())
    if not room:
        return []
    waiting = _groups_by_source(candidates, largest, _MARGIN * wanted)
    shares, held, chosen, too_large = np.array(weights or sizes), np.zeros_like(sizes), list[Group](), []
    while waiting and held.sum() < room:
        behind = min(waiting, key=lambda each: held[each] / shares[each])
        group = waiting[behind].popleft()
        if not waiting[behind]:
            del waiting[behind]
        if ((after := held + np.bincount(source[group.members], minlength=len(sizes))) > most).any():
            continue
        if (excess := after.sum() - room) <= 0:
            chosen.append(group)
            held = after
            continue
        for place, other in enumerate(chosen):  # In place of a smaller one, it may make the count exact.
            if len(other.members) == excess and source[other.members[0]] == behind:
                return [*chosen[:place], *chosen[place + 1 :], group]
        too_large.append(group)
    return chosen or too_large[:1]


def _groups_by_source(candidates: Candidates, largest: int, count: int) -> dict[int, deque[Group]]:
    """For each source `count` groups, chosen by their hashes: the order of the data does not matter."""
    group, depth = _groups(candidates, largest)
    sizes, order = np.bincount(group), np.lexsort([~candidates.marked, group])
    numbers = np.flatnonzero(sizes)
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    first = order[bounds[numbers]]
    in_marked_source = np.isin(candidates.source, candidates.source[candidates.marked])
    # A group with an unmarked conversation of such a source and no marked one would hold out a sampled answer.
    needs_mark = np.bincount(group, in_marked_source)[numbers] > 0
    eligible = (sizes[numbers] <= largest) & (candidates.marked[first] | ~needs_mark)
    found = {}
    for source in np.unique(candidates.source[first[eligible]]).tolist():
        own = np.flatnonzero(eligible & (candidates.source[first] == source))
        own = own[np.argsort(depth[first[own]] > 0, kind="stable")[:count]]
        groups = [Group(order[bounds[numbers[i]] : bounds[numbers[i] + 1]], bool(depth[first[i]])) for i in own]
        found[source] = deque(sorted(groups, key=lambda each: (each.opens_alike, len(each.members))))
    return found


def _groups(candidates: Candidates, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Each conversation's group, numbered in the order of the hashes, and how many of its questions were passed over.

    Its own question is its first that does not open more than `largest` conversations, as "Hi" or a worked example
    may. It joins the others with that question, and those whose own question it asks later.
    """
    questions, counts = candidates.questions, candidates.counts
    first, depth = np.cumsum(counts, dtype=np.int64) - counts, np.zeros(len(counts), np.int64)
    while True:
        own, group, sizes = np.unique(questions[first + depth], return_inverse=True, return_counts=True)
        if not (common := (sizes[group] > largest) & (depth + 1 < counts)).any():
            break
        depth += common
    asker = np.repeat(np.arange(len(counts)), counts)
    again = np.flatnonzero((np.arange(len(questions)) > (first + depth)[asker]) & np.isin(questions, own))
    other = np.searchsorted(own, questions[again])
    rare = np.bincount(other, minlength=len(own))[other] + sizes[other] <= largest  # "Go on" is no question.
    return _joined(len(own), np.stack([group[asker[again]], other])[:, rare])[group], depth


def _joined(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the lowest that `pairs` [2, edges] connect it with."""
    lowest = np.arange(count)
    while (lowest[pairs[0]] != lowest[pairs[1]]).any():
        ends = lowest[pairs]
        np.minimum.at(lowest, ends.max(0), ends.min(0))
        while (lowest[lowest] != lowest).any():
            lowest = lowest[lowest]
    return lowest
