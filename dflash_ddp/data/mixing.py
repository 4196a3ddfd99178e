"""An epoch in which each source has its share of the tokens with loss."""

import numpy as np

from dflash_ddp.core.errors import UserError

MOST_GROWTH = 100  # of an epoch over the data


def mix(trained: np.ndarray, source: np.ndarray, weights: list[float], labels: list[str]) -> np.ndarray:
    """The sequences' numbers, each at least once: sources with too few tokens are repeated, and none is thinned out.

    `trained` and `source` hold each sequence's tokens with loss, and its place in `labels`.
    """
    have = np.bincount(source, trained, minlength=len(labels))
    if not have.all():
        raise UserError(f"{labels[have.argmin()]} has a weight in data.weights, but nothing to train on; remove both.")
    wanted = np.array(weights) * (have / weights).max()
    if wanted.sum() > MOST_GROWTH * have.sum():
        passes = wanted / have
        raise UserError(
            f"data.weights={weights} would repeat {labels[passes.argmax()]} {passes.max():,.0f} times in an epoch, "
            f"which may be at most {MOST_GROWTH} times the data. Lower its weight, or give less of the others."
        )
    chosen = []
    for place in range(len(labels)):
        own = np.flatnonzero(source == place)
        passes, rest = divmod(round(wanted[place]), int(have[place]))
        chosen += [np.tile(own, passes), own[_adding_up_to(rest, trained[own])]]
    return np.concatenate(chosen)


def _adding_up_to(total: int, tokens: np.ndarray) -> np.ndarray:
    """A random choice, closed by the one that comes nearest."""
    order = np.random.RandomState(0).permutation(len(tokens))
    count = int(np.searchsorted(np.cumsum(tokens[order]), total, "right"))
    gap, unused = total - tokens[order[:count]].sum(), order[count:]
    nearest = unused[np.abs(tokens[unused] - gap).argmin()]
    return np.append(order[:count], nearest) if abs(tokens[nearest] - gap) < gap else order[:count]
