"""Which row goes where in which step: a pure function, so both roles know it and nothing is negotiated."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dflash_ddp.config.training import TrainSettings
from dflash_ddp.ranks.topology import Split


@dataclass(frozen=True)
class Parcel:
    """One row's trip from a target to a drafter."""

    place: int  # counts rows over the whole run
    row: int  # in the corpus
    sender: int  # a rank
    receiver: int  # a rank


@dataclass(frozen=True)
class Schedule:
    """A step holds the same rows and anchors on any split, and however long the run is."""

    corpus_rows: int
    rows_per_step: int
    seed: int
    split: Split

    def step(self, number: int) -> list[Parcel]:
        """Steps count from 1. One that straddles the end of an epoch goes on into the next."""
        return [self._parcel(place) for place in range((number - 1) * self.rows_per_step, number * self.rows_per_step)]

    def anchor_random(self, parcel: Parcel) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1, parcel.row, parcel.place // self.corpus_rows])

    def pairs(self) -> list[tuple[int, int]]:
        """Every sender and receiver that a row ever passes between."""
        cycle = map(self._parcel, range(len(self.split.senders) * self.split.drafters))
        return sorted({(parcel.sender, parcel.receiver) for parcel in cycle if parcel.sender != parcel.receiver})

    def _parcel(self, place: int) -> Parcel:
        epoch, index = divmod(place, self.corpus_rows)
        row, senders = int(_order(self.seed, epoch, self.corpus_rows)[index]), self.split.senders
        return Parcel(place, row, senders[place % len(senders)], place % self.split.drafters)


def total_steps(train: TrainSettings, corpus_rows: int) -> int:
    return train.steps or math.ceil(train.epochs * corpus_rows / train.rows_per_step)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(rows)
