"""The three ways to evaluate a drafter. They differ only in where the answers and the hidden states come from.

| Function             | Answers                       | Hidden states                 |
| `evaluate_together`  | The target, on a job's ranks  | The target, on a job's ranks  |
| `evaluate_by_server` | The servers of features.url   | The servers of features.url   |
| `evaluate_stored`    | The held-out conversations    | The files of features.path    |

Each of them scores with `score_cases`, and makes its result with `evaluation_of`.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log, speak
from dflash_ddp.core.devices import compute_dtype, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.distributed.groups import watch_collectives
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.store import Mailbox
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.importing import load_drafter, read_spec
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.evaluation.answers import AnswerStore, answer_with_model, answer_with_servers, sampler_of
from dflash_ddp.evaluation.decoding import Decoded, decode_cases
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.scoring import (
    Rounds,
    Scorer,
    as_sample,
    draft_counts,
    score_cases,
    states_from_host,
    states_from_target,
)
from dflash_ddp.evaluation.suites import Case, Suite, Turn, cases_of
from dflash_ddp.evaluation.summary import Measured, evaluation_of
from dflash_ddp.evaluation.trained_prompts import prompts_trained_on
from dflash_ddp.features.host_states import HostStates, open_states
from dflash_ddp.images.marks import has_images
from dflash_ddp.target.loading import load_model, read_vocabulary, vocabulary_of
from dflash_ddp.target.self_check import SAMPLES, Sample
from dflash_ddp.target.taps import decoder_of
from dflash_ddp.target.vision import Vision


class _Share(NamedTuple):
    """What one copy of the target has measured for one drafter. It travels to rank 0 as JSON."""

    rounds: list[list[Rounds]]
    decoded: list[dict[str, Any]]  # the fields of each Decoded
    scoring_seconds: float


def evaluate_together(
    job: Job,
    split: Split,
    replica: dist.ProcessGroup | None,
    settings: Settings,
    drafters: Sequence[str | Path],
    suites: list[Suite],
) -> list[Evaluation]:
    """Evaluate on the ranks that hold the target. Each copy of the target takes a share of the conversations.

    The `drafters` must have the same taps. Every rank calls this. Only rank 0 needs the `suites`, and only rank 0 gets
    the results.
    """
    job.watchdog.enter("evaluating", "patient")
    if job.role != "drafter" and job.rank != 0:
        speak(job.rank == split.senders[0])  # If rank 0 is a drafter rank, it cannot see the progress.
    facts = load_facts(settings.target)
    counts: list[list[int]] = []
    if job.rank == 0:
        store = AnswerStore(settings)
        suites = [store.with_kept(suite) for suite in suites]
        counts = [draft_counts(settings.evaluate.drafts, read_spec(drafter, facts)) for drafter in drafters]
    counts = job.broadcast("the numbers of drafts", counts)  # Only rank 0 knows how many drafts a server has added.
    job.watchdog.enter("evaluating", "patient")

    # The answers are kept before anything is scored, so that a failure in scoring does not lose them.
    own_cases = _deal(job, split, "the prompts to evaluate on", cases_of(suites))
    vision = Vision(settings, job.device)
    if own_cases:
        model = load_model(settings.target, job.device, replica)
        watch_collectives(job, decoder_of(model), replica)
        own_cases = answer_with_model(settings, model, own_cases, vision)
    shares = _collect(job, split, "the answers to evaluate on", [vars(case) for case in own_cases])
    answered = [Case.from_json(case) for case in _interleave(shares)]
    if job.rank == 0:
        suites = store.keep_new(suites, answered)

    places = _spread(settings.evaluate.decoded, len(answered))
    to_decode = _deal(job, split, "the answers to decode", [answered[place] for place in places])
    own = [_Share([], [], 0.0)] * len(drafters)
    if own_cases:
        free_memory()
        loaded = [load_drafter(drafter, facts, job.device, compute_dtype(job.device)) for drafter in drafters]
        own = _measure_with_model(settings, model, loaded, counts, own_cases, to_decode, vision)
    by_copy = _collect(job, split, "the evaluation", own)
    if job.rank != 0:
        return []

    evaluations = []
    for drafter, its_counts, *parts in zip(drafters, counts, *by_copy, strict=True):
        rounds, decoded, seconds = zip(*parts, strict=True)
        measured = Measured(
            counts=its_counts,
            rounds=_interleave(rounds),
            decoded={place: Decoded(**each) for place, each in zip(places, _interleave(decoded), strict=True)},
            device=job.device.type,
            scoring_seconds=max(seconds),
        )
        evaluations.append(evaluation_of(store, drafter, suites, measured))
    return evaluations


def evaluate_by_server(
    settings: Settings, drafter: str | Path, suites: list[Suite], device: torch.device
) -> Evaluation:
    """Evaluate greedily, with the answers and the hidden states that the servers of features.url give."""
    store = AnswerStore(settings)
    answered = []
    with open_states(settings, read_spec(drafter, load_facts(settings.target)), rank=0) as states:
        for suite in map(store.with_kept, suites):
            answered += store.keep_new([suite], answer_with_servers(settings, states, suite.cases))
        vocabulary = vocabulary_on(device, settings)
        measured = _measure_with_states(settings, drafter, cases_of(answered), states, vocabulary)
    return evaluation_of(store, drafter, answered, measured)


def evaluate_stored(
    settings: Settings, drafter: Path, held_out: Sequence[Sample], states: HostStates, vocabulary: Vocabulary
) -> Evaluation | None:
    """Evaluate on conversations that hold the target's greedy answers. None if the drafter was trained on them all."""
    trained = prompts_trained_on(settings, drafter)
    template = template_of(load_tokenizer(settings.target), settings.data)
    cases = []
    left_out = 0
    conversations: dict[tuple[int, ...], np.ndarray] = {}  # The files know only whole conversations, not their turns.
    for number, (ids, mask) in enumerate(held_out):
        turns = _turns_of(ids, mask, settings.evaluate.max_new_tokens)
        new_turns = [turn for turn in turns if not trained.holds(template, turn.prompt)]
        left_out += len(turns) - len(new_turns)
        for turn in new_turns:
            conversations[tuple(turn.prompt + turn.without_loop().answer)] = ids
        if new_turns:
            cases.append(Case(number, None, new_turns[0].prompt, turns=new_turns))
    if not cases:
        log.warning(
            f"The drafter was trained on all that is stored of the held-out data ({counted(left_out, 'prompt')}), "
            "so it is not evaluated."
        )
        return None
    measured = _measure_with_states(
        settings, drafter, cases, states, vocabulary, lambda ids: conversations[tuple(ids.tolist())]
    )
    suite = Suite("held_out", {"path": settings.data.path}, cases, left_out, trained.known)
    return evaluation_of(AnswerStore(settings), drafter, [suite], measured)


def check_greedy(settings: Settings) -> None:
    if settings.features.url is not None and settings.evaluate.prompts and settings.evaluate.temperature:
        raise UserError("With features.url only greedy decoding can be evaluated; set evaluate.temperature=0.")


def vocabulary_on(device: torch.device, settings: Settings) -> Vocabulary:
    """Read the target's embedding and head from its files, without loading the rest of it."""
    stored = read_vocabulary(settings.target, load_facts(settings.target))
    dtype = compute_dtype(device)
    return replace(stored, embedding=stored.embedding.to(device, dtype), head=stored.head.to(device, dtype))


def _measure_with_model(
    settings: Settings,
    model: Any,
    drafters: list[Drafter],
    counts: list[list[int]],
    cases: list[Case],
    to_decode: list[Case],
    vision: Vision,
) -> list[_Share]:
    """Real decoding comes first, since the source of hidden states takes the model apart."""
    decoded = [decode_cases(settings, model, drafter, to_decode, vision) for drafter in drafters]

    started = time.perf_counter()
    vocabulary = vocabulary_of(model, load_facts(settings.target))
    sampler = sampler_of(settings.evaluate)
    scorers = [Scorer(drafter, vocabulary, sampler, each) for drafter, each in zip(drafters, counts, strict=True)]
    assert all(scorer.layout == scorers[0].layout for scorer in scorers)
    with_images_first = sorted(cases, key=lambda case: not has_images(case.prompt))
    samples = [as_sample(case.turns[0]) for case in with_images_first[:SAMPLES]]
    fill = states_from_target(scorers[0], settings.target, model, samples, vision)
    shares = []
    for scorer, its_decoded in zip(scorers, decoded, strict=True):
        rounds = score_cases(settings, scorer, cases, fill)
        shares.append(_Share(rounds, list(map(asdict, its_decoded)), time.perf_counter() - started))
        started = time.perf_counter()
    return shares


def _measure_with_states(
    settings: Settings,
    drafter: str | Path,
    cases: list[Case],
    states: HostStates,
    vocabulary: Vocabulary,
    stored_as: Callable[[np.ndarray], np.ndarray] = lambda ids: ids,
) -> Measured:
    """Score the cases without the target. Nothing can then be really decoded."""
    head = vocabulary.head
    loaded = load_drafter(drafter, load_facts(settings.target), head.device, head.dtype)
    counts = draft_counts(settings.evaluate.drafts, loaded.spec)
    scorer = Scorer(loaded, vocabulary, sampler_of(settings.evaluate), counts)
    started = time.perf_counter()
    rounds = score_cases(settings, scorer, cases, states_from_host(scorer, states, stored_as))
    return Measured(counts, rounds, {}, head.device.type, time.perf_counter() - started)


def _turns_of(ids: np.ndarray, mask: np.ndarray, most: int) -> list[Turn]:
    """Cut a conversation into a turn for each stretch that has loss, with at most `most` tokens in its answer."""
    edges = np.flatnonzero(np.diff(mask.astype(bool), prepend=False, append=False))
    turns = []
    for start, end in edges.reshape(-1, 2).tolist():
        end = min(end, start + most)
        start = max(1, start)  # A prompt needs a token.
        turns.append(Turn(ids[:start].tolist(), ids[start:end].tolist()))
    return turns


def _spread(wanted: int, total: int) -> list[int]:
    """Choose up to `wanted` places at equal distances among `total`."""
    count = min(wanted, total)
    return [place * total // count for place in range(count)]


def _deal(job: Job, split: Split, topic: str, cases: list[Case]) -> list[Case]:
    """Deal rank 0's cases to the copies of the target in turn. Every rank calls this, and gets its copy's share."""
    mailbox = Mailbox(job.store, topic)  # Cases can be far larger than what `job.post` carries.
    if job.rank == 0:
        for share, sender in enumerate(split.senders):
            dealt = [vars(case) for case in cases[share :: len(split.senders)]]
            for rank in split.replica_of(sender):
                mailbox.put(rank, dealt)
    if job.role == "drafter":
        return []
    (own,) = _take(job, mailbox, topic, [job.rank])
    return [Case.from_json(case) for case in own]


def _collect(job: Job, split: Split, topic: str, value: Any) -> list[Any]:
    """Bring one value from each copy of the target to rank 0. Every rank calls this, and the others get nothing."""
    mailbox = Mailbox(job.store, topic)
    if job.rank in split.senders:
        mailbox.put(job.rank, value)
    return _take(job, mailbox, topic, split.senders) if job.rank == 0 else []


def _take(job: Job, mailbox: Mailbox, topic: str, ranks: Sequence[int]) -> list[Any]:
    job.watchdog.enter(f"waiting for {topic}", "waiting")
    taken = [mailbox.take(rank) for rank in ranks]
    job.watchdog.enter("evaluating", "patient")
    return taken


def _interleave(shares: Sequence[list[Any]]) -> list[Any]:
    """Put what `_deal` has dealt back in its order."""
    total = sum(len(share) for share in shares)
    return [shares[place % len(shares)][place // len(shares)] for place in range(total)]
