"""A target rank's start-up, in a run or in a capture: loading, the compile warm-up and the self-check."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.distributed.job import Job
from dflash_ddp.planning.memory import check_target_fits
from dflash_ddp.target.checking import GREEDY_SAMPLES, SAMPLES, Sample, accept_fp8, are_greedy
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.prefill import Target, checked_target
from dflash_ddp.target.quantized import check_loadable
from dflash_ddp.training.compile_cache import CompileRecord
from dflash_ddp.training.compile_warmup import in_turn


class StartedTarget(NamedTuple):
    target: Target
    vocabulary: Vocabulary
    record: CompileRecord
    greedy: bool  # whether the held-out answers are its greedy ones, if that was asked


def check_can_load(settings: Settings, device: torch.device) -> None:
    """From config.json alone."""
    check_loadable(settings.target)
    if load_facts(settings.target).residual_streams > 1:
        raise UserError(
            f"target.name={settings.target.name} has several residual streams, which only vLLM can tap. "
            "launch/vllm.sh starts its servers and sets features.url."
        )
    check_target_fits(settings, device)


def start_target(
    job: Job,
    settings: Settings,
    replica: ProcessGroup | None,
    corpus: Corpus,
    layers: Sequence[int],
    on_fast_path: bool,
    judges_answers: bool = False,
) -> StartedTarget:
    job.watchdog.enter("loading the target", "slow")
    model = load_model(settings.target, job.device, replica, on_fast_path)
    greedy = are_greedy(model, corpus.held_out_conversations(GREEDY_SAMPLES) if judges_answers else [])
    with in_turn(job, settings, "target") if on_fast_path else nullcontext():
        started, samples = time.time(), [*corpus.conversations(SAMPLES), corpus.longest()]
        target, vocabulary = self_check(job, settings, model, samples, layers, on_fast_path)
        record = CompileRecord.since(started)
    return StartedTarget(target, vocabulary, record, greedy)


def self_check(
    job: Job, settings: Settings, model: Any, samples: Sequence[Sample], layers: Sequence[int], on_fast_path: bool
) -> tuple[Target, Vocabulary]:
    """It takes `model` apart. On the fast path it compiles, so call it inside the target's compile cache."""
    job.watchdog.enter("checking the target", "slow")
    fast = FastPath(settings.data.row_tokens, settings.target.precision) if on_fast_path else None
    facts = load_facts(settings.target)
    target, vocabulary = checked_target(model, facts, layers, samples, fast, settings.data.in_chunks)
    synchronize(job.device)
    if fast and fast.precision == "fp8":
        target.notes.append(accept_fp8(max(target.errors), settings.target.fp8_tolerance))
    return target, vocabulary
