"""Evaluation on the ranks that hold the target. Rank 0 deals the conversations, keeps the answers and collects."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log, speak
from dflash_ddp.core.devices import compute_dtype, free_memory
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.mailbox import Mailbox
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.importing import load_drafter, read_spec
from dflash_ddp.evaluation.answer_store import AnswerStore
from dflash_ddp.evaluation.breakdown import Scored
from dflash_ddp.evaluation.kept_answers import answer_with_model
from dflash_ddp.evaluation.prompts import Case, Suite
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.scoring import as_sample, draft_counts, new_scorer, score_cases
from dflash_ddp.evaluation.spot_check import Decoded, decode_cases
from dflash_ddp.evaluation.summary import Measured, evaluation_of
from dflash_ddp.target.checking import SAMPLES
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.target.prefill import checked_target

_DEALT, _TO_DECODE = "the prompts to evaluate on", "the answers to decode"


def evaluate_together(
    job: Job,
    split: Split,
    replica: dist.ProcessGroup | None,
    settings: Settings,
    drafter: str | Path,
    suites: list[Suite],
) -> Evaluation | None:
    """Every rank calls it. Only rank 0 needs the `suites`, and only it gets the result."""
    job.watchdog.enter("evaluating", "patient")
    if job.rank == 0:
        store = AnswerStore(settings)
        suites = list(map(store.with_kept, suites))
        _deal(job, split, _DEALT, [case for suite in suites for case in suite.cases], settings.evaluate.drafts)
    if job.role != "drafter" and job.rank != 0:
        speak(job.rank == split.senders[0])  # Where rank 0 is a drafter, it cannot see how far this has come.
    stages = iter(()) if job.role == "drafter" else _stages(job, replica, settings, drafter)

    def work_and_collect(topic: str) -> list[Any]:
        done = next(stages, None)
        if job.rank in split.senders:
            Mailbox(job.store, topic).put(job.rank, done)
        return _take(job, topic, split.senders) if job.rank == 0 else []

    answered = [Case.from_json(case) for case in _interleaved(work_and_collect("the answers to evaluate on"))]
    if job.rank == 0:
        _keep_new_answers(store, suites, iter(answered))
        count = min(settings.evaluate.decoded, len(answered))
        to_decode = [place * len(answered) // count for place in range(count)]
        _deal(job, split, _TO_DECODE, [answered[place] for place in to_decode])
    found = work_and_collect("the evaluation")
    if job.rank != 0:
        return None
    rounds, decoded, seconds = zip(*found, strict=True)
    scored = list(map(Scored, answered, _interleaved(rounds)))
    checks = [(scored[at], Decoded(**each)) for at, each in zip(to_decode, _interleaved(decoded), strict=True)]
    counts = draft_counts(settings, read_spec(drafter, load_facts(settings.target)))
    return evaluation_of(store, drafter, suites, Measured(counts, scored, checks, job.device.type, max(seconds)))


def _deal(job: Job, split: Split, topic: str, cases: list[Case], drafts: Sequence[int] = ()) -> None:
    """One by one, to each copy of the target in turn. evaluate.drafts goes along: a server may have added to it."""
    for share, sender in enumerate(split.senders):
        dealt = [vars(case) for case in cases[share :: len(split.senders)]]
        for rank in split.replica_of(sender):
            Mailbox(job.store, topic).put(rank, [dealt, list(drafts)])


def _keep_new_answers(store: AnswerStore, suites: list[Suite], answered: Iterator[Case]) -> None:
    for suite in suites:
        cases = [next(answered) for _ in suite.cases]
        if not suite.is_answered:
            store.keep(replace(suite, cases=cases))


def _stages(job: Job, replica: dist.ProcessGroup | None, settings: Settings, drafter_name: str | Path) -> Iterator[Any]:
    """One copy of the target yields its answered cases; then their rounds, what it decoded, and the scoring's time."""
    ((dealt, drafts),) = _take(job, _DEALT, [job.rank])
    cases = list(map(Case.from_json, dealt))
    if not cases:
        yield from ([], ([], [], 0.0))
        return
    facts, model = load_facts(settings.target), load_model(settings.target, job.device, replica)
    if all(case.turns for case in cases):
        log.info("The target's answers were kept from an earlier evaluation.")
    cases = answer_with_model(settings, model, cases)
    yield [vars(case) for case in cases]

    free_memory()
    drafter = load_drafter(drafter_name, facts, job.device, compute_dtype(job.device))
    ((dealt, _),) = _take(job, _TO_DECODE, [job.rank])
    decoded = decode_cases(settings, model, drafter, list(map(Case.from_json, dealt)))
    started, samples = time.perf_counter(), [as_sample(case.turns[0]) for case in cases[:SAMPLES]]
    scorer = new_scorer(settings.with_values({"evaluate.drafts": drafts}), drafter, vocabulary_of(model, facts))
    target, _ = checked_target(model, facts, scorer.layout.layers, samples)
    rounds = score_cases(settings, scorer, cases, target.features)
    yield rounds, list(map(asdict, decoded)), time.perf_counter() - started


def _take(job: Job, topic: str, ranks: Sequence[int]) -> list[Any]:
    job.watchdog.enter(f"waiting for {topic}", "waiting")
    taken = list(map(Mailbox(job.store, topic).take, ranks))
    job.watchdog.enter("evaluating", "patient")
    return taken


def _interleaved(shares: Sequence[list[Any]]) -> list[Any]:
    """What was dealt one by one, in its order."""
    return [shares[place % len(shares)][place // len(shares)] for place in range(sum(map(len, shares)))]
