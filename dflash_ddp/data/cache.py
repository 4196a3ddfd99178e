"""Finding the corpus that was built before, or else building it once."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import atomic_folder, checksum, digest, try_lock, wait_for_lock, writing
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.building import build
from dflash_ddp.data.corpus import MANIFEST, Corpus
from dflash_ddp.data.inputs import DataInputs, survey
from dflash_ddp.data.journals import refuse_unfinished
from dflash_ddp.data.readers.sources import DATA_CHANGED, data_path
from dflash_ddp.data.templates.chat_template import template_variables


class AnotherCorpus(Exception):
    """The inputs do not give the corpus that was expected of them."""


def prepare_corpus(
    settings: Settings, tokenizer: Any, inputs: DataInputs | None = None, expected: str | None = None
) -> Corpus:
    """A corpus that lacks the `expected` fingerprint is not kept."""
    if not getattr(tokenizer, "backend_tokenizer", None):
        raise UserError(f"target.name={settings.target.name} has no tokenizer.json, which loss masks are found with.")
    if settings.data.thinking is not None and "thinking" not in str(tokenizer.chat_template):
        log.warning("data.thinking has no effect: the chat template has no such mode. See data.template_kwargs.")
    inputs = inputs or survey(settings, tokenizer)
    if expected is None:  # A run that has begun stays on the data that it began with.
        refuse_unfinished((file for file, _ in inputs.files), settings.data.max_length)
    folder = _cache_dir(settings) / _key(inputs, tokenizer, settings)
    if not (corpus := _reuse(folder)):
        with _only_builder(folder):
            corpus = _reuse(folder, clear_damage=True) or _build_anew(folder, inputs, tokenizer, settings, expected)
    _expect(expected, corpus)
    corpus.log_report()
    return corpus


def stored_corpora(settings: Settings, run: RunDir, fingerprint: str) -> Iterator[Corpus]:
    """The intact copies of one corpus, whichever release built them."""
    for root in dict.fromkeys([_cache_dir(settings), run.corpora]):
        for manifest in sorted(root.glob(f"*/{MANIFEST}")):
            with suppress(UserError):  # Damaged, or a newer release's in a shared cache.
                if not manifest.parent.suffix and (corpus := Corpus(manifest.parent)).fingerprint == fingerprint:
                    corpus.verify()
                    yield corpus


def what_decides_tokens(tokenizer: Any) -> list[Any]:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # Any call may have changed these two, which are saved with the rest.
    backend.no_padding()
    return [backend.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template]


def _cache_dir(settings: Settings) -> Path:
    return Path(settings.data.cache_dir).expanduser() if settings.data.cache_dir else settings.run_dir.corpora


def _key(inputs: DataInputs, tokenizer: Any, settings: Settings) -> str:
    """Files count by content, since a size and a date can stay the same. With no date asked for, any day's will do."""
    data, contents = settings.data, [(file.suffixes, content) for file, content in inputs.files]
    keys = [data.max_length, data.row_tokens, data.holdout, data.columns, template_variables(data)]
    keys += [data.weights, data.deduplicate, data.split_limit]
    keys += [[source.name, len(source.files)] for source in inputs.sources if len(inputs.sources) > 1]
    return digest([contents, what_decides_tokens(tokenizer), keys, inputs.reader, inputs.date])


def _build_anew(folder: Path, inputs: DataInputs, tokenizer: Any, settings: Settings, expected: str | None) -> Corpus:
    log.info(f"Preparing {data_path(settings)} in {folder}")
    date = inputs.date or (datetime.now().isoformat() if "strftime_now" in str(tokenizer.chat_template) else None)
    with atomic_folder(folder) as scratch:
        build(scratch, [list(map(Path, each.files)) for each in inputs.sources], tokenizer, settings, date)
        if any(checksum(file) != content for file, content in inputs.files):
            raise UserError(DATA_CHANGED)
        _expect(expected, Corpus(scratch))
    return Corpus(folder)


def _expect(fingerprint: str | None, corpus: Corpus) -> None:
    if fingerprint not in (None, corpus.fingerprint):
        raise AnotherCorpus(corpus.fingerprint)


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
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            if not try_lock(lock):
                log.info(f"Waiting for another process, which is preparing {folder}")
                wait_for_lock(lock)
            yield
