"""The feature source for hidden states that come by conversation, through host memory: from servers, or from files."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.records import Row
from dflash_ddp.distributed.watchdog import Pace, Watchdog
from dflash_ddp.features.feature_source import SourceFailed
from dflash_ddp.features.micro_batch import MicroBatch, RowOf

Staged = dict[str, Tensor]  # states as their supplier has them, each [tokens, ...] on the host
WAIT_WHEN_STOPPING_S = 5  # torchrun allows 30 s between a signal and the kill, and the checkpoint needs most of that.


class HostStates(Protocol):
    """`layers` are as in `FeatureLayout`: the target's last one stands for its state after the final norm."""

    threads: int  # that may read at once
    pace: Pace  # of waiting for them
    notes: list[str]  # warnings for the user

    def staging(self, layers: Sequence[int], tokens: int, pinned: bool) -> Staged: ...

    def read(self, token_ids: np.ndarray, into: Staged) -> None:
        """One conversation's, checked."""

    def unpack(self, staged: Staged, layers: Sequence[int], out: Tensor) -> None:
        """Fill `out`, [tokens, layers, hidden], on its own device."""

    def close(self) -> None: ...


def states_of(states: HostStates, layers: Sequence[int], like: Tensor, token_ids: np.ndarray) -> Tensor:
    """[tokens, layers, hidden], with the width, dtype and device of `like`."""
    staged, out = (
        states.staging(layers, len(token_ids), False),
        like.new_empty(len(token_ids), len(layers), like.shape[-1]),
    )
    states.read(token_ids, staged)
    states.unpack(staged, layers, out)
    return out


class _Reading(NamedTuple):
    batch: MicroBatch
    row: Row
    staged: Staged  # its row's, from the start of a long one
    turn: Staged  # the one of `staging` that the next batch gets after it
    reads: list[Future[None]]


class ReadAhead:
    """Threads read the rows of `batches` into `staging`, one in each. Another copies them up, beside the GPU's work.

    A long row is read once and whole, into memory of its own, and its chunks are copied from there.
    """

    _upload: Future[None]

    def __init__(
        self,
        states: HostStates,
        layers: Sequence[int],
        batches: Iterable[MicroBatch],
        row_of: RowOf,
        staging: Iterable[Staged],
        watchdog: Watchdog,
    ) -> None:
        self._states, self._layers, self._watchdog = states, layers, watchdog
        self._batches, self._row_of, self._ahead = iter(batches), row_of, deque[_Reading]()
        self._readers, self._uploader = ThreadPoolExecutor(states.threads), ThreadPoolExecutor(1)
        self._stream: Any = None
        self._long: tuple[Staged, list[Future[None]]] = {}, []  # the row whose chunks are being queued
        for staged in staging:
            self._begin_next(staged)

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        if buffer.is_cuda:
            self._stream = self._stream or torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
        self._upload = self._uploader.submit(self._fill, batch, buffer)

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        synchronize(buffer.device)  # The last row's work is no wait.
        self._watchdog.enter(f"waiting for the hidden states of row {batch.place}", self._states.pace, batch.place)
        started = time.perf_counter()
        while not wait([self._upload], WAIT_WHEN_STOPPING_S).done:
            if stop := self._watchdog.stop:
                raise SourceFailed(
                    f"Stopped by {stop.cause}, while the hidden states of row {batch.place} did not come."
                )
        try:
            self._upload.result()
        except UserError as error:
            raise SourceFailed(str(error)) from error
        return time.perf_counter() - started

    def close(self) -> None:
        for pool in (self._uploader, self._readers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _begin_next(self, staged: Staged) -> None:
        if (batch := next(self._batches, None)) is None:
            return
        row = self._row_of(batch)
        if row.whole and not row.start:
            own = self._states.staging(self._layers, row.whole.tokens, False)
            self._long = own, self._read(row.whole, own)
        into, reads = self._long if row.whole else (staged, self._read(row, staged))
        self._ahead.append(_Reading(batch, row, into, staged, reads))
        if not row.goes_on:
            self._long = {}, []

    def _read(self, row: Row, staged: Staged) -> list[Future[None]]:
        reads = []
        for end, length in zip(accumulate(row.lengths), row.lengths, strict=True):
            into = {name: part[end - length : end] for name, part in staged.items()}
            reads.append(self._readers.submit(self._states.read, row.token_ids[end - length : end].numpy(), into))
        return reads

    def _fill(self, batch: MicroBatch, buffer: Tensor) -> None:
        expected, row, staged, turn, reads = self._ahead.popleft()
        assert expected == batch, "rows are asked for in the schedule's order"
        for read in reads:
            read.result()
        with torch.cuda.stream(self._stream):
            real = {name: part[row.start : row.start + row.tokens] for name, part in staged.items()}
            self._states.unpack(real, self._layers, buffer[: row.tokens].unflatten(1, (len(self._layers), -1)))
            buffer[row.tokens :] = 0
            synchronize(buffer.device)
        self._begin_next(turn)
