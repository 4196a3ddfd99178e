"""The target's answers to a suite: generated in batches, once, and kept for every drafter."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.command_keys import RegenerateSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest, read_json, write_json
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.evaluation.prompts import Case, Suite, Turn
from dflash_ddp.generation.continuous import Capacity, ContinuousBatch
from dflash_ddp.generation.local import Chat, room_to_batch
from dflash_ddp.generation.padded import PaddedBatch
from dflash_ddp.generation.request import FEW, Batch, Request
from dflash_ddp.generation.turns import Question
from dflash_ddp.reporting.run_facts import recorded_target
from dflash_ddp.target.identity import identify, pinned, stop_tokens, version_of
from dflash_ddp.target.loading import stop_token_ids
from dflash_ddp.target.sampling import Sampler

FORMAT_VERSION = 2


def sampler_of(settings: Settings) -> Sampler:
    return Sampler(settings.evaluate.temperature, settings.evaluate.top_p, settings.evaluate.top_k)


def draws_for(purpose: str, settings: Settings, case: Case, prompt: list[int], count: int) -> np.ndarray:
    """Uniform in [0, 1), and the same on any rank, in any batch and for any drafter."""
    return np.random.default_rng(int(digest([purpose, settings.seed, case.number, prompt]), 16)).random(count)


def questions_digest(settings: Settings, suite: Suite) -> str:
    """Of all that a suite asks, and how, whatever the target."""
    keys, template = settings.evaluate, template_of(load_tokenizer(settings.target), settings.data)
    sampling = [keys.temperature, keys.top_p, keys.top_k] if keys.temperature else None
    later_turns = [template.tokenizer.chat_template, template.variables] if any(c.chat for c in suite.cases) else None
    return digest(
        [[(each.number, each.prompt, each.chat) for each in suite.cases], later_turns, keys.max_new_tokens, sampling]
    )


def target_fingerprint(settings: Settings) -> str:
    """The weights are read once in a process, and not at all while they are the files that the run recorded."""
    return identify(pinned(settings.target), recorded_target(settings.run_dir)).fingerprint


def answers_key(settings: Settings, suite: Suite) -> str:
    """Of all that decides a suite's answers. Only results with the same one can be compared."""
    target = [target_fingerprint(settings), stop_tokens(settings.target)]
    return digest([questions_digest(settings, suite), target, _seed(settings)])


def with_kept_answers(settings: Settings, suite: Suite) -> Suite:
    """Unchanged if there are none."""
    kept = _read_answers(settings.run_dir.kept_answers(answers_key(settings, suite)), suite)
    return kept or _adopt_format_1(settings, suite) or suite


def keep_answers(settings: Settings, suite: Suite) -> None:
    conversations = [[turn._asdict() for turn in case.turns] for case in suite.cases]
    about = {"format_version": FORMAT_VERSION, "suite": suite.name, "target": settings.target.name}
    about |= {"target_fingerprint": target_fingerprint(settings), "stop_tokens": stop_tokens(settings.target)}
    path = settings.run_dir.kept_answers(answers_key(settings, suite))
    write_json(path, about | {"conversations": conversations}, indent=None)


def cut_answers(settings: Settings, cases: Sequence[Case]) -> int:
    """How many the length limit ended, and not the target."""
    stops, positions = stop_tokens(settings.target), load_facts(settings.target).max_positions
    return sum(
        len(answer) >= min(settings.evaluate.max_new_tokens, positions - len(prompt)) and answer[-1] not in stops
        for case in cases
        for prompt, answer in case.turns
    )


def _seed(settings: Settings) -> int | None:
    return settings.seed if settings.evaluate.temperature else None


def _read_answers(path: Path, suite: Suite) -> Suite | None:
    if not (found := read_json(path)):
        return None
    if found["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    answered = zip(suite.cases, found["conversations"], strict=True)
    return replace(suite, cases=[replace(case, turns=[Turn(**turn) for turn in turns]) for case, turns in answered])


def _adopt_format_1(settings: Settings, suite: Suite) -> Suite | None:
    """Its name vouches for the target's weights, but not for the stop tokens. The answers themselves show those."""
    key = digest([questions_digest(settings, suite), version_of(settings.target), _seed(settings)])
    path = settings.run_dir.kept_answers(key)
    if not (kept := _read_answers(path, suite)):
        return None
    stops = set(stop_tokens(settings.target))
    answers = [turn.answer for case in kept.cases for turn in case.turns]
    ran_past_a_stop = any(stops.intersection(answer[:-1]) for answer in answers)
    without_a_stop = sum(stops.isdisjoint(answer) for answer in answers)
    if ran_past_a_stop or without_a_stop > cut_answers(settings, kept.cases):
        log.info(f"The answers in {path} were made with other stop tokens, so they are generated again.")
        return None
    log.info(f"Adopting the answers in {path}, which an earlier release kept for this target.")
    keep_answers(settings, kept)
    return kept


def answer_with_model(settings: Settings, model: Any, cases: Sequence[Case]) -> list[Case]:
    if not (missing := sum(not case.turns for case in cases)):
        return list(cases)
    sampler, stops = sampler_of(settings), stop_token_ids(model, load_tokenizer(settings.target))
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
