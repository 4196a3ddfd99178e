"""Building a corpus, or finding the one that was built before."""

import fcntl
import heapq
import json
import shlex
import shutil
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.console import Progress, log
from dflash_ddp.data.conversation import Tally
from dflash_ddp.data.corpus import ARRAYS, FORMAT_VERSION, HELD_OUT, MANIFEST, Corpus, Damaged
from dflash_ddp.data.encoding import Batch, Prompt
from dflash_ddp.data.packing import hold_out, pack
from dflash_ddp.data.paths import data_files
from dflash_ddp.data.report import log_report
from dflash_ddp.data.sources import data_path, records_of
from dflash_ddp.data.spans import NO_ANSWER
from dflash_ddp.data.template import template_variables
from dflash_ddp.data.workers import encode_all, worker_count
from dflash_ddp.errors import UserError
from dflash_ddp.files import checksum, whole_folder, writing


def prepare_corpus(settings: Settings, tokenizer: Any) -> Corpus:
    data = settings.data
    if not getattr(tokenizer, "backend_tokenizer", None):
        raise UserError(f"target.name={settings.target.name} has no tokenizer.json, which loss masks are found with.")
    if data.thinking is not None and "thinking" not in str(tokenizer.chat_template):
        log.warning("data.thinking has no effect: the chat template has no such mode. See data.template_kwargs.")
    files = data_files(data_path(settings), data)
    key = _key(files, tokenizer, settings)
    folder = (Path(data.cache_dir).expanduser() if data.cache_dir else settings.run_dir / "corpus") / key
    if not (corpus := _reuse(folder)):
        with _only_builder(folder):
            if not (corpus := _reuse(folder, clear_damage=True)):
                log.info(f"Preparing {data_path(settings)} in {folder}")
                with whole_folder(folder) as scratch:
                    _build(scratch, files, tokenizer, settings)
                    if _key(files, tokenizer, settings) != key:
                        raise UserError("The data changed while it was read; run again when nothing writes to it.")
                corpus = Corpus(folder)
    log_report(corpus)
    return corpus


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode())


def _key(files: list[Path], tokenizer: Any, settings: Settings) -> str:
    """Everything that decides a corpus. Files count by content, since a size and a date can stay the same."""
    contents, progress = [], Progress("Checked data files:", len(files) if len(files) > 20 else None)
    for file in files:
        try:
            contents.append((file.suffixes, checksum(file)))
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from error
        progress.advance()
    backend, data = tokenizer.backend_tokenizer, settings.data
    backend.no_truncation()  # Any call may have changed these two, which are saved with the rest.
    backend.no_padding()
    return _digest(
        [
            contents,
            [settings.target.name, backend.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
            [data.max_length, data.row_tokens, data.holdout, data.columns, template_variables(data)],
            _CODE,
        ]
    )


# A mended reader or mask must not be answered with a corpus from before the mend.
_CODE = [checksum(file) for file in sorted(Path(__file__).parent.glob("*.py"))]


def _reuse(folder: Path, clear_damage: bool = False) -> Corpus | None:
    if not folder.exists():
        return None
    try:
        corpus = Corpus(folder)
        corpus.verify()
    except Damaged as error:
        if clear_damage:
            log.warning(f"The corpus in {folder} is damaged ({error.__cause__}), and is built again.")
            with writing(folder):
                shutil.rmtree(folder)
        return None
    log.info(f"Reusing the corpus in {folder}")
    return corpus


@contextmanager
def _only_builder(folder: Path) -> Iterator[None]:
    """The system frees this lock when its holder dies."""
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info(f"Waiting for another process, which is preparing {folder}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


@dataclass
class _Index:
    """What stays in memory while the tokens go to disk: a few numbers for each conversation."""

    lengths: array = field(default_factory=lambda: array("q"))
    trained: array = field(default_factory=lambda: array("q"))
    openings: array = field(default_factory=lambda: array("Q"))
    prompts: dict[int, Prompt] = field(default_factory=dict)  # of the lowest openings: a sample to hold out from
    used_ids: set[int] = field(default_factory=set)
    skipped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)


def _write_tokens(folder: Path, batches: Iterable[Batch], holdout: int) -> _Index:
    index, progress, sample = _Index(), Progress("Conversations prepared:"), 4 * holdout
    with (folder / "token_ids.bin").open("wb") as token_ids, (folder / "loss_mask.bin").open("wb") as loss_mask:
        for batch in batches:
            token_ids.write(batch.token_ids)
            loss_mask.write(batch.loss_mask)
            stops = np.cumsum(batch.lengths).tolist()
            index.lengths.extend(batch.lengths)
            index.trained.extend(batch.loss_mask.count(1, *span) for span in zip([0, *stops], stops, strict=False))
            index.openings.extend(batch.openings)
            for opening, prompt in zip(batch.openings, batch.prompts, strict=True):
                index.prompts.setdefault(opening, prompt)
            if len(index.prompts) > 2 * sample:
                index.prompts = {opening: index.prompts[opening] for opening in heapq.nsmallest(sample, index.prompts)}
            index.used_ids.update(np.unique(np.frombuffer(batch.token_ids, "<u4")).tolist())
            index.skipped.extend(batch.skipped)
            index.noted.extend(batch.noted)
            progress.advance(len(batch.lengths) + batch.skipped.counts.total())
    # The pruning above depends on where batches end; this does not.
    index.prompts = {opening: index.prompts[opening] for opening in heapq.nsmallest(sample, index.prompts)}
    return index


def _build(folder: Path, files: list[Path], tokenizer: Any, settings: Settings) -> None:
    data = settings.data
    workers = worker_count(settings, sum(file.stat().st_size for file in files))
    with closing(encode_all(records_of(files, data), tokenizer, settings, workers)) as batches:
        index = _write_tokens(folder, batches, data.holdout)
    if not index.lengths:
        raise UserError(_nothing_usable(index.skipped, settings))

    lengths, openings = np.array(index.lengths), np.array(index.openings, np.uint64)
    held = hold_out(openings, list(index.prompts), data.holdout)
    prompts = [index.prompts[opening] for opening in held]
    prompts = [
        tokenizer.encode(p, add_special_tokens=False, verbose=False) if isinstance(p, str) else p for p in prompts
    ]
    (folder / HELD_OUT).write_text(json.dumps(prompts))
    training = np.flatnonzero(~np.isin(openings, np.array(held, np.uint64)))
    packed, row_starts = pack(lengths[training], data.row_tokens)
    arrays: dict[str, Any] = {
        "starts": np.concatenate([[0], np.cumsum(lengths)]),
        "packed": training[packed],
        "row_starts": row_starts,
        "used_ids": sorted(index.used_ids),
    }
    for name, values in arrays.items():
        (folder / f"{name}.bin").write_bytes(np.asarray(values, ARRAYS[name]).tobytes())

    checksums = {file.name: checksum(file) for file in sorted(folder.iterdir())}
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": _digest([checksums, data.row_tokens]),
        "tokens": int(lengths[training].sum()),
        "row_tokens": data.row_tokens,
        "lengths": {name: len(arrays[name]) if name in arrays else int(lengths.sum()) for name in ARRAYS},
        "checksums": checksums,
        "report": {
            "read": len(lengths) + index.skipped.counts.total(),
            "kept": len(lengths),
            "held_out": len(lengths) - len(training),
            "holdout": data.holdout,
            "trained": int(np.array(index.trained)[training].sum()),
            "lengths": np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist(),
            "skipped": index.skipped.lines(),
            "noted": index.noted.lines(),
        },
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _nothing_usable(skipped: Tally, settings: Settings) -> str:
    path = data_path(settings)
    message = "\n  ".join([f"data.path={path} holds nothing to train on.", *skipped.lines()])
    if NO_ANSWER not in skipped.counts:
        return message
    data = settings.data
    given = {f"data.{name}": getattr(data, name) for name in ("path", "subset", "split", "columns", "thinking")}
    given |= {f"+data.template_kwargs.{name}": value for name, value in data.template_kwargs.items()}
    given |= {"target.name": settings.target.name, "regenerate.out": "answers.jsonl"}
    overrides = [f"{name}={_as_override(value)}" for name, value in given.items() if value is not None]
    return (
        f"{message}\nLet the target answer the prompts, then train with data.path=answers.jsonl:\n"
        f"  python -m dflash_ddp.regenerate {shlex.join(overrides)}"
    )


def _as_override(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_override(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_override, value)) + "]"
    plain = isinstance(value, str) and value.isascii() and shlex.quote(value) == value and not set(value) & set(",=")
    return value if plain else json.dumps(value, ensure_ascii=False, default=str)
