"""The preparation of data: reuse a cached corpus or build it once, and tell the user what became of the data."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import atomic_file, atomic_folder, checksum, digest, try_lock, wait_for_lock, writing
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.run_dir import RunDir, own_file
from dflash_ddp.data.building import build
from dflash_ddp.data.corpus import MANIFEST, Corpus
from dflash_ddp.data.generated import refuse_unfinished
from dflash_ddp.data.image_list import change_of_images
from dflash_ddp.data.inputs import DataInputs, survey
from dflash_ddp.data.readers.paths import data_path, refuse_to_write_into
from dflash_ddp.data.readers.sources import DATA_CHANGED
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.images.tokens import ImageTokens


@dataclass(frozen=True)
class PrepareResult:
    """What the `prepare` command made of the data."""

    corpus: Path
    conversations: int  # those that were kept, including the held-out ones
    held_out: int
    skipped: int
    tokens: int  # in the training rows
    rows: int


class AnotherCorpus(Exception):
    """The inputs do not give the corpus that was expected. The argument is the fingerprint that they give."""


def prepare(settings: Settings) -> PrepareResult:
    """Run the `prepare` command: make the corpus, show its first sequences, and write prepare.out if that is set."""
    tokenizer = load_tokenizer(settings.target)
    inputs = survey(settings, tokenizer)
    out = Path(settings.prepare.out).expanduser() if settings.prepare.out else None
    if out:
        if out.resolve() in [file.resolve() for file, _ in inputs.files]:
            raise UserError(f"prepare.out={out} is one of the data files, which it would overwrite; choose another.")
        refuse_to_write_into(data_path(settings), "prepare.out", out)
    with own_file(out, "prepare.out") if out else nullcontext():
        corpus = prepare_corpus(settings, tokenizer, inputs)
        _show_sequences(corpus, tokenizer, settings.prepare.show, ImageTokens(settings))
        if out:
            _write_tokens(corpus, out, ImageTokens(settings))
    report = corpus.manifest["report"]
    skipped = report["read"] - report["kept"]
    return PrepareResult(corpus.folder, report["kept"], report["held_out"], skipped, corpus.tokens, len(corpus))


def prepare_corpus(
    settings: Settings, tokenizer: Any, inputs: DataInputs | None = None, expected: str | None = None
) -> Corpus:
    """Return the corpus of these inputs, and build it first if the cache lacks it.

    Given an `expected` fingerprint, a corpus with another fingerprint raises `AnotherCorpus` and is not cached.
    """
    if not getattr(tokenizer, "backend_tokenizer", None):
        raise UserError(f"target.name={settings.target.name} has no tokenizer.json, which loss masks are found with.")
    if settings.data.thinking is not None and "thinking" not in str(tokenizer.chat_template):
        log.warning("data.thinking has no effect: the chat template has no such mode. See data.template_kwargs.")
    inputs = inputs or survey(settings, tokenizer)
    if expected is None:  # A run that has begun stays on the data that it began with.
        refuse_unfinished((file for file, _ in inputs.files), settings.data.max_length)
    corpus = cached_corpus(settings, tokenizer, inputs, expected)
    log_report(corpus)
    return corpus


def cached_corpus(
    settings: Settings, tokenizer: Any, inputs: DataInputs, expected: str | None = None, is_segment: bool = False
) -> Corpus:
    """Reuse or build the corpus, without the checks and the report of `prepare_corpus`."""
    key = _cache_key(inputs, tokenizer, settings.data)
    folder = settings.corpus_dir / (digest([key, "segment"]) if is_segment else key)
    while True:
        corpus = _reuse(folder)
        if not corpus:
            with _build_lock(folder):  # Another process may have built the corpus while we waited for the lock.
                corpus = _reuse(folder, remove_damaged=True)
                if not corpus:
                    return _build(folder, inputs, tokenizer, settings, expected, is_segment)
        change = change_of_images(corpus, settings, (file for file, _ in inputs.files))
        if not change:
            log.info(f"Reusing the corpus in {folder}")
            _check_fingerprint(corpus, expected)
            return corpus
        log.info(f"The corpus in {folder} is out of date: {change}.")
        folder = folder.with_name(digest([folder.name, "other images"]))  # Another run may still use that corpus.


def stored_corpora(settings: Settings, run: RunDir, *fingerprints: str) -> Iterator[Corpus]:
    """Yield the intact copies of the corpora with these fingerprints, whichever release built them."""
    for root in dict.fromkeys([settings.corpus_dir, run.corpora]):
        for manifest in sorted(root.glob(f"*/{MANIFEST}")):
            if manifest.parent.suffix:  # This folder is still being written.
                continue
            with suppress(UserError):  # A corpus may be damaged, or come from a newer release that shares the cache.
                corpus = Corpus(manifest.parent)
                if corpus.fingerprint in fingerprints:
                    corpus.verify()
                    yield corpus


def what_decides_tokens(tokenizer: Any) -> list[Any]:
    """Return all of a tokenizer's state that affects the tokens, for a cache key."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # Any call may have changed truncation and padding, which `to_str` includes.
    backend.no_padding()
    return [backend.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template]


def _cache_key(inputs: DataInputs, tokenizer: Any, data: DataSettings) -> str:
    """Return the name of a corpus's folder. If the inputs name no date, a corpus from any day has the same name."""
    # Files count by their content, since a file can change and keep its size and its time.
    contents = [(file.suffixes, content) for file, content in inputs.files]
    keys = [data.max_length, data.row_tokens, data.holdout, data.columns, template_variables(data)]
    keys += [data.weights, data.deduplicate, data.split_limit, data.max_pixels, data.fetch_images]
    if data.limit:
        keys.append(data.limit)
    if len(inputs.sources) > 1:
        keys += [[source.name, len(source.files)] for source in inputs.sources]
    return digest([contents, what_decides_tokens(tokenizer), keys, inputs.reader, inputs.date])


def _reuse(folder: Path, remove_damaged: bool = False) -> Corpus | None:
    if not folder.exists():
        return None
    try:
        corpus = Corpus(folder)
        corpus.verify()
    except Damaged as error:
        if remove_damaged:
            log.warning(f"The corpus in {folder} is damaged ({error.__cause__}), and is built again.")
            with writing(folder):
                shutil.rmtree(folder)
        return None
    return corpus


@contextmanager
def _build_lock(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            if not try_lock(lock):
                log.info(f"Waiting for another process, which is preparing {folder}")
                wait_for_lock(lock)
            yield


def _build(
    folder: Path, inputs: DataInputs, tokenizer: Any, settings: Settings, expected: str | None, is_segment: bool
) -> Corpus:
    log.info(f"Preparing {data_path(settings)} in {folder}")
    date = inputs.date
    if not date and "strftime_now" in str(tokenizer.chat_template):
        date = datetime.now().isoformat()
    files = [list(map(Path, source.files)) for source in inputs.sources]
    with atomic_folder(folder) as scratch:
        build(scratch, files, tokenizer, settings, date, is_segment)
        if any(checksum(file) != content for file, content in inputs.files):
            raise UserError(DATA_CHANGED)
        _check_fingerprint(Corpus(scratch), expected)
    return Corpus(folder)


def _check_fingerprint(corpus: Corpus, expected: str | None) -> None:
    if expected is not None and corpus.fingerprint != expected:
        raise AnotherCorpus(corpus.fingerprint)


def log_report(corpus: Corpus) -> None:
    report = corpus.manifest["report"]
    _log_conversations(report)
    if lost := report.get("answer_tokens_lost"):
        log.info(
            f"About {counted(lost, 'answer token is', 'answer tokens are')} lost to data.max_length and "
            "data.split_limit. data.max_length may be higher than data.row_tokens."
        )
    if added := report.get("added_by_splitting"):
        unsplit = corpus.manifest["lengths"]["token_ids"] - added
        log.info(
            f"Splitting makes {counted(report['sequences'], 'sequence')} of them, and adds {counted(added, 'token')} "
            f"({added / unsplit:.0%})."
        )
    for source in report.get("sources", []):
        log.info(
            f"{source['name']}: {counted(source['kept'], 'conversation')}, {source['held_out']:,} held out; "
            f"{source['trained'] / report['trained']:.1%} of the tokens with loss; "
            f"passes in an epoch: {source['trained'] / (source['distinct'] or 1):.3g}."
        )
    shortest, median, high, longest = report["lengths"]
    log.info(
        f"Lengths in tokens: shortest {shortest:,}, median {median:,}, 95th percentile {high:,}, longest {longest:,}."
    )
    verb = "is" if len(corpus) == 1 else "are"
    log.info(
        f"Training: {counted(corpus.tokens, 'token')}, {report['trained'] / corpus.tokens:.1%} of them with loss, in "
        f"{counted(len(corpus), 'row')} of {corpus.row_tokens:,} that {verb} {corpus.fullness:.1%} full."
    )
    chunks = corpus.chunks[corpus.chunks > 1]
    if len(chunks) == 1:
        log.info(f"1 of those rows is one longer sequence, read in {chunks.sum():,} chunks.")
    elif len(chunks) > 1:
        log.info(f"{len(chunks):,} of those rows are one longer sequence each, read in {chunks.sum():,} chunks in all.")


def _log_conversations(report: dict[str, Any]) -> None:
    kept = report["kept"]
    held = report["held_out"]
    read = counted(report["read"], "conversation")
    log.info(f"Kept {kept:,} of {read}: {kept - held:,} for training, {held:,} held out.")
    if held < report["holdout"]:
        log.info(
            f"That is fewer than data.holdout={report['holdout']}: at most a fifth is held out, "
            "and conversations with the same question stay together."
        )
    repeats = report.get("repeats")
    if repeats == 1:
        log.info("1 is a repeat or an earlier stage of another, and counts once (data.deduplicate).")
    elif repeats:
        log.info(f"{repeats:,} are repeats or earlier stages of others, and count once (data.deduplicate).")
    for line in report["skipped"]:
        log.warning(f"Skipped {line}")
    for line in report["noted"]:
        log.info(f"Kept {line}")


def _show_sequences(corpus: Corpus, tokenizer: Any, count: int, images: ImageTokens) -> None:
    for number, (ids, mask) in enumerate(islice(corpus.kept(), count), 1):
        pieces = []
        for has_loss, run in groupby(zip(ids.tolist(), mask.tolist(), strict=True), key=itemgetter(1)):
            text = tokenizer.decode(images.unexpanded([token for token, _ in run]), clean_up_tokenization_spaces=False)
            pieces.append(f"[[{text}]]" if has_loss else text)
        log.info(f"\nSequence {number}: {counted(len(ids), 'token')}, {mask.sum():,} with loss, in [[double brackets]]")
        log.info("".join(pieces))


def _write_tokens(corpus: Corpus, path: Path, images: ImageTokens) -> None:
    verb = "Replaced" if path.exists() else "Wrote"
    with atomic_file(path) as file:
        for ids, mask in corpus.kept():
            print(json.dumps({"input_ids": images.plain(ids), "loss_mask": mask.astype(int).tolist()}), file=file)
    log.info(f"{verb} {path}")
