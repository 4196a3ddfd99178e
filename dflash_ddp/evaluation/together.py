"""Evaluation on the ranks that hold the target. Rank 0 deals the conversations, keeps the answers and collects."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log, speak
from dflash_ddp.core.devices import compute_dtype, free_memory
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.mailbox import Mailbox
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.importing import load_drafter, read_spec
from dflash_ddp.evaluation.breakdown import Scored
from dflash_ddp.evaluation.kept_answers import answer_with_model, keep_answers, with_kept_answers
from dflash_ddp.evaluation.prompts import Case, Suite
from dflash_ddp.evaluation.results import Evaluation, Measured, evaluation_of
from dflash_ddp.evaluation.scoring import as_sample, draft_counts, new_scorer, score_cases
from dflash_ddp.evaluation.spot_check import Decoded, decode_cases
from dflash_ddp.target.checking import SAMPLES
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.target.prefill import checked_target


def evaluate_together(
    job: Job,
    split: Split,
    replica: dist.ProcessGroup | None,
    settings: Settings,
    drafter: str | Path,
    suites: list[Suite],
) -> Evaluation | None:
    """Every rank calls it. Only rank 0 needs the `suites`, and only it gets the result."""
    questions, answers, scores = (
        Mailbox(job.store, f"evaluation {each}") for each in ("questions", "answers", "scores")
    )
    job.watchdog.enter("evaluating", "slow")
    if job.rank == 0:
        suites = [with_kept_answers(settings, suite) for suite in suites]
        cases = [case for suite in suites for case in suite.cases]
        count, shares = min(settings.evaluate.decoded, len(cases)), len(split.senders)
        to_decode = [place * len(cases) // count for place in range(count)]
        for share, sender in enumerate(split.senders):
            dealt = [vars(case) for case in cases[share::shares]], [vars(cases[at]) for at in to_decode[share::shares]]
            for rank in split.replica_of(sender):
                questions.put(rank, [*dealt, settings.evaluate.drafts])

    stages: Iterator[Any] = iter(())
    if job.role != "drafter":
        if job.rank != 0:
            speak(job.rank == split.senders[0])  # Where rank 0 is a drafter, it cannot see how far this has come.
        *dealt_here, drafts = _take(job, questions, [job.rank])[0]
        own, decoding = ([Case.from_json(case) for case in part] for part in dealt_here)
        stages = _stages(settings.with_values({"evaluate.drafts": drafts}), drafter, job.device, replica, own, decoding)

    def work_and_collect(mailbox: Mailbox) -> list[Any]:
        done = next(stages, None)
        if job.rank in split.senders:
            mailbox.put(job.rank, done)
        return _take(job, mailbox, split.senders) if job.rank == 0 else []

    answered = [Case.from_json(case) for case in _interleaved(work_and_collect(answers))]
    rest = iter(answered)
    for suite in suites if job.rank == 0 else ():
        whole = replace(suite, cases=[next(rest) for _ in suite.cases])
        if not suite.cases[0].turns:
            keep_answers(settings, whole)
    found = work_and_collect(scores)
    if job.rank != 0:
        return None
    rounds, decoded, seconds = zip(*found, strict=True)
    scored = list(map(Scored, answered, _interleaved(rounds)))
    checks = [(scored[at], Decoded(**each)) for at, each in zip(to_decode, _interleaved(decoded), strict=True)]
    counts = draft_counts(settings, read_spec(drafter, load_facts(settings.target)))
    return evaluation_of(settings, drafter, suites, Measured(counts, scored, checks, job.device.type, max(seconds)))


def _stages(
    settings: Settings,
    drafter_name: str | Path,
    device: torch.device,
    replica: dist.ProcessGroup | None,
    cases: list[Case],
    to_decode: list[Case],
) -> Iterator[Any]:
    """One copy of the target yields its answered cases; then their rounds, what it decoded, and the scoring's time."""
    if not cases:
        yield from ([], ([], [], 0.0))
        return
    facts, model = load_facts(settings.target), load_model(settings.target, device, replica)
    if all(case.turns for case in cases):
        log.info("The target's answers were kept from an earlier evaluation.")
    cases = answer_with_model(settings, model, cases)
    yield [vars(case) for case in cases]
    free_memory()
    drafter = load_drafter(drafter_name, facts, device, compute_dtype(device))
    decoded = decode_cases(settings, model, drafter, to_decode)
    started, scorer = time.perf_counter(), new_scorer(settings, drafter, vocabulary_of(model, facts))
    target, _ = checked_target(
        model, facts, scorer.layout.layers, [as_sample(each.turns[0]) for each in cases[:SAMPLES]]
    )
    rounds = score_cases(settings, scorer, cases, target.features)
    yield rounds, list(map(asdict, decoded)), time.perf_counter() - started


def _take(job: Job, mailbox: Mailbox, ranks: Sequence[int]) -> list[Any]:
    job.watchdog.enter("waiting for the evaluation", "waiting")
    taken = list(map(mailbox.take, ranks))
    job.watchdog.enter("evaluating", "slow")
    return taken


def _interleaved(shares: Sequence[list[Any]]) -> list[Any]:
    """What was dealt one by one, in its order."""
    return [shares[place % len(shares)][place // len(shares)] for place in range(sum(map(len, shares)))]
