"""The data of earlier runs, which an update mixes in so that the drafter does not forget it.

It comes from those runs' corpora, since the files that they were made from may have changed or gone.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.corpus import Corpus, IdsAndMask
from dflash_ddp.data.readers.sources import evenly
from dflash_ddp.evaluation.suites import borrow_images
from dflash_ddp.evaluation.trained_prompts import corpora_of_run
from dflash_ddp.images.marks import has_images
from dflash_ddp.refreshing.folder import Update
from dflash_ddp.reporting.trained_for import recorded_identity


class Earlier(NamedTuple):
    """One segment of an earlier run's corpus."""

    corpus: Corpus
    target: str | None  # the fingerprint of the target that it was for, if that is known


def earlier_data(settings: Settings, runs: Sequence[RunDir]) -> list[Earlier]:
    found = []
    for run in runs:
        corpora = corpora_of_run(settings, run)
        if not corpora:
            log.warning(f"The corpus of the run in {run} is gone, so none of it can be mixed in.")
        target = recorded_identity(run)
        found += [Earlier(corpus, target.fingerprint if target else None) for corpus in corpora]
    return found


def size_of(data: Sequence[Earlier]) -> int:
    return sum(len(each.corpus.trained_numbers) for each in data)


def write_old_data(
    settings: Settings, update: Update, groups: Sequence[list[Earlier]], wanted: int, target: str
) -> int:
    """Write up to `wanted` sequences, in equal parts from each group, and return their number."""
    tokenizer = load_tokenizer(settings.target)
    groups = [group for group in groups if group]
    lines: dict[str, None] = {}  # Later runs have mixed in the same sequences.
    with_images = 0
    for group in groups:
        for sequence, its_target in _draw(group, wanted // len(groups)):
            if has_images(sequence[0]):
                with_images += 1
            else:
                lines[json.dumps(_as_record(sequence, its_target == target, tokenizer))] = None
    if with_images:
        log.warning(f"{with_images:,} of the earlier conversations that were drawn have images, and are not mixed in.")
    if lines:
        update.old_data.write_text("".join(f"{line}\n" for line in lines))
    return len(lines)


def with_images_at_hand(settings: Settings, prompts: Sequence[list[int]], run: RunDir) -> list[list[int]]:
    """Borrow the images of a run's held-out prompts, and return those prompts whose images can still be read."""
    usable = []
    for prompt in prompts:
        try:
            if has_images(prompt):
                borrow_images(settings, [prompt], run)
            usable.append(prompt)
        except UserError as error:
            log.warning(f"An earlier held-out prompt is not scored. {error}")
    return usable


def _draw(group: list[Earlier], wanted: int) -> Iterator[tuple[IdsAndMask, str | None]]:
    """Only the sequences that are drawn are read."""
    numbers = ((each, number) for each in group for number in each.corpus.trained_numbers)
    return ((each.corpus.sequence(number), each.target) for each, number in evenly(numbers, size_of(group), wanted))


def _as_record(sequence: IdsAndMask, has_same_target: bool, tokenizer: Any) -> dict[str, Any]:
    """Another target's conversation is cut back to its first prompt, so that this target answers it."""
    ids, mask = sequence
    first_answer = int(np.argmax(mask))
    if has_same_target or first_answer <= 1:  # Plain text has no prompt.
        return {"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()}
    return {"prompt": tokenizer.decode(ids[:first_answer], clean_up_tokenization_spaces=False)}
