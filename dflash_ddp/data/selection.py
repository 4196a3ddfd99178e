"""The choice of what is trained on: which answers are repeats, what is held out, and how often a source is used.

These are pure functions of arrays. Their results must not change, since a lost corpus has to be built the same again.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from dflash_ddp.core.errors import UserError

HELD_OUT_DIVISOR = 5  # At most a fifth of a source is held out.
_MARGIN = 4  # The groups that are considered, and the size of the largest, may be this many times the number wanted.
_MOST_GROWTH = 100  # Weights may make an epoch this many times as long as the data.


def repeated_answers(answers: np.ndarray, source: np.ndarray, sequence_length: np.ndarray) -> np.ndarray:
    """Return a mask of the answers that repeat another answer of their source, as a log does with every later request.

    `answers` has the fields of `Span` and `AnswerHash`. The other arrays also have one value for each answer. Of equal
    answers one stays: an uncut one if possible, and the one in the longest sequence, which covers the earlier stages.
    """
    said = answers["said"] + source.astype(np.uint64)
    thought = answers["thought"]
    # A client may send an answer back as history, without the reasoning that it was written with.
    is_stripped_copy = (thought == 0) & ~answers["last"] & np.isin(said, said[thought != 0])
    answer_length = answers["stop"] - answers["start"]
    order = np.lexsort([-sequence_length, -answer_length, is_stripped_copy, thought, said])  # The last key leads.
    equals_previous = (said[order[1:]] == said[order[:-1]]) & (thought[order[1:]] == thought[order[:-1]])
    repeated = is_stripped_copy.copy()
    repeated[order[1:][equals_previous]] = True
    return repeated & (answers["said"] != 0)  # Records of text or tokens have no hash, and are never repeats.


class Candidates(NamedTuple):
    """The conversations from which some are held out."""

    questions: np.ndarray  # the hashes of what the user says, in all conversations one after another
    counts: np.ndarray  # [conversations] how many of those hashes each conversation has, which is at least one
    source: np.ndarray  # [conversations]
    marked: np.ndarray  # [conversations] bool. In a source that has marks, only groups with a mark are chosen.


class Group(NamedTuple):
    """Conversations that share a question, and so must all be trained on or all be held out."""

    members: np.ndarray  # their numbers, with a marked conversation first
    opens_alike: bool  # whether their first question is so common that a later question had to define the group


def hold_out(candidates: Candidates, wanted: int, weights: list[float] | None = None) -> list[Group]:
    """Choose groups with about `wanted` conversations in all, so that no question is both trained on and held out.

    Sources take turns, in proportion to their weights or else to their sizes. Small groups come first.
    """
    source = candidates.source
    sizes = np.bincount(source, minlength=len(weights or []))
    limits = sizes // HELD_OUT_DIVISOR
    goal = min(wanted, limits.sum())
    if not goal:
        return []
    largest = min(_MARGIN * wanted, limits.sum())
    waiting = _groups_by_source(candidates, largest, count=_MARGIN * wanted)
    shares = np.array(weights or sizes)
    held = np.zeros_like(sizes)
    chosen: list[Group] = []
    too_large = []
    while waiting and held.sum() < goal:
        furthest_behind = min(waiting, key=lambda each: held[each] / shares[each])
        group = waiting[furthest_behind].popleft()
        if not waiting[furthest_behind]:
            del waiting[furthest_behind]
        held_with_group = held + np.bincount(source[group.members], minlength=len(sizes))
        if (held_with_group > limits).any():
            continue
        excess = held_with_group.sum() - goal
        if excess <= 0:
            chosen.append(group)
            held = held_with_group
            continue
        for place, other in enumerate(chosen):  # In place of a smaller group, this one may make the count exact.
            if len(other.members) == excess and source[other.members[0]] == furthest_behind:
                return [*chosen[:place], *chosen[place + 1 :], group]
        too_large.append(group)
    return chosen or too_large[:1]


def marked_groups(candidates: Candidates) -> list[Group]:
    """Return the groups of the marked conversations, for a corpus whose held-out ones were chosen before it."""
    places = np.flatnonzero(candidates.marked)
    if not len(places):
        return []
    questions = candidates.questions[np.repeat(candidates.marked, candidates.counts)]
    group_of, passed_over = _group_by_question(
        Candidates(questions, *(each[places] for each in candidates[1:])), largest=max(1, len(places) // _MARGIN)
    )
    members = (np.flatnonzero(group_of == number) for number in np.unique(group_of))
    return [Group(places[each], bool(passed_over[each[0]])) for each in members]


def key_questions(questions: np.ndarray, counts: np.ndarray, largest: int) -> np.ndarray:
    """Return the place in `questions` of each conversation's key. The arguments are as in `Candidates`.

    The key is its first question that does not open more than `largest` conversations, as "Hi" or a worked example may.
    """
    ends = np.cumsum(counts, dtype=np.int64)
    keys = ends - counts
    while True:
        _, group_of, sizes = np.unique(questions[keys], return_inverse=True, return_counts=True)
        is_too_common = (sizes[group_of] > largest) & (keys + 1 < ends)
        if not is_too_common.any():
            return keys
        keys[is_too_common] += 1


def _groups_by_source(candidates: Candidates, largest: int, count: int) -> dict[int, deque[Group]]:
    """Return up to `count` groups of each source. They are chosen by hash, so the order of the data does not matter."""
    group_of, passed_over = _group_by_question(candidates, largest)
    sizes = np.bincount(group_of)
    by_group = np.lexsort([~candidates.marked, group_of])  # the conversations, with each group's marked ones first
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    numbers = np.flatnonzero(sizes)  # Groups that were joined to another have left their numbers unused.
    leaders = by_group[bounds[numbers]]
    opens_alike = passed_over[leaders] > 0

    # In a source with marks, a group without a marked conversation would hold out an answer that was sampled.
    in_marked_source = np.isin(candidates.source, candidates.source[candidates.marked])
    needs_mark = np.bincount(group_of, in_marked_source)[numbers] > 0
    eligible = (sizes[numbers] <= largest) & (candidates.marked[leaders] | ~needs_mark)

    waiting = {}
    for source in np.unique(candidates.source[leaders[eligible]]).tolist():
        places = np.flatnonzero(eligible & (candidates.source[leaders] == source))
        places = places[np.argsort(opens_alike[places], kind="stable")[:count]]
        groups = []
        for place in places:
            number = numbers[place]
            groups.append(Group(by_group[bounds[number] : bounds[number + 1]], bool(opens_alike[place])))
        waiting[source] = deque(sorted(groups, key=lambda group: (group.opens_alike, len(group.members))))
    return waiting


def _group_by_question(candidates: Candidates, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each conversation's group, numbered in the order of the hashes, and how many questions it passed over.

    A conversation is grouped with the conversations that have the same key, and with those whose key it asks later.
    """
    questions = candidates.questions
    counts = candidates.counts
    first = np.cumsum(counts, dtype=np.int64) - counts
    passed_over = key_questions(questions, counts, largest) - first
    keys, group_of, sizes = np.unique(questions[first + passed_over], return_inverse=True, return_counts=True)

    asker = np.repeat(np.arange(len(counts)), counts)  # the conversation of each question
    is_after_key = np.arange(len(questions)) > (first + passed_over)[asker]
    asked_later = np.flatnonzero(is_after_key & np.isin(questions, keys))
    asking_group = group_of[asker[asked_later]]
    asked_group = np.searchsorted(keys, questions[asked_later])
    # A common follow-up such as "Go on" must not join everything into one group.
    times_asked = np.bincount(asked_group, minlength=len(keys)) + sizes
    is_rare = times_asked[asked_group] <= largest
    edges = np.stack([asking_group, asked_group])[:, is_rare]
    return _connected_components(len(keys), edges)[group_of], passed_over


def _connected_components(count: int, edges: np.ndarray) -> np.ndarray:
    """Return, for each of `count` nodes, the lowest node that the `edges` [2, edges] connect it with."""
    lowest = np.arange(count)
    while (lowest[edges[0]] != lowest[edges[1]]).any():
        ends = lowest[edges]
        np.minimum.at(lowest, ends.max(0), ends.min(0))
        while (lowest[lowest] != lowest).any():
            lowest = lowest[lowest]
    return lowest


def mix(trained: np.ndarray, source: np.ndarray, weights: list[float], labels: list[str]) -> np.ndarray:
    """Return the numbers of an epoch's sequences, such that each source has its share of the tokens with loss.

    Every sequence occurs at least once: sources with too few tokens are repeated, and none is thinned out. `trained`
    holds each sequence's tokens with loss, and `source` holds its place in `labels`.
    """
    available = np.bincount(source, trained, minlength=len(labels))
    if not available.all():
        empty = labels[available.argmin()]
        raise UserError(f"{empty} has a weight in data.weights, but nothing to train on; remove both.")
    wanted = np.array(weights) * (available / weights).max()
    if wanted.sum() > _MOST_GROWTH * available.sum():
        passes = wanted / available
        raise UserError(
            f"data.weights={weights} would repeat {labels[passes.argmax()]} {passes.max():,.0f} times in an epoch, "
            f"which may be at most {_MOST_GROWTH} times the data. Lower its weight, or give less of the others."
        )
    chosen = []
    for place in range(len(labels)):
        numbers = np.flatnonzero(source == place)
        whole_passes, rest = divmod(round(wanted[place]), int(available[place]))
        chosen.append(np.tile(numbers, whole_passes))
        chosen.append(numbers[_sample_adding_up_to(rest, trained[numbers])])
    return np.concatenate(chosen)


def _sample_adding_up_to(total: int, tokens: np.ndarray) -> np.ndarray:
    """Choose sequences at random while they fit in `total` tokens, and then the one that best closes the gap."""
    order = np.random.RandomState(0).permutation(len(tokens))
    count = int(np.searchsorted(np.cumsum(tokens[order]), total, "right"))
    chosen = order[:count]
    unused = order[count:]
    gap = total - tokens[chosen].sum()
    nearest = unused[np.abs(tokens[unused] - gap).argmin()]
    return np.append(chosen, nearest) if abs(tokens[nearest] - gap) < gap else chosen
