"""Real speculative decoding of a few prompts, beside plain decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DECODED_TOKENS
from dflash_ddp.core.console import Progress
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.evaluation.decoding import Answer, decode_plainly, decode_speculatively
from dflash_ddp.evaluation.kept_answers import draws_for, sampler_of
from dflash_ddp.evaluation.prompts import Case
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import vocabulary_of

SAMPLE_PROMPT_TOKENS = 400  # that the report shows


@dataclass(frozen=True)
class Decoded:
    """A case's first turn."""

    tokens: list[int]
    rounds: list[int]  # tokens gained by each
    seconds: float
    plain_tokens: int
    plain_seconds: float
    identical: bool
    sample: dict[str, Any]  # for the report


def decode_cases(settings: Settings, model: Any, drafter: Drafter, cases: Sequence[Case]) -> list[Decoded]:
    """The cases are answered, so decoding can end where the exact count does."""
    if not cases:
        return []
    facts, tokenizer = load_facts(settings.target), load_tokenizer(settings.target)
    vocabulary, stops = vocabulary_of(model, facts), stop_tokens(settings.target)

    def both_ways(case: Case, limit: int) -> tuple[Answer, Answer]:
        seed = int(draws_for("decoding", settings, case, case.prompt, 1)[0] * 2**53)
        sampler = replace(sampler_of(settings), generator=torch.Generator(model.device).manual_seed(seed))
        limit = min(limit, settings.evaluate.max_new_tokens, facts.max_positions - len(case.prompt))
        drafted = decode_speculatively(model, drafter, vocabulary, case.prompt, limit, stops, sampler)
        return drafted, decode_plainly(model, case.prompt, limit, stops, sampler)

    both_ways(cases[0], drafter.spec.block_size + 1 if model.device.type == "cuda" else 2)  # First calls are slow.
    results, progress = [], Progress("Decoded", len(cases))
    for case in cases:
        drafted, plain = both_ways(case, case.turns[0].limit(DECODED_TOKENS))
        results.append(
            Decoded(
                tokens=drafted.tokens,
                rounds=drafted.rounds,
                seconds=drafted.seconds,
                plain_tokens=sum(plain.rounds),
                plain_seconds=plain.seconds,
                identical=drafted.tokens == plain.tokens,
                sample=_sample(tokenizer, case.prompt, drafted),
            )
        )
        progress.advance()
    return results


def _sample(tokenizer: Any, prompt: list[int], answer: Answer) -> dict[str, Any]:
    """The answer in pieces, each with whether it was drafted. A character may span two tokens, so prefixes are cut."""
    text, pieces, tokens, start = tokenizer.decode(answer.tokens), [], 0, 0
    for drafted, run in groupby(answer.drafted):
        tokens += len(list(run))
        end = max(start, len(tokenizer.decode(answer.tokens[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}")))
        pieces.append((text[start:end], drafted))
        start = end
    return {"prompt": tokenizer.decode(prompt[-SAMPLE_PROMPT_TOKENS:]), "answer": pieces}
