"""The fourth stage of `train`: each rank loads and warms up its role, a barrier opens, and the loops run."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import compute_dtype, free_memory, synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears, write_json
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.records import FeatureLayout, Vocabulary
from dflash_ddp.distributed.groups import check_links
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.importing import start_from
from dflash_ddp.drafter.initialization import start_from_target
from dflash_ddp.drafter.optimizer import Optimizer, learning_rate
from dflash_ddp.features.host_states import HostStates, ReadAhead, open_states
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.transport import FeatureRing, FeatureSource, OwnTarget, Sender, TargetRanks
from dflash_ddp.runs.checkpoints import Tensors, load_into
from dflash_ddp.stages.records import Placement, RunPlan
from dflash_ddp.stages.sources import Observations, StartedTarget, observe_outside_source, start_target
from dflash_ddp.target.loading import read_layer, read_vocabulary
from dflash_ddp.target.self_check import OTHER_VOCABULARY, PASSED
from dflash_ddp.training.compile_cache import CompileRecord, forgetting_graphs
from dflash_ddp.training.loops import AfterStep, DrafterLoop, stream_features
from dflash_ddp.training.models import blank_vocabulary, new_learner
from dflash_ddp.training.schedule import Schedule
from dflash_ddp.training.trainer import GradientSync, Trainer
from dflash_ddp.training.warmup import warm_up, warm_up_rank_first, with_cache_for_node


@dataclass(frozen=True)
class _Startup:
    """What a rank has ready when it comes to the barrier."""

    compiled: CompileRecord
    vocabulary: str  # a checksum of its embedding and head
    notes: list[str]  # warnings, which rank 0 prints once for all ranks
    observations: Observations | None  # Only ranks that looked at the target's hidden states have these.
    trainer: Trainer | None = None  # on a drafter rank
    stream: Callable[[], None] | None = None  # the loop of a target rank


def train_drafter(job: Job, placement: Placement, plan: RunPlan, after_step: AfterStep | None = None) -> None:
    """Make the steps that remain, and then free the GPU for evaluation."""
    plan = replace(plan, settings=with_cache_for_node(job, plan.settings))
    if not plan.steps:
        return
    _check_links(job, placement, plan)
    with forgetting_graphs(plan.settings.compile):
        _start_and_run(job, placement, plan, after_step)
        job.watchdog.enter("freeing its memory", "slow")
    free_memory()


def _start_and_run(job: Job, placement: Placement, plan: RunPlan, after_step: AfterStep | None) -> None:
    split = placement.split
    with ExitStack() as opened:
        if job.role == "target":
            ready = _start_target_rank(job, placement, plan)
        else:
            ready = _start_drafter_rank(job, placement, plan, opened)

        observer = split.senders[0] if split.has_target else 0
        own = ready.observations and asdict(ready.observations)
        observations = Observations(**job.broadcast("the target's self-check", own, source=observer))
        if ready.trainer:
            ready.trainer.greedy_held_out = observations.greedy_held_out
            _load_weights(job, plan, ready.trainer, observations.feature_rms)
            loop = DrafterLoop(ready.trainer, plan.settings, plan.state, after_step).run
            _share_from_rank_0(job, placement, "the weights", ready.trainer.learner.drafter.state_dict().values())
        else:
            assert ready.stream
            loop = ready.stream

        _barrier(job, placement, plan.settings, ready)
        loop()


def _check_links(job: Job, placement: Placement, plan: RunPlan) -> None:
    layout = _layout(plan, job.device)
    row_bytes = plan.corpus.row_tokens * layout.width * layout.dtype.itemsize
    speeds = check_links(job, placement.split, placement.groups, placement.routing.pairs(), row_bytes)
    if rates := speeds.links.values():
        log.info(
            f"Links ({placement.groups.backend}): {len(rates)} checked, at {min(rates):.2g} to {max(rates):.2g} GB/s."
        )


def _layout(plan: RunPlan, device: torch.device) -> FeatureLayout:
    return plan.state.spec.feature_layout(plan.settings.train.loss, compute_dtype(device))


def _buffer_maker(plan: RunPlan, device: torch.device) -> Callable[[], Tensor]:
    return partial(_layout(plan, device).buffer, plan.settings.data.row_tokens, device)


def _schedule(plan: RunPlan) -> Schedule:
    return Schedule(
        corpus_rows=len(plan.corpus),
        train=plan.settings.train,
        seed=plan.settings.seed,
        steps=plan.steps,
        held_out_rows=len(plan.corpus.held_out_rows),
        validate_every=plan.settings.validation.every,
        chunks=plan.corpus.chunks,
        held_out_chunks=plan.corpus.held_out_chunks,
    )


def _load_target(job: Job, placement: Placement, plan: RunPlan) -> StartedTarget:
    split = placement.split
    is_first_copy = job.rank in split.replica_of(split.senders[0])
    return start_target(
        job,
        plan.settings,
        placement.groups.replica,
        plan.corpus,
        _layout(plan, job.device).layers,
        on_fast_path=not plan.why_not_fast,
        judges_answers=is_first_copy and bool(plan.settings.validation.every),
    )


def _start_target_rank(job: Job, placement: Placement, plan: RunPlan) -> _Startup:
    """Only a checksum of the embedding and head is kept, so that the head's memory is freed."""
    started = _load_target(job, placement, plan)
    sender = Sender(job, placement.groups.links, placement.routing, _buffer_maker(plan, job.device))
    stream = partial(stream_features, job, _schedule(plan), placement.routing, plan.row, started.target, sender)
    checksum = started.vocabulary.checksum()
    return _Startup(started.compiled, checksum, started.target.notes, started.observations, stream=stream)


def _start_drafter_rank(job: Job, placement: Placement, plan: RunPlan, opened: ExitStack) -> _Startup:
    """Open this rank's source of features, build the trainer around it, and compile the drafter's step."""
    settings = plan.settings
    source: FeatureSource
    observations = None
    notes = []
    if job.role == "both":
        started = _load_target(job, placement, plan)
        source = OwnTarget(started.target, plan.row, job.watchdog)
        vocabulary = started.vocabulary
        observations = started.observations
        notes = started.target.notes
    elif placement.split.has_target:
        vocabulary = _borrow_vocabulary(job, placement, plan)
        source = TargetRanks(job, placement.groups.links, placement.routing)
    else:
        vocabulary = _borrow_vocabulary(job, placement, plan)
        job.watchdog.enter("opening the hidden states", "patient")
        states = opened.enter_context(open_states(settings, plan.state.spec, job.rank))
        notes = list(states.notes)
        if job.rank == 0:
            observations = observe_outside_source(settings, plan.state.spec, plan.corpus, states, vocabulary)
        source = opened.enter_context(closing(_read_ahead(job, placement.routing, plan, states)))

    trainer = _build_trainer(job, placement, plan, source, vocabulary)
    with warm_up_rank_first(job, settings.compile, "drafter") if settings.compile.enabled else nullcontext():
        compiled = warm_up(trainer.learner, trainer.ring.buffers[0])
    return _Startup(compiled, vocabulary.checksum(), notes, observations, trainer=trainer)


def _borrow_vocabulary(job: Job, placement: Placement, plan: RunPlan) -> Vocabulary:
    """Rank 0 reads the embedding and the head from the target's files, and sends them to the other drafter ranks."""
    job.watchdog.enter("reading the target's embedding and head", "slow")
    blank = blank_vocabulary(plan.state.spec, job.device)
    scales = None
    if job.rank == 0:
        stored = read_vocabulary(plan.settings.target, load_facts(plan.settings.target))
        blank.embedding.copy_(stored.embedding)
        blank.head.copy_(stored.head)
        scales = [stored.embedding_scale, stored.logit_scale, stored.logit_cap]
    _share_from_rank_0(job, placement, "the embedding and head", [blank.embedding, blank.head])
    return Vocabulary(blank.embedding, blank.head, *job.broadcast("the scales of the target's vocabulary", scales))


def _read_ahead(job: Job, routing: Routing, plan: RunPlan, states: HostStates) -> ReadAhead:
    layers = _layout(plan, job.device).layers
    mine = (batch for batch in _schedule(plan).to_compute() if routing.receiver(batch) == job.rank)
    on_gpu = job.device.type == "cuda"
    staging = (states.staging(layers, plan.corpus.row_tokens, on_gpu) for _ in range(plan.settings.features.rows_ahead))
    return ReadAhead(states, layers, mine, plan.row, staging, job.watchdog)


def _build_trainer(
    job: Job, placement: Placement, plan: RunPlan, source: FeatureSource, vocabulary: Vocabulary
) -> Trainer:
    job.watchdog.enter("building the drafter", "slow")
    settings = plan.settings
    split = placement.split
    ring = FeatureRing(source, _buffer_maker(plan, job.device), settings.train, split)
    learner = new_learner(settings, plan.state.spec, vocabulary)
    if settings.topology.shard_optimizer:
        optimizer = Optimizer(learner.drafter, settings.train, split.drafter_ranks.index(job.rank), split.drafters)
    else:
        optimizer = Optimizer(learner.drafter, settings.train)
    return Trainer(
        job=job,
        schedule=_schedule(plan),
        routing=placement.routing,
        row_of=plan.row,
        ring=ring,
        learner=learner,
        optimizer=optimizer,
        sync=GradientSync(placement.groups.drafters),
        learning_rate=partial(learning_rate, settings.train, steps=plan.state.steps, warmup=plan.state.warmup_steps),
        held_out_sources=plan.corpus.held_out_sources,
    )


def _load_weights(job: Job, plan: RunPlan, trainer: Trainer, feature_rms: list[float]) -> None:
    """Rank 0 gets the weights to start from. On resuming, each drafter rank also reads its own optimizer state."""
    job.watchdog.enter("restoring the drafter", "slow")
    settings = plan.settings
    drafter = trainer.learner.drafter
    if plan.checkpoint:
        appears(plan.checkpoint.optimizer, settings.distributed.timeout_s)
        weights = drafter.state_dict() if job.rank == 0 else {}
        load_into(Tensors(weights, trainer.optimizer.state()), plan.checkpoint)
    elif job.rank == 0 and plan.state.init:
        start_from(drafter, plan.state.init, load_facts(settings.target))
    elif job.rank == 0 and settings.train.initialization == "target":
        read = partial(read_layer, settings.target)
        copied = start_from_target(drafter, trainer.learner.vocabulary, torch.tensor(feature_rms), read)
        log.info(f"The drafter's layers start from {copied} of the target's matrices, those whose shapes fit.")


def _share_from_rank_0(job: Job, placement: Placement, what: str, tensors: Iterable[Tensor]) -> None:
    """The drafter ranks first meet through the store, since a rank that waits in a collective keeps its GPU busy."""
    job.gather(f"all drafters to be ready for {what}", among=placement.split.drafter_ranks)
    sync = GradientSync(placement.groups.drafters)
    for tensor in tensors:
        job.watchdog.enter(f"sharing {what}", "waiting")
        sync.broadcast(tensor)
        synchronize(job.device)


def _barrier(job: Job, placement: Placement, settings: Settings, ready: _Startup) -> None:
    """Wait until all ranks have loaded and compiled, and record in startup.json who did what."""
    synchronize(job.device)
    description = {
        "rank": job.rank,
        "role": job.role,
        "pid": os.getpid(),
        "device": str(job.device),
        "node": job.launch.node,
        "backend": placement.groups.backend,
        **asdict(ready.compiled),
    }
    own = {"description": description, "vocabulary": ready.vocabulary, "notes": ready.notes}
    ranks = job.gather("all ranks to load and warm up", own)

    job.watchdog.enter("starting to train", "busy")
    if ready.vocabulary != ranks[0]["vocabulary"]:
        raise UserError(OTHER_VOCABULARY)
    if job.rank != 0:
        return
    write_json(settings.run_dir.startup, [rank["description"] for rank in ranks])
    if placement.split.has_target:
        log.info(PASSED)
    for note in dict.fromkeys(note for rank in ranks for note in rank["notes"]):
        log.warning(note)
    if settings.compile.enabled:
        log.info(str(ready.compiled))
