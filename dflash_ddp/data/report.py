"""Telling people what became of their data, and letting them see the mask."""

import json
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from dflash_ddp.console import log
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.files import whole_file


def log_report(corpus: Corpus) -> None:
    report = corpus.manifest["report"]
    kept, held, lengths = report["kept"], report["held_out"], report["lengths"]
    log.info(f"Kept {kept:,} of {report['read']:,} conversations: {kept - held:,} for training, {held:,} held out.")
    if held < report["holdout"]:
        log.info(
            f"That is fewer than data.holdout={report['holdout']}: at most a fifth is held out, "
            "and conversations that open with the same prompt stay together."
        )
    for line in report["skipped"]:
        log.warning(f"Skipped {line}")
    for line in report["noted"]:
        log.info(f"Kept {line}")
    log.info(
        f"Lengths in tokens: shortest {lengths[0]:,}, median {lengths[1]:,}, 95th percentile {lengths[2]:,}, "
        f"longest {lengths[3]:,}."
    )
    log.info(
        f"Training: {corpus.tokens:,} tokens, {report['trained'] / corpus.tokens:.1%} of them with loss, in "
        f"{len(corpus):,} rows of {corpus.row_tokens:,} that are {corpus.fullness:.1%} full."
    )


def show(corpus: Corpus, tokenizer: Any, count: int) -> None:
    for number, (ids, mask) in enumerate(islice(corpus.kept(), count), 1):
        pieces = []
        for trained, run in groupby(zip(ids.tolist(), mask.tolist(), strict=True), key=lambda token: token[1]):
            text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
            pieces.append(f"[[{text}]]" if trained else text)
        log.info(f"\nConversation {number}: {len(ids):,} tokens, {mask.sum():,} with loss, in [[double brackets]]")
        log.info("".join(pieces))


def write_tokens(corpus: Corpus, path: Path) -> None:
    with whole_file(path) as file:
        for ids, mask in corpus.kept():
            print(json.dumps({"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()}), file=file)
    log.info(f"Wrote {path}")
