"""A drafter's feature buffers: prefetching and replay, around any source."""

import math
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.feature_source import FeatureSource, SourceFailed
from dflash_ddp.features.micro_batch import MicroBatch

RING = 2  # One buffer is filled or read while the other travels.


def drafter_buffers(train: TrainSettings, split: Split) -> int:
    """With replay: the rows that are held between their uses, and one for held-out and long rows to pass through."""
    if train.replay == 1:
        return 1 if split.role(0) == "both" else RING
    batches = (train.replay - 1) * train.replay_lag + 1
    return math.ceil(batches * train.rows_per_step / split.drafters) + 1


class FeatureRing:
    def __init__(
        self, source: FeatureSource, new_buffer: Callable[[], Tensor], train: TrainSettings, split: Split
    ) -> None:
        self.buffers = [new_buffer() for _ in range(drafter_buffers(train, split))]
        self.waited_s = 0.0  # in all
        self.failure: str | None = None  # Once the source has failed, all features are NaN, and the learner skips them.
        self._source, self._drafters, self._replays = source, split.drafters, train.replay > 1
        self._under_way = False

    def features(self, batches: Sequence[MicroBatch]) -> Iterator[Tensor]:
        """The next row's features come while this one's are used, and none are under way after the last."""
        for index, batch in enumerate(batches):
            self.prefetch(batch)
            if not batch.buffered:
                self._finish(batch)
            if index + 1 < len(batches) and self._buffer(batches[index + 1]) is not self._buffer(batch):
                self.prefetch(batches[index + 1])
            yield self._buffer(batch)

    def prefetch(self, batch: MicroBatch) -> None:
        """It must be the next one, and no all-reduce may come before it."""
        if not (batch.buffered or self._under_way or self.failure):
            self._source.start(batch, self._buffer(batch))
            self._under_way = True

    def _finish(self, batch: MicroBatch) -> None:
        try:
            self.waited_s += 0 if self.failure else self._source.finish(batch, self._buffer(batch))
        except SourceFailed as error:
            self.failure = str(error)
        if self.failure:
            self._buffer(batch).fill_(math.nan)
        self._under_way = False

    def _buffer(self, batch: MicroBatch) -> Tensor:
        if self._replays and (batch.held_out or batch.chunks > 1):
            return self.buffers[-1]
        return self.buffers[(batch.place // self._drafters + batch.chunk) % (len(self.buffers) - self._replays)]
