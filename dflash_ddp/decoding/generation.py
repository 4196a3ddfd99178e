"""Answering one prompt: with the target alone, or with a drafter."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from dflash_ddp.decoding.sampling import Sampler
from dflash_ddp.decoding.verifier import Verifier
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.target.taps import any_length_attention
from dflash_ddp.vocabulary import Vocabulary


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # without the prompt, with the stop token
    rounds: list[int]  # tokens gained by each round; the first token comes from the prompt's pass, and is in none
    seconds: float  # spent in those rounds


@torch.no_grad()
def decode_plainly(model: Any, prompt: list[int], limit: int, stops: Collection[int], sampler: Sampler) -> Answer:
    with any_length_attention():
        output = model(torch.tensor([prompt], device=model.device), use_cache=True, logits_to_keep=1)
        token = sampler.pick(output.logits[:, -1].float())
        tokens = token.tolist()
        started = time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in stops:
            output = model(token[None], past_key_values=output.past_key_values, use_cache=True)
            token = sampler.pick(output.logits[:, -1].float())
            tokens += token.tolist()
    return Answer(tokens, [1] * (len(tokens) - 1), time.perf_counter() - started)


@torch.no_grad()
def decode_speculatively(
    model: Any,
    drafter: Drafter,
    vocabulary: Vocabulary,
    prompt: list[int],
    limit: int,
    stops: Collection[int],
    sampler: Sampler,
) -> Answer:
    with any_length_attention():
        drafting = Drafting(drafter, vocabulary)
        verifier = Verifier(model, drafter.spec.target_layer_ids, torch.tensor(prompt, device=model.device))
        gained, features = sampler.pick(verifier.prompt_logits), verifier.prompt_features
        tokens, rounds = gained.tolist(), []
        started = time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in stops:
            room = limit - len(tokens)
            slots = min(drafter.spec.block_size, room + 1)
            anchor = gained[-1]  # The target has not read it yet, so `features` end just before it.
            draft_logits = drafting.logits(features, anchor, slots)
            drafts = sampler.pick(draft_logits)
            target_logits, features = verifier.read(torch.cat([anchor[None], drafts]))
            gained = sampler.verify(drafts, draft_logits, target_logits)
            verifier.take_back(slots - len(gained))
            features = features[: len(gained)]
            kept = _through_first_stop(gained[:room].tolist(), stops)
            tokens += kept
            rounds.append(len(kept))
    return Answer(tokens, rounds, time.perf_counter() - started)


def _through_first_stop(tokens: list[int], stops: Collection[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stops), tokens)
