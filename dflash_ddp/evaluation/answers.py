"""The target's answers to a suite. They are generated once, in batches, and kept in files for every drafter."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import EvaluateSettings, RegenerateSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest, read_json, write_json
from dflash_ddp.core.pretrained import load_config, load_facts, load_tokenizer
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.evaluation.suites import Case, Suite, Turn, holds_an_answer, user_turn_ends
from dflash_ddp.features.served import ServedStates
from dflash_ddp.generation.batches import DEFAULT_BATCH_SIZE, Batch, Capacity, ContinuousBatch, PaddedBatch, Request
from dflash_ddp.generation.local import Chat, room_to_batch
from dflash_ddp.generation.turns import Question
from dflash_ddp.reporting.trained_for import recorded_identity
from dflash_ddp.target.identity import identify, pinned, stop_tokens, version_of
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.vision import Vision

FORMAT_VERSION = 2  # of a file of answers


def sampler_of(keys: EvaluateSettings) -> Sampler:
    return Sampler(keys.temperature, keys.top_p, keys.top_k)


def draws_for(purpose: str, seed: int, case: Case, prompt: list[int], count: int) -> np.ndarray:
    """Draw uniform numbers in [0, 1), which are the same on any rank, in any batch and for any drafter."""
    return np.random.default_rng(int(digest([purpose, seed, case.number, prompt]), 16)).random(count)


def answer_with_model(
    settings: Settings, model: Any, cases: Sequence[Case], vision: Vision | None = None
) -> list[Case]:
    """Return the cases with their answers. The loaded target generates those that are missing."""
    missing = sum(not case.turns for case in cases)
    if not missing:
        log.info("The target's answers were kept from an earlier evaluation.")
        return list(cases)
    return answer_cases(settings, model, _model_batch(settings, model, missing, vision), cases)


def answer_with_servers(settings: Settings, states: ServedStates, cases: Sequence[Case]) -> list[Case]:
    """Return the cases with their answers. The servers of features.url generate those that are missing, greedily."""
    without_weights = SimpleNamespace(config=load_config(settings.target))
    return answer_cases(settings, without_weights, _ServedBatch(states), cases)


def answer_cases(settings: Settings, model: Any, batch: Batch, cases: Sequence[Case]) -> list[Case]:
    """Have `batch` answer every turn of the cases that have no answers yet. Of `model`, only the config is read."""
    chat = cache(lambda: Chat(settings, model))  # Only a conversation with further turns needs it.
    max_positions = load_facts(settings.target).max_positions
    answered = [case if case.turns else replace(case, turns=[]) for case in cases]
    unanswered = [case for case in answered if not case.turns]
    progress = Progress("Answered", len(unanswered))
    waiting: deque[Request] = deque()
    in_flight: dict[Request, tuple[Case, Iterator[Request]]] = {}

    def ask_next(case: Case, requests: Iterator[Request]) -> None:
        try:
            request = next(requests, None)
        except Unusable as error:
            log.warning(f"Conversation {case.number + 1} is evaluated only through turn {len(case.turns)}: {error}")
            request = None
        if request is None:
            progress.advance()
        else:
            waiting.append(request)
            in_flight[request] = (case, requests)

    for case in unanswered:
        ask_next(case, _requests_of(settings, case, chat, max_positions))
    while in_flight:
        for request in batch.advance(waiting):
            case, requests = in_flight.pop(request)
            case.turns.append(Turn(request.prompt, request.answer))
            ask_next(case, requests)
    return answered


def _requests_of(settings: Settings, case: Case, chat: Callable[[], Chat], max_positions: int) -> Iterator[Request]:
    """Yield a request for each of the user's turns. Each must be answered before the next is taken.

    Every turn is asked, but a recorded answer stays in the history of later turns, with its tool calls and their
    results. Generation's `Dialogue` cannot do that: it replaces the recorded answers, or asks only the last turn.
    """
    keys = settings.evaluate

    def request_for(prompt: list[int]) -> Request:
        most = min(keys.max_new_tokens, max_positions - len(prompt))
        draws = draws_for("answer", settings.seed, case, prompt, most).tolist() if keys.temperature else ()
        return Request(prompt, most, draws=draws)

    request = request_for(case.prompt)
    yield request
    if case.chat is None:
        return
    messages = case.chat["messages"]
    ends = user_turn_ends(messages)[case.chat.get("left_out", 0) :]
    question = Question(messages[: ends[0]], case.chat["tools"], variables=case.chat["variables"])
    for start, end in pairwise(ends):
        following = messages[start:end]
        if not holds_an_answer(following):
            following = [chat().in_words(question, request), *following]
        question = replace(question, messages=[*question.messages, *following])
        request = request_for(chat().request(question).prompt)
        yield request


def _model_batch(settings: Settings, model: Any, conversations: int, vision: Vision | None) -> Batch:
    sampler = sampler_of(settings.evaluate)
    stops = stop_tokens(settings.target)
    batch_size = settings.regenerate.batch_size
    if settings.target.gpus > 1:
        reason = "the target is tensor-parallel"
    else:
        keys = RegenerateSettings(max_new_tokens=settings.evaluate.max_new_tokens, batch_size=batch_size)
        room = room_to_batch(model, keys, conversations, "evaluate")
        if isinstance(room, Capacity):
            return ContinuousBatch(model, room, sampler, stops, vision)
        reason = room
    log.info(f"The answers come in padded batches, which are slower, since {reason}.")
    return PaddedBatch(model, batch_size or DEFAULT_BATCH_SIZE, sampler, stops, vision)


class _ServedBatch:
    """A `Batch` whose requests go to the servers of features.url."""

    def __init__(self, states: ServedStates) -> None:
        self.states = states
        self.size = states.threads

    def advance(self, waiting: deque[Request]) -> list[Request]:
        requests = [waiting.popleft() for _ in range(min(self.size, len(waiting)))]
        with ThreadPoolExecutor(self.size) as pool:
            answers = list(pool.map(lambda each: self.states.greedy_answer(each.prompt, each.most), requests))
        for request, answer in zip(requests, answers, strict=True):
            request.answer = answer
        return requests


def target_fingerprint(settings: Settings) -> str:
    """This reads the weights once in a process, and not at all if they are the files that the run recorded."""
    return identify(pinned(settings.target), recorded_identity(settings.run_dir)).fingerprint


class AnswerStore:
    """The kept answers of one target under one way of sampling. Each file is named by all that decides its answers.

    Making a store reads the target's files.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.fingerprint = target_fingerprint(settings)
        self._stops = stop_tokens(settings.target)
        self._max_positions = load_facts(settings.target).max_positions
        self._template = template_of(load_tokenizer(settings.target), settings.data)
        self._seed = settings.seed if settings.evaluate.temperature else None

    def questions(self, suite: Suite) -> str:
        """Return a digest of all that the suite asks and how it asks, whatever the target is."""
        keys = self.settings.evaluate
        sampling = [keys.temperature, keys.top_p, keys.top_k] if keys.temperature else None
        has_later_turns = any(case.chat for case in suite.cases)
        rendering = [self._template.tokenizer.chat_template, self._template.variables] if has_later_turns else None
        asked = [(case.number, case.prompt, case.chat) for case in suite.cases]
        return digest([asked, rendering, keys.max_new_tokens, sampling])

    def key(self, suite: Suite) -> str:
        """Return a digest of all that decides the suite's answers. Only results with the same key can be compared."""
        return digest([self.questions(suite), [self.fingerprint, self._stops], self._seed])

    def with_kept(self, suite: Suite) -> Suite:
        """Return the suite with its kept answers, or as it is if there are none."""
        kept = _read_answers(self.settings.run_dir.kept_answers(self.key(suite)), suite)
        return kept or self._adopt_format_1(suite) or suite

    def keep_new(self, suites: list[Suite], answered: list[Case]) -> list[Suite]:
        """Give the suites their `answered` cases, which are in the same order, and keep the answers that are new."""
        remaining = iter(answered)
        filled = []
        for suite in suites:
            filled.append(replace(suite, cases=list(islice(remaining, len(suite.cases)))))
            if not suite.is_answered:
                self._write(filled[-1])
        return filled

    def cut_answers(self, suite: Suite) -> int:
        """Count the answers that a length limit ended, and not the target."""
        most = self.settings.evaluate.max_new_tokens
        return sum(
            len(answer) >= min(most, self._max_positions - len(prompt)) and answer[-1] not in self._stops
            for prompt, answer in suite.turns
        )

    def _write(self, suite: Suite) -> None:
        contents = {
            "format_version": FORMAT_VERSION,
            "suite": suite.name,
            "target": self.settings.target.name,
            "target_fingerprint": self.fingerprint,
            "stop_tokens": self._stops,
            "conversations": [[turn._asdict() for turn in case.turns] for case in suite.cases],
        }
        write_json(self.settings.run_dir.kept_answers(self.key(suite)), contents, indent=None)

    def _adopt_format_1(self, suite: Suite) -> Suite | None:
        """Such a file's name vouches for the target's weights, but only the answers show which stop tokens it had."""
        key = digest([self.questions(suite), version_of(self.settings.target), self._seed])
        path = self.settings.run_dir.kept_answers(key)
        kept = _read_answers(path, suite)
        if not kept:
            return None
        stops = set(self._stops)
        ran_past_a_stop = any(stops.intersection(turn.answer[:-1]) for turn in kept.turns)
        without_a_stop = sum(stops.isdisjoint(turn.answer) for turn in kept.turns)
        if ran_past_a_stop or without_a_stop > self.cut_answers(kept):
            log.info(f"The answers in {path} were made with other stop tokens, so they are generated again.")
            return None
        log.info(f"Adopting the answers in {path}, which an earlier release kept for this target.")
        self._write(kept)
        return kept


def _read_answers(path: Path, suite: Suite) -> Suite | None:
    contents = read_json(path)
    if not contents:
        return None
    if contents["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    cases = []
    for case, turns in zip(suite.cases, contents["conversations"], strict=True):
        cases.append(replace(case, turns=[Turn(**turn) for turn in turns]))
    return replace(suite, cases=cases)
