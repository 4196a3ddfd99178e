"""A drafter's exact acceptance length, on a file of its target's greedy answers."""

import tempfile
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.loops import without_loops
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.records import Row
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.evaluation.scoring import Scorer, states_from_target
from dflash_ddp.target.greedy import GREEDY_SAMPLES, are_greedy
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.self_check import SAMPLES


@torch.no_grad()
def measure_acceptance(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Score drafter.path on all of data.path, without the repetitions of a loop."""
    facts = load_facts(settings.target)
    drafter = load_drafter(settings.drafter.path or settings.run_dir.export.path, facts, device, compute_dtype(device))
    with tempfile.TemporaryDirectory() as scratch:
        data = replace(settings.data, holdout=0, cache_dir=scratch)
        corpus = prepare_corpus(replace(settings, data=data), load_tokenizer(settings.target))
        model = load_model(settings.target, device)
        if not are_greedy(model, corpus.conversations(GREEDY_SAMPLES)):
            raise UserError(
                "data.path must hold the target's greedy answers; python -m dflash_ddp.regenerate writes them."
            )
        scorer = Scorer(drafter, vocabulary_of(model, facts), Sampler(), [drafter.spec.drafts])
        fill = states_from_target(scorer, settings.target, model, corpus.conversations(SAMPLES))

        def fill_in_chunks(row: Row, features: Tensor) -> None:
            for chunk, part in zip(row.chunks(corpus.row_tokens), features.split(corpus.row_tokens), strict=True):
                fill(chunk, part)

        gains = []
        for index in range(len(corpus)):
            for (with_whole_block,) in scorer.rounds(without_loops(corpus.row(index)), fill_in_chunks):
                gains += with_whole_block
    return {"acceptance_length": sum(gains) / len(gains), "rounds": len(gains)}
