"""The `prepare` command: what became of the data, and what its loss mask covers."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import atomic_file
from dflash_ddp.core.ownership import own_file
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.cache import prepare_corpus
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.inputs import survey
from dflash_ddp.data.readers.paths import refuse_to_write_into
from dflash_ddp.data.readers.sources import data_path


@dataclass(frozen=True)
class PrepareResult:
    corpus: Path
    conversations: int  # that were kept, the held-out ones among them
    held_out: int
    skipped: int
    tokens: int  # to train on
    rows: int


def prepare(settings: Settings) -> PrepareResult:
    tokenizer = load_tokenizer(settings.target)
    inputs = survey(settings, tokenizer)
    out = Path(settings.prepare.out).expanduser() if settings.prepare.out else None
    if out and out.resolve() in [file.resolve() for file, _ in inputs.files]:
        raise UserError(f"prepare.out={out} is one of the data files, which it would overwrite; choose another.")
    if out:
        refuse_to_write_into(data_path(settings), "prepare.out", out)
    with own_file(out, "prepare.out") if out else nullcontext():
        corpus = prepare_corpus(settings, tokenizer, inputs)
        show(corpus, tokenizer, settings.prepare.show)
        if out:
            write_tokens(corpus, out)
    report = corpus.manifest["report"]
    skipped = report["read"] - report["kept"]
    return PrepareResult(corpus.folder, report["kept"], report["held_out"], skipped, corpus.tokens, len(corpus))


def show(corpus: Corpus, tokenizer: Any, count: int) -> None:
    for number, (ids, mask) in enumerate(islice(corpus.kept(), count), 1):
        pieces = []
        for trained, run in groupby(zip(ids.tolist(), mask.tolist(), strict=True), key=lambda token: token[1]):
            text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
            pieces.append(f"[[{text}]]" if trained else text)
        log.info(f"\nSequence {number}: {len(ids):,} tokens, {mask.sum():,} with loss, in [[double brackets]]")
        log.info("".join(pieces))


def write_tokens(corpus: Corpus, path: Path) -> None:
    verb = "Replaced" if path.exists() else "Wrote"
    with atomic_file(path) as file:
        for ids, mask in corpus.kept():
            print(json.dumps({"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()}), file=file)
    log.info(f"{verb} {path}")
