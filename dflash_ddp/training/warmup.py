"""The compile warm-up: each role runs its real work once on a made-up row, so that nothing compiles while it trains."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import CompileSettings
from dflash_ddp.core.compile_cache import CompileCache, CompileRecord, compiling, forgetting_graphs
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import write_text
from dflash_ddp.core.pretrained import load_config, load_facts
from dflash_ddp.core.records import Row
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.stages import reach
from dflash_ddp.planning.memory import check_precision
from dflash_ddp.planning.sizes import planned_spec
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.target.prefill import Target
from dflash_ddp.training.models import blank_vocabulary, new_learner, random_model


@contextmanager
def warm_up_rank_first(job: Job, settings: CompileSettings, role: str) -> Iterator[None]:
    """On each node the first rank of a role is its warm-up rank. It fills the cache, and its peers then only load.

    Compiling side by side would repeat the work, and race on the cache's files.
    """
    warm_up_rank = job.peers[0]
    work = f"the {role}'s warm-up"
    with job.after(warm_up_rank, work):
        job.watchdog.enter(f"in {work}", "slow")
        log.info(f"Starting {work}. From an empty compile cache this takes a minute or two.")
        with CompileCache(settings, role).use(fill=job.rank == warm_up_rank):
            yield


def warm_up(learner: Learner, features: Tensor) -> CompileRecord:
    """Run forward and backward on a made-up row, and on a long one whose history is the largest that there can be."""
    started = time.time()
    tokens = len(features)
    spec = learner.spec
    rows = [made_up_row(tokens)]
    if learner.longest > tokens:
        length = tokens + max(reach(spec, window, tokens, learner.longest) for window in spec.windows)
        last_two = np.arange(length) >= length - 2
        rows += Row.pack([(np.zeros(length, int), last_two)], tokens).chunks(tokens)
    for row in rows:
        learner.accumulate(row, learner.draw_blocks(row, np.random.default_rng(0)), features)
    learner.clear()
    synchronize(learner.device)
    return CompileRecord.since(started)


def made_up_row(tokens: int) -> Row:
    return Row.pack([(np.zeros(tokens, int), np.ones(tokens, bool))], tokens)


def with_cache_for_node(job: Job, settings: Settings) -> Settings:
    """Give a node that sees the first node's compile cache, as under a shared home, a folder of its own inside it."""
    if len(job.nodes) == 1 or not settings.compile.enabled:
        return settings
    cache = CompileCache(settings.compile)
    cache.open_lock().close()
    marker = cache.folder.with_name(f".{job.at_first_attempt('a name', uuid.uuid4().hex)}")
    if job.rank == 0:
        write_text(marker, "")
    job.gather("the compile cache")
    is_shared = job.launch.node > 0 and marker.exists()
    job.gather("all ranks to look at the compile cache")
    if job.rank == 0:
        marker.unlink()
    if not is_shared:
        return settings
    return settings.with_values({"compile.cache_dir": str(marker.with_name(f"node-{job.launch.node}"))})


def fill_cache(settings: Settings) -> None:
    """The `warmup` command. It compiles both roles with random weights."""
    if not settings.compile.enabled:
        raise UserError("compile.enabled=false leaves nothing to warm up.")
    device = claim_device(settings, Launch.from_environment())
    cache = CompileCache(settings.compile)
    spec = planned_spec(settings)
    check_precision(settings, spec, device)
    log.info(f"Warming up {cache.folder} for recipe {settings.recipe} on {device.type}.")
    with forgetting_graphs(settings.compile):
        if not (settings.features.external or why_not_fast(load_config(settings.target), settings, device)):
            with compiling(settings.compile, "target"):
                _warm_up_fast_target(settings, device)
        with cache.use(fill=True):
            learner = new_learner(settings, spec, blank_vocabulary(load_facts(settings.target), device))
            record = warm_up(learner, learner.layout.buffer(settings.data.row_tokens, device))
            log.info(str(record))


def _warm_up_fast_target(settings: Settings, device: torch.device) -> None:
    """The first four layers of a model hold every kind of layer that the fast path has."""
    model = random_model(load_config(settings.target), 4, device)
    tokens = settings.data.row_tokens
    out = torch.empty(tokens, model.config.hidden_size, dtype=model.dtype, device=device)
    last_layer = model.config.num_hidden_layers - 1
    target = Target(model, [last_layer], FastPath(tokens, settings.target.precision))
    rows = [made_up_row(1)]
    if settings.data.in_chunks:
        rows += made_up_row(2 * tokens).chunks(tokens)
    for row in rows:
        target.features(row, out)
