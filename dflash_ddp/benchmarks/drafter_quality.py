"""A drafter's exact acceptance length, on a file of its target's greedy answers."""

import tempfile
from dataclasses import replace
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.cache import prepare_corpus
from dflash_ddp.drafter.rounds import decoded_rounds
from dflash_ddp.evaluation.exact import plain_learner, vocabulary_on
from dflash_ddp.target.checking import GREEDY_SAMPLES, SAMPLES, are_greedy
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.prefill import checked_target


@torch.no_grad()
def measure_acceptance(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Of drafter.path on all of data.path."""
    drafter = settings.drafter.path or settings.run_dir.export.path
    learner = plain_learner(drafter, settings, vocabulary_on(device, settings))
    with tempfile.TemporaryDirectory() as scratch:
        data = replace(settings.data, holdout=0, cache_dir=scratch)
        corpus = prepare_corpus(replace(settings, data=data), load_tokenizer(settings.target))
        model = load_model(settings.target, device)
        if not are_greedy(model, corpus.conversations(GREEDY_SAMPLES)):
            raise UserError(
                "data.path must hold the target's greedy answers; python -m dflash_ddp.regenerate writes them."
            )
        samples, features = corpus.conversations(SAMPLES), learner.layout.buffer(corpus.row_tokens, device)
        target, _ = checked_target(model, load_facts(settings.target), learner.layout.layers, samples)
        rounds = []
        for row in map(corpus.row, range(len(corpus))):
            target.features(row, features)
            rounds += decoded_rounds(learner, row, features)
    return {"acceptance_length": sum(rounds) / len(rounds), "rounds": len(rounds)}
