"""The exact greedy acceptance length, without decoding.

Greedy speculative decoding gives the target's own answer, whatever is drafted. So a round's result depends only on
where in that answer it starts, and all starts can be drafted side by side.
"""

from collections.abc import Callable

from torch import Tensor

from dflash_ddp.core.records import Row
from dflash_ddp.drafter.blocks import own_anchors, place_blocks
from dflash_ddp.drafter.learner import Learner


def accepted_drafts(
    learner: Learner, row: Row, features: Tensor, before_pass: Callable[[], None] = lambda: None
) -> dict[int, int]:
    """At each anchor of a row or a chunk. The answers must be the target's greedy ones."""
    anchors, count = own_anchors(row, learner.spec.drafts), learner.train.anchors_per_row
    accepted: dict[int, int] = {}
    for part in anchors.split(count) if len(anchors) else ():
        before_pass()
        drafts = learner.accepted(row, place_blocks(row, part, count, learner.spec), features)
        accepted |= zip(part.tolist(), drafts[: len(part)].tolist(), strict=True)
    return accepted


def walk_rounds(accepted: dict[int, int]) -> list[int]:
    """The tokens that each round gains. `accepted` has the drafts that would stand at each anchor, in rising order."""
    rounds, following = [], 0
    for anchor, kept in accepted.items():
        if anchor >= following:
            rounds.append(kept + (anchor + kept in accepted))  # The target adds a token, unless the answer has ended.
            following = anchor + kept + 1
    return rounds
