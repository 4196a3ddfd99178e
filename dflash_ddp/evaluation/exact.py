"""The exact greedy acceptance length, from the hidden states of the target's greedy answers. It needs no target."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.row import Row
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.drafter.importing import load_drafter, read_spec
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.rounds import decoded_rounds
from dflash_ddp.evaluation.results import PromptResult, write_evaluation
from dflash_ddp.features.outside import open_states
from dflash_ddp.features.read_ahead import HostStates, states_of
from dflash_ddp.target.checking import Sample
from dflash_ddp.target.weights import read_vocabulary

ANCHORS = 128  # in a pass: uncompiled attention is dense


def check_greedy(settings: Settings) -> None:
    if settings.features.url is not None and settings.evaluate.prompts and settings.evaluate.temperature:
        raise UserError("With features.url only greedy decoding can be evaluated; set evaluate.temperature=0.")


def plain_learner(drafter: str | Path, settings: Settings, vocabulary: Vocabulary) -> Learner:
    """Nothing is compiled or in FP8, so it judges all drafters alike."""
    model = load_drafter(drafter, load_facts(settings.target), vocabulary.head.device, torch.float32)
    if model.own_head:
        raise UserError("drafter.path has a head of its own, so it can be evaluated only with the target loaded.")
    train = replace(Settings().train, anchors_per_row=min(ANCHORS, settings.train.anchors_per_row))
    return Learner(model, vocabulary, train, compiled=False)


def vocabulary_on(device: torch.device, settings: Settings) -> Vocabulary:
    stored = read_vocabulary(settings.target, load_facts(settings.target))
    embedding, head = (each.to(device, compute_dtype(device)) for each in (stored.embedding, stored.head))
    return replace(stored, embedding=embedding, head=head)


def evaluate_by_server(settings: Settings, drafter: str | Path, prompts: list[list[int]], device: torch.device) -> None:
    """The servers of features.url answer the prompts."""
    with open_states(settings, read_spec(drafter, load_facts(settings.target)), rank=0) as states:
        whole = [prompt + states.greedy_answer(prompt, settings.evaluate.max_new_tokens) for prompt in prompts]
        answered = [(np.array(ids), np.arange(len(ids)) >= len(each)) for ids, each in zip(whole, prompts, strict=True)]
        evaluate_exactly(settings, drafter, answered, states, vocabulary_on(device, settings))


@torch.no_grad()
def evaluate_exactly(
    settings: Settings, drafter: str | Path, answered: Sequence[Sample], states: HostStates, vocabulary: Vocabulary
) -> None:
    learner, results = plain_learner(drafter, settings, vocabulary), []
    for number, (ids, mask) in enumerate(answered):
        features = states_of(states, learner.layout.layers, vocabulary.head, ids).flatten(1)
        row = Row.pack([(ids, mask & (mask.cumsum() <= settings.evaluate.max_new_tokens))], len(ids))
        results.append(
            PromptResult(number, learner.device.type, learner.spec.drafts, decoded_rounds(learner, row, features))
        )
    write_evaluation(settings, drafter, [ids[: mask.argmax()].tolist() for ids, mask in answered], results)
