"""Greedy evaluation without the target: its hidden states come from features.url or features.path."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config, load_facts, load_tokenizer
from dflash_ddp.core.row import Row
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.drafter.importing import load_drafter, read_spec
from dflash_ddp.evaluation.answer_store import AnswerStore
from dflash_ddp.evaluation.breakdown import Scored
from dflash_ddp.evaluation.kept_answers import answer_cases
from dflash_ddp.evaluation.prompts import Case, Suite, Turn
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.run_prompts import prompts_trained_on
from dflash_ddp.evaluation.scoring import new_scorer, score_cases
from dflash_ddp.evaluation.summary import Measured, evaluation_of
from dflash_ddp.features.outside import open_states
from dflash_ddp.features.read_ahead import HostStates, states_of
from dflash_ddp.features.served import ServedStates
from dflash_ddp.generation.request import Request
from dflash_ddp.target.checking import Sample
from dflash_ddp.target.weights import read_vocabulary


def check_greedy(settings: Settings) -> None:
    if settings.features.url is not None and settings.evaluate.prompts and settings.evaluate.temperature:
        raise UserError("With features.url only greedy decoding can be evaluated; set evaluate.temperature=0.")


def vocabulary_on(device: torch.device, settings: Settings) -> Vocabulary:
    stored = read_vocabulary(settings.target, load_facts(settings.target))
    embedding, head = (each.to(device, compute_dtype(device)) for each in (stored.embedding, stored.head))
    return replace(stored, embedding=embedding, head=head)


class _ServedBatch:
    def __init__(self, states: ServedStates) -> None:
        self.states, self.size = states, states.threads

    def advance(self, waiting: deque[Request]) -> list[Request]:
        requests = [waiting.popleft() for _ in range(min(self.size, len(waiting)))]
        with ThreadPoolExecutor(self.size) as pool:
            answers = list(pool.map(lambda each: self.states.greedy_answer(each.prompt, each.most), requests))
        for request, answer in zip(requests, answers, strict=True):
            request.answer = answer
        return requests


def evaluate_by_server(
    settings: Settings, drafter: str | Path, suites: list[Suite], device: torch.device
) -> Evaluation:
    """The servers of features.url answer the prompts."""
    configs, answered = SimpleNamespace(config=load_config(settings.target)), []
    store = AnswerStore(settings)
    with open_states(settings, read_spec(drafter, load_facts(settings.target)), rank=0) as states:
        for suite in map(store.with_kept, suites):
            answered.append(replace(suite, cases=answer_cases(settings, configs, _ServedBatch(states), suite.cases)))
            if not suite.is_answered:
                store.keep(answered[-1])
        return _evaluate(settings, drafter, answered, states, vocabulary_on(device, settings), lambda ids: ids)


def evaluate_stored(
    settings: Settings, drafter: Path, held_out: Sequence[Sample], states: HostStates, vocabulary: Vocabulary
) -> Evaluation | None:
    """On conversations that hold the target's greedy answers already. None if the drafter was trained on them all."""
    trained = prompts_trained_on(settings, drafter)
    template = template_of(load_tokenizer(settings.target), settings.data)
    cases, wholes, left_out = [], dict[bytes, np.ndarray](), 0
    for number, (ids, mask) in enumerate(held_out):
        spans, turns = np.flatnonzero(np.diff(mask.astype(bool), prepend=False, append=False)).reshape(-1, 2), []
        for start, end in spans.tolist():
            start, end = max(1, start), min(end, start + settings.evaluate.max_new_tokens)
            turn = Turn(ids[:start].tolist(), ids[start:end].tolist())
            if trained.holds(template, turn.prompt):
                left_out += 1
                continue
            turns.append(turn)
            wholes[np.array(turn.prompt + turn.without_loop().answer, np.int64).tobytes()] = ids
        if turns:
            cases.append(Case(number, None, turns[0].prompt, turns=turns))
    if not cases:
        log.warning(f"The drafter was trained on all {left_out:,} stored held-out prompts, so it is not evaluated.")
        return None
    suite = Suite("held_out", {"path": settings.data.path}, cases, left_out, trained.known)
    return _evaluate(settings, drafter, [suite], states, vocabulary, lambda ids: wholes[ids.tobytes()])


def _evaluate(
    settings: Settings,
    drafter: str | Path,
    answered: list[Suite],
    states: HostStates,
    vocabulary: Vocabulary,
    whole: Callable[[np.ndarray], np.ndarray],
) -> Evaluation:
    """`whole` gives the conversation under which `states` knows a turn's tokens."""
    head, cases = vocabulary.head, [case for suite in answered for case in suite.cases]
    scorer = new_scorer(
        settings, load_drafter(drafter, load_facts(settings.target), head.device, head.dtype), vocabulary
    )

    def fill(row: Row, features: Tensor) -> None:
        for ids, part in zip(row.token_ids.split(row.lengths), features.split(row.lengths), strict=True):
            part.copy_(states_of(states, scorer.layout.layers, head, whole(ids.numpy()))[: len(ids)].flatten(1))

    started = time.perf_counter()
    scored = list(map(Scored, cases, score_cases(settings, scorer, cases, fill)))
    measured = Measured(list(scorer.counts), scored, [], head.device.type, time.perf_counter() - started)
    return evaluation_of(AnswerStore(settings), drafter, answered, measured)
