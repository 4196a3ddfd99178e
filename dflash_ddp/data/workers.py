"""The worker processes that encode a stream of records in order, when there are enough records to pay for them."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

import psutil

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Record
from dflash_ddp.data.encoding import Batch, Encoder

_BATCH_RECORDS = 512
_BATCH_SIZE = 2**20  # in characters or bytes
_SMALL_INPUT_BYTES = 8 * 2**20  # One process encodes about this much while workers would still be importing.
_MOST_WORKERS = 8  # Each worker holds its own tokenizer.
_encoder: Encoder  # Each worker process sets this when it starts.


def worker_count(data: DataSettings, input_bytes: int) -> int:
    if data.workers:
        return data.workers
    if input_bytes < _SMALL_INPUT_BYTES:
        return 1
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def encode_all(
    records: Iterable[Record], tokenizer: Any, settings: Settings, date: str | None, workers: int
) -> Generator[Batch, None, None]:
    """Encode the records in batches, in order. With one worker, this process does the work itself."""
    if workers == 1:
        yield from map(Encoder(tokenizer, settings, date).encode, _batches(records))
        return
    pool = worker_pool(
        workers, [__name__, type(tokenizer).__module__], partial(_start_encoder, tokenizer, settings, date)
    )
    pending: deque[Future[Batch]] = deque()
    try:
        for batch in _batches(records):
            pending.append(pool.submit(_encode, batch))
            if len(pending) > 2 * workers:  # Waiting here is what bounds memory.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except (BrokenProcessPool, BrokenPipeError) as error:
        raise UserError(
            f"A preparation worker died, perhaps out of memory; set data.workers below {workers}."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def worker_pool(workers: int, modules: list[str], start: Callable[[], None] | None = None) -> ProcessPoolExecutor:
    """Return workers that have imported these modules, and that end when this process does."""
    # This process may have threads and CUDA, so it cannot fork. A fresh process imports once and forks the workers.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(modules)
    return ProcessPoolExecutor(workers, context, _start_worker, (start,))


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if len(batch) == _BATCH_RECORDS or size >= _BATCH_SIZE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _start_worker(start: Callable[[], None] | None) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if start:
        start()


def _start_encoder(tokenizer: Any, settings: Settings, date: str | None) -> None:
    global _encoder
    _encoder = Encoder(tokenizer, settings, date)


def _exit_with_parent() -> None:
    """End this worker when its parent ends. Otherwise it would wait for ever on a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(records: list[Record]) -> Batch:
    return _encoder.encode(records)
