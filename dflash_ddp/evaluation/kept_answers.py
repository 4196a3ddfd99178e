"""The target's answers to a suite: generated in batches, once. `answer_store` keeps them for every drafter."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.evaluation.prompts import Case, Turn
from dflash_ddp.generation.continuous import Capacity, ContinuousBatch
from dflash_ddp.generation.local import Chat, room_to_batch
from dflash_ddp.generation.padded import PaddedBatch
from dflash_ddp.generation.request import FEW, Batch, Request
from dflash_ddp.generation.turns import Question
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.sampling import Sampler


def sampler_of(settings: Settings) -> Sampler:
    return Sampler(settings.evaluate.temperature, settings.evaluate.top_p, settings.evaluate.top_k)


def draws_for(purpose: str, settings: Settings, case: Case, prompt: list[int], count: int) -> np.ndarray:
    """Uniform in [0, 1), and the same on any rank, in any batch and for any drafter."""
    return np.random.default_rng(int(digest([purpose, settings.seed, case.number, prompt]), 16)).random(count)


def answer_with_model(settings: Settings, model: Any, cases: Sequence[Case]) -> list[Case]:
    if not (missing := sum(not case.turns for case in cases)):
        return list(cases)
    sampler, stops = sampler_of(settings), stop_tokens(settings.target)
    asked = RegenerateSettings(
        max_new_tokens=settings.evaluate.max_new_tokens, batch_size=settings.regenerate.batch_size
    )
    room = (
        "the target is tensor-parallel"
        if settings.target.gpus > 1
        else room_to_batch(model, asked, missing, "evaluate")
    )
    if isinstance(room, Capacity):
        return answer_cases(settings, model, ContinuousBatch(model, room, sampler, stops), cases)
    log.info(f"The answers come in padded batches, which are slower, since {room}.")
    return answer_cases(settings, model, PaddedBatch(model, asked.batch_size or FEW, sampler, stops), cases)


def answer_cases(settings: Settings, model: Any, batch: Batch, cases: Sequence[Case]) -> list[Case]:
    """Those that have no answers yet. Of `model`, only the configs are read."""
    keys, longest = settings.evaluate, load_facts(settings.target).max_positions
    chat = cache(lambda: Chat(settings, model))  # Only later turns need it.

    def request_for(case: Case, prompt: list[int]) -> Request:
        most = min(keys.max_new_tokens, longest - len(prompt))
        draws = draws_for("answer", settings, case, prompt, most).tolist() if keys.temperature else ()
        return Request(prompt, most, draws=draws)

    def requests_of(case: Case) -> Generator[Request, None, None]:
        """Each must be answered before the next is taken. A recorded answer stays the history of later turns."""
        yield (request := request_for(case, case.prompt))
        if case.chat is None:
            return
        messages = case.chat["messages"]
        ends = [place + 1 for place, message in enumerate(messages) if message["role"] == "user"]
        ends = ends[case.chat.get("left_out", 0) :]
        question = Question(messages[: ends[0]], case.chat["tools"], variables=case.chat["variables"])
        for start, end in pairwise(ends):
            recorded = any(message["role"] == "assistant" for message in messages[start:end])
            own = [] if recorded else [chat().in_words(question, request)]
            question = replace(question, messages=[*question.messages, *own, *messages[start:end]])
            yield (request := request_for(case, chat().request(question).prompt))

    answered = [case if case.turns else replace(case, turns=[]) for case in cases]
    waiting, asked = deque[Request](), dict[Request, tuple[Case, Generator]]()

    def ask_next(case: Case, requests: Generator[Request, None, None]) -> None:
        try:
            waiting.append(request := next(requests))
            asked[request] = case, requests
            return
        except Unusable as error:
            log.warning(f"Conversation {case.number + 1} is evaluated only through turn {len(case.turns)}: {error}")
        except StopIteration:
            pass
        progress.advance()

    progress = Progress("Answered", sum(not case.turns for case in cases))
    for case in answered:
        if not case.turns:
            ask_next(case, requests_of(case))
    while asked:
        for request in batch.advance(waiting):
            case, requests = asked.pop(request)
            case.turns.append(Turn(request.prompt, request.answer))
            ask_next(case, requests)
    return answered
