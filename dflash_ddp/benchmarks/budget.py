"""How many conversations and epochs a budget of GPU-hours is best spent on."""

from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.distributed.topology import Split
from dflash_ddp.planning.bill import Bill, Rates, Work, bill
from dflash_ddp.planning.small_data import MOST_PASSES

# Twice the passes gain about half as much as twice the data: see docs/recipes.md.
WORTH_OF_PASSES = 0.5


class Spending(NamedTuple):
    conversations: int
    epochs: int
    bill: Bill


def spend(settings: Settings, work: Work, rates: Rates, split: Split, most: int, gpu_hours: float) -> Spending | None:
    """On at most `most` conversations like those of `work`. None if it does not pay for one."""

    def best_for(epochs: int) -> Spending:
        asked = replace(settings, train=replace(settings.train, epochs=epochs, steps=None, min_steps=0))

        def cost(conversations: int) -> Bill:
            return bill(asked, work.part(conversations / work.conversations), rates, split)

        count = bisect_right(range(1, most + 1), gpu_hours, key=lambda each: cost(each).total)
        return Spending(count, epochs, cost(max(1, count)))

    choices = map(best_for, range(1, max(1, MOST_PASSES // settings.train.replay) + 1))
    best = max(choices, key=lambda each: each.conversations * each.epochs**WORTH_OF_PASSES)
    return best if best.conversations else None
