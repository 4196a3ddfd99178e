"""Real speculative decoding of a set of prompts, beside plain decoding."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, log, speak
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import canonical_name, load_facts, load_tokenizer
from dflash_ddp.distributed.groups import make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import load_drafter, locate, read_spec
from dflash_ddp.engines.counters import served_acceptance
from dflash_ddp.evaluation.decoding import Answer, decode_plainly, decode_speculatively
from dflash_ddp.evaluation.exact import check_greedy, evaluate_by_server
from dflash_ddp.evaluation.prompts import corpus_trained_on, evaluation_prompts
from dflash_ddp.evaluation.results import (
    Evaluation,
    PromptResult,
    add_served,
    is_evaluated,
    read_evaluation,
    write_evaluation,
)
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.target.loading import load_model, stop_token_ids, vocabulary_of
from dflash_ddp.target.sampling import Sampler

SAMPLES, SAMPLE_PROMPT_TOKENS = 4, 400  # that the report shows


def evaluate(settings: Settings, owns_process: bool = False) -> Evaluation | None:
    """The `evaluate` command. Under torchrun, each copy of the target takes a share of the prompts."""
    if settings.evaluate.prompts == 0:
        log.info("evaluate.prompts=0: nothing to evaluate.")
        return None
    launch, gpus, run = (
        Launch.from_environment(),
        settings.target.gpus if settings.features.url is None else 1,
        settings.run_dir,
    )
    check_greedy(settings)
    if launch.world % gpus:
        raise UserError(f"target.gpus={gpus} needs torchrun --nproc_per_node {gpus}, or a multiple; or set it to 1.")
    drafter, split = settings.drafter.path or run.export.path, Split(launch.world, drafters=0, target_gpus=gpus)
    with join(settings, launch, "target", "Use shorter prompts, or raise target.gpus", owns_process) as job:
        job.watchdog.enter("reading the drafter and the prompts", "slow")
        read_spec(drafter, load_facts(settings.target))
        export = locate(drafter, weights=False)
        made = read_provenance(export)
        if made and canonical_name(made.target) != canonical_name(settings.target.name):
            log.warning(f"The drafter was trained for {made.target}, not for target.name={settings.target.name}.")
        prompts = evaluation_prompts(settings, None if settings.evaluate.path else corpus_trained_on(export, settings))
        if not prompts:
            raise UserError(
                "There are no held-out conversations to evaluate on; set evaluate.path to a file of prompts."
            )
        served = None
        if job.rank == 0:
            job.watchdog.enter("asking the server", "slow")
            served = served_acceptance(settings, prompts) if settings.evaluate.url else None
            # The server may hold the GPU, so our own result is taken from the last evaluation when that asked the same.
            job.post("the server", bool(served) and is_evaluated(settings, drafter, prompts))
        if not job.read("the server", [0])[0]:
            log.info(f"Evaluating {drafter} with {settings.target.name} on {len(prompts)} prompts")
            if settings.features.url is None:
                evaluate_together(job, split, make_groups(job, split).replica, settings, drafter, prompts)
            elif job.rank == 0:
                job.watchdog.enter("evaluating", "slow")
                evaluate_by_server(settings, drafter, prompts, job.device)
        job.watchdog.enter("writing the results", "slow")
        if served:
            add_served(run, served)
        if job.rank == 0 and made and not settings.drafter.path:
            write_card(settings)
    return read_evaluation(run)


def evaluate_together(
    job: Job,
    split: Split,
    replica: dist.ProcessGroup | None,
    settings: Settings,
    drafter: str | Path,
    prompts: list[list[int]],
) -> None:
    """Every rank calls it. Those that hold the target decode, and rank 0 writes the results."""
    if job.role != "drafter":
        job.watchdog.enter("evaluating", "slow")
        share = split.senders.index(split.replica_of(job.rank)[0])
        if job.rank != 0:
            speak(job.rank == split.senders[0])  # Where rank 0 is a drafter, it cannot see how far this has come.
        results = evaluate_share(settings, drafter, job.device, prompts, share, len(split.senders), replica)
        job.post("the evaluation", list(map(asdict, results)))
    if job.rank == 0:
        results = [PromptResult(**each) for share in job.read("the evaluation", split.senders) for each in share]
        job.watchdog.enter("writing the evaluation", "slow")
        write_evaluation(settings, drafter, prompts, results)


def evaluate_share(
    settings: Settings,
    drafter_name: str | Path,
    device: torch.device,
    prompts: list[list[int]],
    share: int = 0,
    shares: int = 1,
    group: dist.ProcessGroup | None = None,
) -> list[PromptResult]:
    """One result for each of prompts[share::shares]. All ranks of `group` call it alike."""
    numbers, keys = range(share, len(prompts), shares), settings.evaluate
    if not numbers:
        return []
    facts, tokenizer = load_facts(settings.target), load_tokenizer(settings.target)
    drafter = load_drafter(drafter_name, facts, device, compute_dtype(device))
    model = load_model(settings.target, device, group)
    vocabulary, stops = vocabulary_of(model, facts), stop_token_ids(model, tokenizer)

    def both_ways(number: int, limit: int) -> tuple[Answer, Answer]:
        seed = int(np.random.SeedSequence([settings.seed, number]).generate_state(1)[0])
        sampler = Sampler(keys.temperature, keys.top_p, keys.top_k, torch.Generator(device).manual_seed(seed))
        drafted = decode_speculatively(model, drafter, vocabulary, prompts[number], limit, stops, sampler)
        return drafted, decode_plainly(model, prompts[number], limit, stops, sampler)

    both_ways(numbers[0], limit=drafter.spec.block_size + 1 if device.type == "cuda" else 2)  # First calls are slow.
    results, progress = [], Progress("Decoded" if shares == 1 else "Decoded by the first target:", len(numbers))
    for number in numbers:
        drafted, plain = both_ways(number, keys.max_new_tokens)
        results.append(
            PromptResult(
                prompt=number,
                device=device.type,
                drafts=drafter.spec.drafts,
                rounds=drafted.rounds,
                seconds=drafted.seconds,
                plain_tokens=sum(plain.rounds),
                plain_seconds=plain.seconds,
                identical=drafted.tokens == plain.tokens,
                sample=_sample(tokenizer, prompts[number], drafted) if number < SAMPLES else None,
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
