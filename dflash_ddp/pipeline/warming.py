"""Building the learner, and running its real step once so that all compiling is over before training starts."""

import time
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.ranks.compile_cache import CompileCache, cache_counts
from dflash_ddp.ranks.groups import settle
from dflash_ddp.ranks.topology import compute_dtype
from dflash_ddp.row import Row
from dflash_ddp.vocabulary import Vocabulary


def blank_vocabulary(spec: DrafterSpec, device: torch.device) -> Vocabulary:
    """Zeros of the right shape: enough to compile with, and to receive the target's into."""
    shape, dtype = (spec.vocab_size, spec.hidden_size), compute_dtype(device)
    embedding, head = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))
    return Vocabulary(embedding, head, spec.embedding_scale, spec.logit_scale, spec.logit_cap)


def new_learner(settings: Settings, spec: DrafterSpec, vocabulary: Vocabulary) -> Learner:
    torch.manual_seed(settings.seed)
    with vocabulary.head.device:
        drafter = Drafter(spec)
    return Learner(drafter, vocabulary, settings.train, settings.compile.enabled)


def warm_up(settings: Settings, learner: Learner, features: Tensor, fill: bool) -> dict[str, Any]:
    """Forward and backward on a made-up row. Returns this rank's figures for startup.json."""
    row = Row.pack([(np.zeros(len(features), int), np.ones(len(features), bool))], len(features))
    with CompileCache(settings.compile).use(fill) if settings.compile.enabled else nullcontext():
        started = time.time()
        learner.accumulate(row, learner.draw_blocks(row, np.random.default_rng(0)), features)
        learner.clear()
        settle(learner.device)
        return compile_record(started)


def compile_record(started: float) -> dict[str, Any]:
    hits, misses = cache_counts()
    return {"cache_hits": hits, "cache_misses": misses, "compile_started": started, "compile_finished": time.time()}


def describe_warm_up(record: dict[str, Any]) -> str:
    seconds = record["compile_finished"] - record["compile_started"]
    return f"Warm-up took {seconds:.0f} s: {record['cache_hits']} cache hits, {record['cache_misses']} misses."
