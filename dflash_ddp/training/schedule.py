"""Which rows each step has: a pure function, so both roles know it and nothing is negotiated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dflash_ddp.config.training_keys import TrainSettings
from dflash_ddp.features.micro_batch import MicroBatch

MOST_PASSES = 6  # over the data, replay included, that train.min_steps may ask for


@dataclass(frozen=True)
class Schedule:
    """A step holds the same rows and anchors on any split, and however long the run is.

    The target reads one batch of `rows_per_step` rows in each cycle of `replay` steps. The cycle's first step trains on
    that batch, and the others on earlier ones, `replay_lag` batches apart.
    """

    corpus_rows: int
    train: TrainSettings
    seed: int
    steps: range  # those that this attempt makes, counted from 1
    held_out_rows: int = 0
    validate_every: int = 0

    def step(self, number: int) -> list[MicroBatch]:
        """A batch that straddles the end of an epoch goes on into the next."""
        batch, rows, replay = self._batch(number), self.train.rows_per_step, self.train.replay
        # Features that were held when the last attempt ended are gone, so a resumed run has them computed again.
        buffered = any(
            self._batch(earlier) == batch for earlier in range(max(self.steps[0], batch * replay + 1), number)
        )
        replayed_in = number if (number - 1) % replay else 0
        places = range(batch * rows, (batch + 1) * rows)
        return [MicroBatch(place, self._row(place), replayed_in, buffered) for place in places]

    def validation(self, number: int) -> list[MicroBatch]:
        """The held-out rows that follow this step."""
        due = self.validate_every and (number % self.validate_every == 0 or number == self.steps[-1])
        return [MicroBatch(row, row, held_out=True) for row in range(self.held_out_rows if due else 0)]

    def to_compute(self) -> Iterator[MicroBatch]:
        """All that need features from the target, in order."""
        for number in self.steps:
            yield from (batch for batch in self.step(number) + self.validation(number) if not batch.buffered)

    def anchor_random(self, batch: MicroBatch) -> np.random.Generator:
        if batch.held_out:  # The same anchors every time, so that validations compare.
            return np.random.default_rng([0, 2, batch.row])
        return np.random.default_rng([self.seed, 1 + 2 * batch.replayed_in, batch.row, batch.place // self.corpus_rows])

    def _batch(self, step: int) -> int:
        cycle, turn = divmod(step - 1, self.train.replay)
        return max(cycle - turn * self.train.replay_lag, cycle // 2)  # At the start the lag has yet to build up.

    def _row(self, place: int) -> int:
        epoch, index = divmod(place, self.corpus_rows)
        return int(_order(self.seed, epoch, self.corpus_rows)[index])


def total_steps(train: TrainSettings, corpus_rows: int) -> int:
    return train.steps or math.ceil(epochs(train, corpus_rows) * corpus_rows / train.rows_per_step) * train.replay


def epochs(train: TrainSettings, corpus_rows: float) -> int:
    wanted = math.ceil(train.min_steps * train.rows_per_step / (train.replay * corpus_rows))
    return max(train.epochs, min(wanted, MOST_PASSES // train.replay))


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(rows)
