"""Answering one prompt: with the target alone, or with a drafter."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.evaluation.verifier import Verifier
from dflash_ddp.target.chunk_cache import cache_name
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.taps import any_length_attention


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # without the prompt, with the stop token
    rounds: list[int]  # tokens gained by each round; the first token comes from the prompt's pass, and is in none
    seconds: float  # spent in those rounds
    drafted: tuple[bool, ...] = ()  # for each token, whether it is an accepted draft


def draft_sampler(sampler: Sampler) -> Sampler:
    """As in vLLM, drafts are drawn at the request's temperature, without its top-k and top-p."""
    return replace(sampler, top_p=1.0, top_k=0)


@torch.no_grad()
def decode_plainly(model: Any, prompt: list[int], limit: int, stops: Collection[int], sampler: Sampler) -> Answer:
    cache = cache_name(model)
    with any_length_attention():
        output = model(torch.tensor([prompt], device=model.device), use_cache=True, logits_to_keep=1)
        token = sampler.pick(output.logits[:, -1].float())
        tokens = token.tolist()
        started = time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in stops:
            output = model(token[None], **{cache: getattr(output, cache)}, use_cache=True)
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
        picker = draft_sampler(sampler)
        verifier = Verifier(model, drafter.spec.target_layer_ids, torch.tensor(prompt, device=model.device))
        gained, features = sampler.pick(verifier.prompt_logits), verifier.prompt_features
        tokens, rounds, drafted = gained.tolist(), [], [False]
        started = time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in stops:
            room = limit - len(tokens)
            anchor = gained[-1]  # The target has not read it yet, so `features` end just before it.
            drafts, draft_logits = drafting.propose(features, anchor, drafter.spec.drafts, picker.pick)
            target_logits, features = verifier.read(torch.cat([anchor[None], drafts]))
            gained = sampler.verify(drafts, draft_logits, target_logits, picker)
            verifier.take_back(len(drafts) + 1 - len(gained))
            features = features[: len(gained)]
            kept = _through_first_stop(gained[:room].tolist(), stops)
            tokens += kept
            rounds.append(len(kept))
            drafted += [index < len(gained) - 1 for index in range(len(kept))]
    return Answer(tokens, rounds, time.perf_counter() - started, tuple(drafted))


def _through_first_stop(tokens: list[int], stops: Collection[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stops), tokens)
