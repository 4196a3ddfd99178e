"""Which row goes where in which step: a pure function, so both roles know it and nothing is negotiated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from dflash_ddp.config.training import TrainSettings
from dflash_ddp.ranks.topology import Split


@dataclass(frozen=True)
class Parcel:
    """One use of a row's features."""

    place: int  # counts the training rows that the target reads, over the whole run; or the held-out rows
    row: int  # in the corpus
    sender: int  # a rank
    receiver: int  # a rank
    replayed_in: int = 0  # the step, where this is not the row's first use
    sent: bool = True  # false where the receiver still holds the features
    held_out: bool = False


@dataclass(frozen=True)
class Schedule:
    """A step holds the same rows and anchors on any split, and however long the run is.

    The target reads one batch of `rows_per_step` rows in each cycle of `replay` steps. The cycle's first step trains on
    that batch, and the others on earlier ones, `replay_lag` batches apart.
    """

    corpus_rows: int
    train: TrainSettings
    seed: int
    split: Split
    steps: range  # those that this attempt makes, counted from 1
    held_out_rows: int = 0
    validate_every: int = 0

    def step(self, number: int) -> list[Parcel]:
        """A batch that straddles the end of an epoch goes on into the next."""
        batch, rows, replay = self._batch(number), self.train.rows_per_step, self.train.replay
        # Features that were held when the last attempt ended are gone, so a resumed run has them sent again.
        sent = all(self._batch(earlier) != batch for earlier in range(max(self.steps[0], batch * replay + 1), number))
        use = number if (number - 1) % replay else 0
        return [replace(self._parcel(batch * rows + i), replayed_in=use, sent=sent) for i in range(rows)]

    def validation(self, number: int) -> list[Parcel]:
        """The held-out rows that follow this step."""
        due = self.validate_every and (number % self.validate_every == 0 or number == self.steps[-1])
        return [replace(self._parcel(i), row=i, held_out=True) for i in range(self.held_out_rows if due else 0)]

    def sent_by(self, sender: int) -> Iterator[Parcel]:
        for number in self.steps:
            parcels = self.step(number) + self.validation(number)
            yield from (parcel for parcel in parcels if parcel.sent and parcel.sender == sender)

    def anchor_random(self, parcel: Parcel) -> np.random.Generator:
        if parcel.held_out:  # The same anchors every time, so that validations compare.
            return np.random.default_rng([0, 2, parcel.row])
        return np.random.default_rng(
            [self.seed, 1 + 2 * parcel.replayed_in, parcel.row, parcel.place // self.corpus_rows]
        )

    def pairs(self) -> list[tuple[int, int]]:
        """Every sender and receiver that a row ever passes between."""
        cycle = map(self._parcel, range(len(self.split.senders) * self.split.drafters))
        return sorted({(parcel.sender, parcel.receiver) for parcel in cycle if parcel.sender != parcel.receiver})

    def _batch(self, step: int) -> int:
        cycle, turn = divmod(step - 1, self.train.replay)
        return max(cycle - turn * self.train.replay_lag, cycle // 2)  # At the start the lag has yet to build up.

    def _parcel(self, place: int) -> Parcel:
        epoch, index = divmod(place, self.corpus_rows)
        row, senders = int(_order(self.seed, epoch, self.corpus_rows)[index]), self.split.senders
        return Parcel(place, row, senders[place % len(senders)], place % self.split.drafters)


def total_steps(train: TrainSettings, corpus_rows: int) -> int:
    return train.steps or math.ceil(train.epochs * corpus_rows / train.rows_per_step) * train.replay


def rows_held(train: TrainSettings, drafters: int) -> int:
    """How many rows' features a drafter keeps for replay."""
    batches = (train.replay - 1) * train.replay_lag + 1
    return math.ceil(batches * train.rows_per_step / drafters) if train.replay > 1 else 0


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(rows)
