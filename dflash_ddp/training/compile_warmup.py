"""Building each role from shapes alone, and running its real work once, so that all compiling is over early."""

import copy
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import compute_dtype, synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import write_text
from dflash_ddp.core.pretrained import TargetFacts, load_config, load_facts
from dflash_ddp.core.row import Row
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.drafter.history import reach
from dflash_ddp.drafter.importing import check_can_start_from
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.planning.shapes import check_precision, planned_spec
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.target.loading import hide_gpu_kernels
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.weights import read_vocabulary
from dflash_ddp.training.compile_cache import CompileCache, CompileRecord, compiling, forgetting_graphs


def check_init(settings: Settings) -> None:
    """Whether training can start from the weights of drafter.init, so that no answers are generated in vain."""
    if settings.drafter.init:
        facts = load_facts(settings.target)
        check_can_start_from(settings.drafter.init, facts, partial(read_vocabulary, settings.target, facts))


def blank_vocabulary(sizes: DrafterSpec | TargetFacts, device: torch.device) -> Vocabulary:
    """Zeros of the right shape: enough to compile with, and to copy the target's into."""
    shape, dtype = (sizes.vocab_size, sizes.hidden_size), compute_dtype(device)
    embedding, head = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))
    return Vocabulary(embedding, head, sizes.embedding_scale, sizes.logit_scale, sizes.logit_cap)


def new_learner(settings: Settings, spec: DrafterSpec, vocabulary: Vocabulary) -> Learner:
    torch.manual_seed(settings.seed)
    with vocabulary.head.device:
        drafter = Drafter(spec, settings.train.initialization == "target", reads_out=settings.train.feature_loss > 0)
    train = settings.train if vocabulary.head.is_cuda else replace(settings.train, precision="bf16")
    return Learner(drafter, vocabulary, train, settings.compile.enabled, settings.data.max_length)


def random_model(config: Any, layers: int, device: torch.device) -> Any:
    """The text model that `config` describes, cut to its first layers, with random weights."""
    from transformers import AutoModelForCausalLM

    if device.type == "cpu":
        hide_gpu_kernels()
    config = copy.deepcopy(config.get_text_config())
    config.num_hidden_layers = layers = min(layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=compute_dtype(device)).eval().requires_grad_(False)


def made_up_row(tokens: int) -> Row:
    return Row.pack([(np.zeros(tokens, int), np.ones(tokens, bool))], tokens)


def warm_up(learner: Learner, features: Tensor) -> CompileRecord:
    """Forward and backward on a made-up row; and on a long one, whose history is the largest that there can be."""
    tokens, started, spec = len(features), time.time(), learner.spec
    rows = [made_up_row(tokens)]
    if learner.longest > tokens:
        length = tokens + max(reach(spec, window, tokens, learner.longest) for window in spec.windows)
        rows += Row.pack([(np.zeros(length, int), np.arange(length) >= length - 2)], tokens).chunks(tokens)
    for row in rows:
        learner.accumulate(row, learner.draw_blocks(row, np.random.default_rng(0)), features)
    learner.clear()
    synchronize(learner.device)
    return CompileRecord.since(started)


def with_own_cache(job: Job, settings: Settings) -> Settings:
    """A node that sees the first node's compile cache, as under a shared home, takes a folder of its own inside it."""
    if len(job.nodes) == 1 or not settings.compile.enabled:
        return settings
    cache = CompileCache(settings.compile)
    cache.open_lock().close()
    marker = cache.folder.with_name(f".{job.at_first_attempt('a name', uuid.uuid4().hex)}")
    if job.rank == 0:
        write_text(marker, "")
    job.gather("the compile cache")
    shared = job.launch.node > 0 and marker.exists()
    job.gather("all ranks to look at the compile cache")
    if job.rank == 0:
        marker.unlink()
    return settings.with_values(
        {"compile.cache_dir": str(marker.with_name(f"node-{job.launch.node}"))} if shared else {}
    )


@contextmanager
def in_turn(job: Job, settings: Settings, role: str) -> Iterator[None]:
    """On each node the first rank of a role is its warm-up rank: it compiles, and its peers then only load."""
    first, work = job.peers[0], f"the {role}'s warm-up"
    if job.rank != first:
        job.read(work, [first])
    job.watchdog.enter(f"in {work}", "slow")
    log.info(f"Starting {work}. From an empty compile cache this takes a minute or two.")
    with CompileCache(settings.compile, role).use(fill=job.rank == first):
        yield
    job.post(work)


def _warm_up_fast_target(settings: Settings, device: torch.device) -> None:
    """Four layers hold every kind that the fast path has."""
    model, tokens = random_model(load_config(settings.target), 4, device), settings.data.row_tokens
    out = torch.empty(tokens, model.config.hidden_size, dtype=model.dtype, device=device)
    last = model.config.num_hidden_layers - 1
    target = Target(model, [last], FastPath(tokens, settings.target.precision))
    for row in [made_up_row(1), *(made_up_row(2 * tokens).chunks(tokens) if settings.data.in_chunks else [])]:
        target.features(row, out)


def fill_cache(settings: Settings) -> None:
    """The `warmup` command."""
    if not settings.compile.enabled:
        raise UserError("compile.enabled=false leaves nothing to warm up.")
    device, cache = claim_device(settings, Launch.from_environment()), CompileCache(settings.compile)
    spec = planned_spec(settings)
    check_precision(settings, spec, device)
    log.info(f"Warming up {cache.folder} for recipe {settings.recipe} on {device.type}.")
    with forgetting_graphs(settings.compile):
        if not (settings.features.external or why_not_fast(load_config(settings.target), settings, device)):
            with compiling(settings.compile, "target"):
                _warm_up_fast_target(settings, device)
        with cache.use(fill=True):
            learner = new_learner(settings, spec, blank_vocabulary(load_facts(settings.target), device))
            log.info(str(warm_up(learner, learner.layout.buffer(settings.data.row_tokens, device))))
