"""How long a run's steps take on a given split. The planner and the advice in the log both reckon with this."""

import math
from dataclasses import dataclass

from dflash_ddp.config import Settings
from dflash_ddp.distributed.topology import Split


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    target_row: float  # one copy of the target reads a row
    drafter_row: float  # forward and backward
    step: float = 0.0  # what a drafter does once in a step, and cannot overlap
    shards: int = 1  # the most drafters among which that divides
    transfers: float = 0.0  # in a step, that nothing hides
    in_chunks: bool = False  # A long row's chunks all come from one target, so a drafter keeps only one busy.

    def cycle_s(self, split: Split, rows: int, replay: int) -> float:
        """For the target to read `rows` rows, and the drafters to make `replay` steps of them."""
        targets = min(len(split.senders), split.drafters) if self.in_chunks else len(split.senders)
        reading = rows * self.target_row / targets * (replay if self.in_chunks else 1)
        learning = self.learning_s(split.drafters, rows, replay)
        return reading + learning if split.world == 1 else max(reading, learning)

    def learning_s(self, drafters: int, rows: int, replay: int) -> float:
        step = self.step / min(drafters, self.shards) + self.transfers
        return replay * (math.ceil(rows / drafters) * self.drafter_row + step)


def most_shards(settings: Settings) -> int:
    """The largest matrix, which is not divided, is about an eighth of the optimizer's work."""
    return 8 if settings.topology.shard_optimizer else 1


def possible_splits(world: int, target_gpus: int) -> list[Split]:
    if world == 1:
        return [Split(1, 1)]
    return [
        Split(world, drafters, target_gpus) for drafters in range(1, world) if (world - drafters) % target_gpus == 0
    ]


def advice(split: Split, rows: int, replay: int, drafter_wait: float, target_wait: float) -> str | None:
    """What to change, given the shares of the time that each role has waited."""
    if not split.has_target and drafter_wait >= 0.15:
        return (
            f"Drafters wait {drafter_wait:.0%} of the time for hidden states. More servers or a faster disk would "
            f"help, and so would a higher features.rows_ahead; or, in a new run, train.replay={replay + 1}."
        )
    if split.world == 1 or max(drafter_wait, target_wait) < 0.15:
        return None
    costs = Costs(
        target_row=(1 - target_wait) * len(split.senders) / rows,
        drafter_row=(1 - drafter_wait) / replay / math.ceil(rows / split.drafters),
    )
    best = min(possible_splits(split.world, split.target_gpus), key=lambda each: costs.cycle_s(each, rows, replay))
    gain = costs.cycle_s(split, rows, replay) / (costs.cycle_s(best, rows, replay) or math.nan)
    said = f"Drafters wait {drafter_wait:.0%} of the time, and targets {target_wait:.0%}."
    if gain > 1.05:
        return f"{said} topology.drafters={best.drafters} should be {gain:.2f}x as fast; the run can resume with it."
    if (1 - drafter_wait) * (replay + 1) / replay <= 1:
        return f"{said} No other split is faster; in a new run, train.replay={replay + 1} would use the idle drafters."
    return f"{said} No other split of {split.world} ranks is faster."
