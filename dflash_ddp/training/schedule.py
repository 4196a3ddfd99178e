"""Which rows each step has: a pure function, so both roles know it and nothing is negotiated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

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
        if not self.validate_every or (number % self.validate_every and number != self.steps[-1]):
            return []
        batches = []
        for row, chunks in enumerate(self.held_out_chunks or [1] * self.held_out_rows):
            batches += MicroBatch(row, row, held_out=True).in_chunks(chunks)
        return batches

    def to_compute(self) -> Iterator[MicroBatch]:
        """Yield all micro-batches whose features the target must compute, in order."""
        for number in self.steps:
            yield from (batch for batch in self.step(number) + self.validation(number) if not batch.buffered)

    def anchor_random(self, batch: MicroBatch) -> np.random.Generator:
        """Return the generator that places a micro-batch's anchors.

        Evenly spaced anchors use one draw for all uses of a row, and `turn` then shifts them.
        """
        replayed_in = batch.replayed_in if self.train.anchors == "random" else 0
        seed = [self.seed, 1 + 2 * replayed_in, batch.row, batch.place // self.corpus_rows]
        if batch.held_out:  # Every validation has the same anchors, so that their results can be compared.
            seed = [0, 2, batch.row]
        if batch.chunks > 1:
            seed.append(batch.chunk)
        return np.random.default_rng(seed)

    def turn(self, batch: MicroBatch) -> int:
        """Return the place of the micro-batch's step in its cycle of replay, counted from 0."""
        return (batch.replayed_in - 1) % self.train.replay if batch.replayed_in else 0

    def _batch(self, step: int) -> int:
        cycle, turn = divmod(step - 1, self.train.replay)
        return max(cycle - turn * self.train.replay_lag, cycle // 2)  # At the start the lag has yet to build up.

    def _chunks_of(self, row: int) -> int:
        return 1 if self.chunks is None else int(self.chunks[row])

    def _row(self, place: int) -> int:
        epoch, index = divmod(place, self.corpus_rows)
        return int(self._order(epoch)[index])

    @cached_property
    def _order(self) -> Callable[[int], np.ndarray]:
        return lru_cache(maxsize=4)(self._shuffled)

    def _shuffled(self, epoch: int) -> np.ndarray:
        """Return an epoch's order of rows.

        Rows with about as many chunks share a step. Otherwise all drafter ranks would wait for the one with a long row.
        """
        random = np.random.default_rng([self.seed, 0, epoch])
        rows = self.train.rows_per_step
        order = random.permutation(self.corpus_rows)
        if self.chunks is not None and self.chunks.max() > 1:
            rest = order[-epoch * self.corpus_rows % rows :]  # The first few complete the last epoch's last step.
            rest = rest[: len(rest) // rows * rows]
            steps = rest[self.chunks[rest].argsort(kind="stable")].reshape(-1, rows)
            rest[:] = random.permutation(steps).flatten()  # `rest` is a view of `order`.
        return order
