"""From rounds to acceptance lengths, with 95% confidence intervals over conversations."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dflash_ddp.evaluation.prompts import Case
from dflash_ddp.evaluation.scoring import Rounds
from dflash_ddp.reporting.intervals import interval_around, ratio_and_influence, standard_error

SHORTEST_CONTEXT = 256  # The first range of context lengths ends here, and each later one is twice as long.


class Scored(NamedTuple):
    case: Case
    turns: list[Rounds]

    def gains(self, count: int = -1) -> np.ndarray:
        """Of all its rounds. `count` is a place among the numbers of drafts."""
        return np.array([gained for turn in self.turns for gained in turn[count]], np.int64)

    def contexts(self) -> np.ndarray:
        """The tokens before each of its rounds, with the whole block."""
        pairs = zip(self.case.turns, self.turns, strict=True)
        return np.concatenate([len(turn.prompt) + np.cumsum([1, *rounds[-1]])[:-1] for turn, rounds in pairs])


def pooled(scored: Sequence[Scored], gains: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The gains of each distinct conversation. Copies of one are no further evidence, and must narrow no interval."""
    groups = dict[tuple, list[np.ndarray]]()
    for each, gained in zip(scored, gains, strict=True):
        groups.setdefault(tuple(tuple(turn.prompt) for turn in each.case.turns), []).append(gained)
    return list(map(np.concatenate, groups.values()))


def acceptance(gains: Sequence[np.ndarray]) -> dict[str, Any]:
    """`gains` has each conversation's rounds, which are not independent of one another."""
    gains = [each for each in gains if len(each)]
    if not gains:
        return {"acceptance_length": None, "interval": None, "rounds": 0}
    length, influence = ratio_and_influence([each.sum() for each in gains], list(map(len, gains)))
    return {"acceptance_length": length, "interval": interval_around(length, influence), "rounds": sum(map(len, gains))}


def by_position(gains: Sequence[np.ndarray], drafts: int) -> list[tuple[float, float | None]]:
    """The share of the rounds that keep each draft, with its standard error."""
    gains = [each for each in gains if len(each)]
    slots = range(1, drafts + 1) if gains else ()
    shares = [ratio_and_influence([(each > slot).sum() for each in gains], list(map(len, gains))) for slot in slots]
    return [(share, standard_error(influence)) for share, influence in shares]


def by_conversation(scored: Sequence[Scored]) -> list[list[int]]:
    """The tokens and the rounds of each distinct one, from which another drafter's result is paired with this one."""
    return [[int(gains.sum()), len(gains)] for gains in pooled(scored, map(Scored.gains, scored))]


def summary(scored: Sequence[Scored]) -> dict[str, Any]:
    """With the whole block."""
    means = [np.mean(turn[-1]) for each in scored for turn in each.turns if turn[-1]]
    counted = {"conversations": len(scored), "prompts": sum(len(each.turns) for each in scored)}
    return (
        acceptance(pooled(scored, map(Scored.gains, scored)))
        | counted
        | {"mean_of_prompts": float(np.mean(means)) if means else None}
    )


def by_category(scored: Sequence[Scored]) -> list[dict[str, Any]]:
    names = dict.fromkeys(each.case.category for each in scored)
    if not any(names):
        return []
    return [{"category": name} | summary([each for each in scored if each.case.category == name]) for name in names]


def by_context(scored: Sequence[Scored]) -> list[dict[str, Any]]:
    """Each range of context lengths holds `least`, but not `below`."""
    rounds, ranges, least = [(each.gains(), each.contexts()) for each in scored], [], 0
    while any((contexts >= least).any() for _, contexts in rounds):
        below = max(SHORTEST_CONTEXT, 2 * least)
        in_range = [gains[(least <= contexts) & (contexts < below)] for gains, contexts in rounds]
        within = acceptance(pooled(scored, in_range))
        ranges += [{"least": least, "below": below} | within] if within["rounds"] else []
        least = below
    return ranges


def by_drafts(scored: Sequence[Scored], counts: Sequence[int]) -> list[dict[str, Any]]:
    found = []
    for place, count in enumerate(counts):
        gains = pooled(scored, [each.gains(place) for each in scored])
        shares = by_position(gains, count)
        positions = {"by_position": [share for share, _ in shares], "position_errors": [error for _, error in shares]}
        found.append({"drafts": count} | acceptance(gains) | positions)
    return found


def lengths_by_drafts(scored: Sequence[Scored], counts: Sequence[int]) -> list[dict[str, Any]]:
    return [
        {"drafts": count} | acceptance(pooled(scored, [each.gains(place) for each in scored]))
        for place, count in enumerate(counts)
    ]
