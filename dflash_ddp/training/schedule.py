"""Which rows each step has: a pure function, so both roles know it and nothing is negotiated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count

import numpy as np

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.features.routing import MicroBatch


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
    chunks: np.ndarray | None = None  # the number of chunks in each row, or None if every row has one
    held_out_chunks: Sequence[int] = ()

    def length_at(self, number: int) -> int:
        """Return the number of steps in the whole run, as far as it is known at this step."""
        return self.steps[-1]

    def is_known(self, number: int) -> bool:
        """Whether the other methods would answer for this step without waiting."""
        return True

    def numbers(self) -> Iterator[int]:
        """Yield the number of each step that this attempt makes."""
        for number in count(self.steps[0]):
            yield number
            if number >= self.length_at(number):
                return

    def step(self, number: int) -> list[MicroBatch]:
        """Return the micro-batches of a step. A batch that straddles the end of an epoch goes on into the next."""
        rows = self.train.rows_per_step
        replay = self.train.replay
        batch = self._batch(number)
        # Features that were held when the last attempt ended are gone, so a resumed run has them computed again.
        earlier_steps = range(max(self.steps[0], batch * replay + 1), number)
        buffered = any(self._batch(earlier) == batch for earlier in earlier_steps)
        replayed_in = number if (number - 1) % replay else 0
        batches = []
        for place in range(batch * rows, (batch + 1) * rows):
            row = self._row(place)
            batches += MicroBatch(place, row, replayed_in, buffered).in_chunks(self._chunks_of(row))
        return batches

    def validation(self, number: int) -> list[MicroBatch]:
        """Return the held-out micro-batches that follow a step. After most steps there are none."""
        if not self.validate_every or (number % self.validate_every and number != self.length_at(number)):
            return []
        batches = []
        for row, chunks in enumerate(self.held_out_chunks or [1] * self.held_out_rows):
            batches += MicroBatch(row, row, held_out=True).in_chunks(chunks)
        return batches

    def to_compute(self) -> Iterator[MicroBatch]:
        """Yield all micro-batches whose features the target must compute, in order."""
        for number in self.numbers():
            yield from self._computed_in(number)

    def to_compute_if_known(self, is_mine: Callable[[MicroBatch], bool]) -> Iterator[MicroBatch | None]:
        """Yield one rank's part of `to_compute`, and None wherever that would wait."""
        for number in self.numbers():
            while not self.is_known(number):
                yield None
            yield from filter(is_mine, self._computed_in(number))

    def anchor_random(self, batch: MicroBatch) -> np.random.Generator:
        """Return the generator that places a micro-batch's anchors.

        Evenly spaced anchors use one draw for all uses of a row, and `turn` then shifts them.
        """
        replayed_in = batch.replayed_in if self.train.anchors == "random" else 0
        seed = [self.seed, 1 + 2 * replayed_in, batch.row, self._epoch(batch.place)]
        if batch.held_out:  # Every validation has the same anchors, so that their results can be compared.
            seed = [0, 2, batch.row]
        if batch.chunks > 1:
            seed.append(batch.chunk)
        return np.random.default_rng(seed)

    def turn(self, batch: MicroBatch) -> int:
        """Return the place of the micro-batch's step in its cycle of replay, counted from 0."""
        return (batch.replayed_in - 1) % self.train.replay if batch.replayed_in else 0

    def _computed_in(self, number: int) -> list[MicroBatch]:
        return [batch for batch in self.step(number) + self.validation(number) if not batch.buffered]

    def _batch(self, step: int) -> int:
        cycle, turn = divmod(step - 1, self.train.replay)
        return max(cycle - turn * self.train.replay_lag, cycle // 2)  # At the start the lag has yet to build up.

    def _chunks_of(self, row: int) -> int:
        return 1 if self.chunks is None else int(self.chunks[row])

    def _epoch(self, place: int) -> int:
        return place // self.corpus_rows

    def _row(self, place: int) -> int:
        epoch, index = divmod(place, self.corpus_rows)
        return int(self._order(epoch)[index])

    @cached_property
    def _order(self) -> Callable[[int], np.ndarray]:
        return lru_cache(maxsize=4)(self._shuffled)

    def _shuffled(self, epoch: int) -> np.ndarray:
        return self._in_order(self.corpus_rows, self.chunks, epoch * self.corpus_rows, [self.seed, 0, epoch])

    def _in_order(self, rows: int, chunks: np.ndarray | None, first_place: int, seed: list[int]) -> np.ndarray:
        """Return an order of so many rows, for the places from `first_place` on.

        Rows with about as many chunks share a step. Otherwise all drafter ranks would wait for the one with a long row.
        """
        random = np.random.default_rng(seed)
        in_step = self.train.rows_per_step
        order = random.permutation(rows)
        if chunks is not None and chunks.max() > 1:
            rest = order[-first_place % in_step :]  # The first few complete the step that earlier rows began.
            rest = rest[: len(rest) // in_step * in_step]
            steps = rest[chunks[rest].argsort(kind="stable")].reshape(-1, in_step)
            rest[:] = random.permutation(steps).flatten()  # `rest` is a view of `order`.
        return order
