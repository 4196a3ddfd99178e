"""Hidden states that come by conversation through host memory, from features.url or features.path."""

import socket
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.records import Row
from dflash_ddp.distributed.health import Pace
from dflash_ddp.distributed.watchdog import Watchdog
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.routing import MicroBatch, RowOf
from dflash_ddp.features.served import ServedStates
from dflash_ddp.features.state_store import StateStore, shard_files
from dflash_ddp.features.transport import SourceFailed

Staged = dict[str, Tensor]  # These are states in their supplier's own layout, each [tokens, ...] on the host.
WAIT_WHEN_STOPPING_S = 5  # torchrun allows 30 s between a signal and the kill, and the checkpoint needs most of that.


class HostStates(Protocol):
    """A supplier of hidden states, one conversation at a time.

    `layers` are as in `FeatureLayout`: the target's last layer stands for its state after the final norm.
    """

    threads: int  # This many threads may read at once.
    pace: Pace  # This tells the watchdog how long a wait for the states may take.
    notes: list[str]  # These are warnings for the user.

    def staging(self, layers: Sequence[int], tokens: int, pinned: bool) -> Staged:
        """Allocates host memory for the states of so many tokens."""

    def read(self, token_ids: np.ndarray, into: Staged) -> None:
        """Reads one conversation's states, and checks them."""

    def unpack(self, staged: Staged, layers: Sequence[int], out: Tensor) -> None:
        """Fills `out`, which is [tokens, layers, hidden] and may be on any device."""

    def close(self) -> None: ...


def open_states(settings: Settings, spec: DrafterSpec, rank: int) -> AbstractContextManager[Any]:
    """Opens the servers or the folder that the settings name. It refuses a source that lacks the drafter's layers."""
    layers = outside_layers(settings, spec)
    if settings.features.url is not None:
        owner = digest([socket.gethostname(), settings.run_dir.path.resolve(), settings.features.path, rank])
        return closing(ServedStates(settings, layers, owner))
    store = StateStore(store_folder(settings))
    require_layers(store, layers)
    for path in shard_files(store.folder):
        store.open_shard(path)
    return closing(store)


def require_layers(store: StateStore, layers: list[int]) -> None:
    stored = store.manifest.layers
    if not set(layers) <= set(stored):
        raise UserError(
            f"features.path={store.folder} holds the layers {stored} of {store.manifest.target_name}, but this drafter "
            f"needs {layers}. Set drafter.target_layer_ids to some of {stored[:-1]}, or capture into another folder."
        )


def outside_layers(settings: Settings, spec: DrafterSpec) -> list[int]:
    """Returns the layers that servers or files must supply.

    They are the taps and, whatever the loss, the last layer, which the self-check and exact acceptance need.
    """
    facts = load_facts(settings.target)
    if facts.residual_streams != 1:
        return list(spec.target_layer_ids)
    return [*spec.target_layer_ids, facts.layers - 1]


def store_folder(settings: Settings) -> Path:
    return Path(str(settings.features.path)).expanduser()


def states_of(states: HostStates, layers: Sequence[int], like: Tensor, token_ids: np.ndarray) -> Tensor:
    """Returns one conversation's states as [tokens, layers, hidden], with the width, dtype and device of `like`."""
    staged = states.staging(layers, len(token_ids), False)
    out = like.new_empty(len(token_ids), len(layers), like.shape[-1])
    states.read(token_ids, staged)
    states.unpack(staged, layers, out)
    return out


class _RowStates(NamedTuple):
    """The host memory for a whole row's states, and the reads that fill it."""

    staged: Staged
    reads: list[Future[None]]


class _Queued(NamedTuple):
    batch: MicroBatch
    row: Row
    states: _RowStates
    staging: Staged  # This goes to the next batch once this one has been uploaded.


class ReadAhead:
    """The feature source for `HostStates`.

    Reader threads put the rows of `batches` into `staging`, one row in each. Another thread uploads them while the GPU
    works. A long row is read once and whole, into memory of its own, and its chunks are uploaded from there.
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
        self._states = states
        self._layers = layers
        self._batches = iter(batches)
        self._row_of = row_of
        self._watchdog = watchdog
        self._queue: deque[_Queued] = deque()
        self._readers = ThreadPoolExecutor(states.threads)
        self._uploader = ThreadPoolExecutor(1)
        self._stream: Any = None
        self._long_row: _RowStates | None = None  # This is the row whose chunks are being queued.
        for staged in staging:
            self._begin_next(staged)

    def start(self, batch: MicroBatch, buffer: Tensor) -> None:
        if buffer.is_cuda:
            self._stream = self._stream or torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
        self._upload = self._uploader.submit(self._fill, batch, buffer)

    def finish(self, batch: MicroBatch, buffer: Tensor) -> float:
        synchronize(buffer.device)  # The previous row's work must not count as waiting.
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

    def _begin_next(self, staging: Staged) -> None:
        batch = next(self._batches, None)
        if batch is None:
            return
        row = self._row_of(batch)
        if row.whole:
            if not row.start:
                own_memory = self._states.staging(self._layers, row.whole.tokens, False)
                self._long_row = self._read(row.whole, own_memory)
            assert self._long_row, "a long row's first chunk comes first"
            states = self._long_row
        else:
            states = self._read(row, staging)
        self._queue.append(_Queued(batch, row, states, staging))
        if not row.goes_on:
            self._long_row = None

    def _read(self, row: Row, staged: Staged) -> _RowStates:
        reads = []
        for end, length in zip(accumulate(row.lengths), row.lengths, strict=True):
            sequence = slice(end - length, end)
            into = {name: part[sequence] for name, part in staged.items()}
            reads.append(self._readers.submit(self._states.read, row.token_ids[sequence].numpy(), into))
        return _RowStates(staged, reads)

    def _fill(self, batch: MicroBatch, buffer: Tensor) -> None:
        expected, row, states, staging = self._queue.popleft()
        assert expected == batch, "rows are asked for in the schedule's order"
        for read in states.reads:
            read.result()
        with torch.cuda.stream(self._stream):
            real = {name: part[row.start : row.start + row.tokens] for name, part in states.staged.items()}
            self._states.unpack(real, self._layers, buffer[: row.tokens].unflatten(1, (len(self._layers), -1)))
            buffer[row.tokens :] = 0
            synchronize(buffer.device)
        self._begin_next(staging)
