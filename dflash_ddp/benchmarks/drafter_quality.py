"""A drafter's exact acceptance length, on a file of its target's greedy answers."""

import tempfile
from dataclasses import replace
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.cache import prepare_corpus
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.rounds import decoded_rounds
from dflash_ddp.target.capture import checked_target
from dflash_ddp.target.checking import GREEDY_SAMPLES, SAMPLES, are_greedy
from dflash_ddp.target.loading import load_model

ANCHORS = 128  # in a pass, at most: uncompiled attention is dense


@torch.no_grad()
def measure_acceptance(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Of drafter.path on all of data.path. Nothing is compiled or in FP8, so it judges all drafters alike."""
    facts = load_facts(settings.target)
    drafter = load_drafter(settings.drafter.path or settings.run_dir.export.path, facts, device, torch.float32)
    if drafter.own_head:
        raise UserError("drafter.path has a head of its own; python -m dflash_ddp.evaluate decodes with it.")
    with tempfile.TemporaryDirectory() as scratch:
        data = replace(settings.data, holdout=0, cache_dir=scratch)
        corpus = prepare_corpus(replace(settings, data=data), load_tokenizer(settings.target))
        model = load_model(settings.target, device)
        if not are_greedy(model, corpus.conversations(GREEDY_SAMPLES)):
            raise UserError(
                "data.path must hold the target's greedy answers; python -m dflash_ddp.regenerate writes them."
            )
        layout = drafter.spec.feature_layout("ce", model.dtype)
        target, vocabulary = checked_target(model, facts, layout.layers, corpus.conversations(SAMPLES))
        train = replace(Settings().train, anchors_per_row=min(ANCHORS, settings.train.anchors_per_row))
        learner, features = (
            Learner(drafter, vocabulary, train, compiled=False),
            layout.buffer(corpus.row_tokens, device),
        )
        rounds = []
        for row in map(corpus.row, range(len(corpus))):
            target.features(row, features)
            rounds += decoded_rounds(learner, row, features)
    return {"acceptance_length": sum(rounds) / len(rounds), "rounds": len(rounds)}
