"""The `capture` command: store the target's hidden states for a corpus. A restart adds only what is missing."""

import math
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.compile_cache import forgetting_graphs
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.devices import compute_dtype, synchronize
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import try_lock, writing
from dflash_ddp.core.pretrained import load_config, load_tokenizer
from dflash_ddp.core.records import Row
from dflash_ddp.data.corpus import Corpus, pack
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.distributed.groups import make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.stop_requests import stoppable
from dflash_ddp.distributed.store import Mailbox
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.learner import all_finite
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.host_states import ReadAhead, Staged, open_states, outside_layers, require_layers, store_folder
from dflash_ddp.features.image_prefetch import ImagePrefetch
from dflash_ddp.features.routing import MicroBatch, RowOf
from dflash_ddp.features.state_store import MANIFEST, Manifest, StateStore, key_of, remove_half_written, shard_files
from dflash_ddp.features.transport import FeatureSource, OwnTarget
from dflash_ddp.planning.memory import check_precision
from dflash_ddp.planning.sizes import planned_spec
from dflash_ddp.stages.sources import check_can_load, require_stored_target, start_target
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.identity import identify, pinned
from dflash_ddp.training.warmup import with_cache_for_node

WRITERS = 3  # At most this many shards are on their way to the disk.


@dataclass(frozen=True)
class CaptureResult:
    path: Path
    layers: list[int]  # the taps, then the target's last layer
    bytes: int  # of all shards


def capture(settings: Settings, owns_process: bool = False) -> CaptureResult:
    if settings.features.path is None:
        raise UserError("capture needs features.path, the folder to fill.")
    launch = Launch.from_environment()
    folder = store_folder(settings)
    gpus = settings.target.gpus
    if settings.features.url is not None:  # The GPUs belong to the servers.
        gpus = 1
        settings = replace(settings, device="cpu")
    if launch.world % gpus:
        raise UserError(f"target.gpus={gpus} needs torchrun --nproc_per_node {gpus}, or a multiple; or set it to 1.")
    split = Split(launch.world, drafters=0, target_gpus=gpus)

    with join(settings, launch, "target", "Lower data.row_tokens", owns_process) as job, ExitStack() as held:
        held.enter_context(stoppable(job, settings.run_dir))
        job.watchdog.after_stop = "The stored hidden states are kept, and the same command adds the rest."
        shares = Mailbox(job.store, "rows to capture")
        plan = None
        if job.rank == 0:
            job.watchdog.enter("checking the settings, the data and the folder", "slow")
            held.enter_context(_owning(folder))
            settings = replace(settings, target=pinned(settings.target))
            corpus, rows = _missing_rows(settings, job.device)
            for rank in range(launch.world):
                shares.put(rank, rows[rank // gpus :: len(split.senders)])
            plan = [settings.target.revision, str(corpus.folder), len(rows)]
        revision, corpus_folder, rows_to_write = job.broadcast("the plan", plan)

        store = StateStore(folder)
        if rows_to_write:
            settings = with_cache_for_node(job, settings.with_values({"target.revision": revision}))
            with forgetting_graphs(settings.compile):
                _write_share(job, settings, split, store, Corpus(corpus_folder), shares.take(job.rank))
        job.gather("all ranks to write their shards")

    size = sum(path.stat().st_size for path in shard_files(folder))
    log.info(f"{folder} is complete, with {size / 1e9:,.3g} GB. To use it, give train the same keys.")
    return CaptureResult(folder, store.manifest.layers, size)


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    with writing(folder, "Fix that or choose another features.path"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".capture.lock").open("a")
        locked = try_lock(lock)
    with lock:
        if not locked:
            raise UserError(f"Another capture is writing to features.path={folder}.")
        yield


def _missing_rows(settings: Settings, device: torch.device) -> tuple[Corpus, list[list[int]]]:
    """Return the corpus, and the numbers of its sequences that are not stored yet, packed into rows."""
    spec = planned_spec(settings)
    if settings.features.url is None:
        check_can_load(settings, device)
        check_precision(settings, spec, device, roles=["target"])
    else:
        with open_states(settings, spec, rank=0):
            pass
    corpus = prepare_corpus(settings, load_tokenizer(settings.target))
    store = _open_or_begin(settings, spec)
    stored = _intact_keys(store)
    missing = []
    lengths = []
    for number, (ids, _) in enumerate(corpus.kept()):
        key = key_of(ids)
        if key not in stored:
            stored.add(key)
            missing.append(number)
            lengths.append(len(ids))
    _check_disk(store, sum(lengths))
    if not missing:
        return corpus, []
    order, starts = pack(np.array(lengths), corpus.row_tokens)
    numbers = [missing[place] for place in order]
    return corpus, [numbers[first:last] for first, last in pairwise(starts)]


def _open_or_begin(settings: Settings, spec: DrafterSpec) -> StateStore:
    folder = store_folder(settings)
    layers = outside_layers(settings, spec)
    precision = settings.features.precision
    if not (folder / MANIFEST).exists() and not shard_files(folder):
        # The last state stays in bf16, since the target's own logits come from it.
        in_fp8 = spec.target_layer_ids if precision == "fp8" else []
        Manifest(settings.target.name, identify(settings.target), spec.hidden_size, layers, in_fp8).write(folder)
    store = StateStore(folder)
    require_stored_target(store, identify(settings.target, store.manifest.target), settings.target)
    require_layers(store, layers)
    if bool(store.manifest.in_fp8) != (precision == "fp8"):
        raise UserError(f"features.path={folder} was not begun with features.precision={precision}; set the other.")
    return store


def _intact_keys(store: StateStore) -> set[int]:
    """Read every shard, remove those that are damaged or half written, and return the keys of the sequences left."""
    files = shard_files(store.folder)
    keys: set[int] = set()
    remove_half_written(store.folder)

    def verified(path: Path) -> list[int]:
        try:
            return store.verify(path)
        except Damaged:
            log.warning(f"{path} is damaged, and is captured again.")
            path.unlink()
            return []

    progress = Progress("Checked the stored shards:", len(files))
    with ThreadPoolExecutor(store.threads) as pool:
        for found in pool.map(verified, files):
            keys.update(found)
            progress.advance()
    return keys


def _check_disk(store: StateStore, tokens: int) -> None:
    """Say how much will be stored, and refuse a disk that is too small."""
    each = store.manifest.token_bytes
    free = shutil.disk_usage(store.folder).free
    log.info(
        f"To store: {tokens * each / 1e9:,.3g} GB, for {tokens:,} tokens at {each:,} bytes (layers "
        f"{store.manifest.layers}). That pays only for several epochs or runs, or where the target and the drafter do "
        "not fit together. For one pass, streaming is cheaper: train without features.path."
    )
    if tokens * each > free:
        raise UserError(
            f"features.path={store.folder} has only {free / 1e9:,.3g} GB free. Choose another disk, less data, "
            "fewer drafter.target_layer_ids or features.precision=fp8."
        )


def _write_share(
    job: Job, settings: Settings, split: Split, store: StateStore, corpus: Corpus, rows: Sequence[Sequence[int]]
) -> None:
    """All ranks of a tensor-parallel target compute, and the first of them writes."""

    def row_of(batch: MicroBatch) -> Row:
        return corpus.row_of(rows[batch.row]).chunk(batch.chunk, corpus.row_tokens)

    batches: list[MicroBatch] = []
    for place, numbers in enumerate(rows):
        chunks = math.ceil(corpus.length_of(numbers[0]) / corpus.row_tokens)  # A long sequence is alone in its row.
        batches += MicroBatch(place, place).in_chunks(chunks)
    layers = store.manifest.layers
    width = len(layers) * store.manifest.hidden_size
    parts: list[Staged] = []  # the chunks of the current row so far
    pending: deque[Future[None]] = deque()
    with _source(job, settings, split, corpus, layers, batches, row_of) as source, ThreadPoolExecutor(WRITERS) as pool:
        buffer = torch.empty(corpus.row_tokens, width, dtype=compute_dtype(job.device), device=job.device)
        progress = Progress("Rows captured by the first rank:", len(batches))
        for batch in batches:
            job.watchdog.check_stop()
            source.start(batch, buffer)
            source.finish(batch, buffer)
            if not all_finite(buffer):
                raise UserError("The target gave non-finite hidden states. Check its weights and its GPUs.")
            if job.rank in split.senders:
                row = row_of(batch)
                parts.append(store.pack(row, buffer))
                synchronize(job.device)
                if not row.goes_on:
                    pending.append(pool.submit(store.write, row.whole or row, _joined(parts)))
                    parts = []
            job.watchdog.enter("writing shards", "slow")
            most_pending = 0 if batch is batches[-1] else WRITERS
            while len(pending) > most_pending:
                pending.popleft().result()
            progress.advance()


def _joined(chunks: list[Staged]) -> Staged:
    if len(chunks) == 1:
        return chunks[0]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


@contextmanager
def _source(
    job: Job,
    settings: Settings,
    split: Split,
    corpus: Corpus,
    layers: list[int],
    batches: list[MicroBatch],
    row_of: RowOf,
) -> Iterator[FeatureSource]:
    if settings.features.url is None:
        fast = not why_not_fast(load_config(settings.target), settings, job.device)
        started = start_target(job, settings, make_groups(job, split).replica, corpus, layers, fast)
        for note in started.target.notes:
            log.warning(note)
        yield OwnTarget(started.target, ImagePrefetch(started.vision, row_of, iter(batches)), job.watchdog)
        return
    job.watchdog.enter("checking the servers", "patient")
    spec = planned_spec(settings)
    spec = replace(spec, target_layer_ids=[layer for layer in layers if layer < spec.target_layers - 1])
    with open_states(settings, spec, job.rank) as states:
        for note in states.notes:
            log.warning(note)
        staging = (states.staging(layers, corpus.row_tokens, False) for _ in range(settings.features.rows_ahead))
        with closing(ReadAhead(states, layers, batches, row_of, staging, job.watchdog)) as source:
            yield source
