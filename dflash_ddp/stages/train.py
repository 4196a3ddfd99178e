"""The stage of `train` in which each rank loads and warms up its role, a barrier opens, and the loops run."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.compile_cache import CompileRecord, forgetting_graphs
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
from dflash_ddp.evaluation.suites import suites_of_run
from dflash_ddp.evaluation.trained_prompts import record_segments
from dflash_ddp.features.host_states import HostStates, ReadAhead, open_states
from dflash_ddp.features.image_prefetch import ImagePrefetch
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.transport import FeatureRing, FeatureSource, OwnTarget, Sender, TargetRanks
from dflash_ddp.runs.checkpoints import Tensors, load_into
from dflash_ddp.stages.records import Placement, RunPlan
from dflash_ddp.stages.segments import answer_the_rest
from dflash_ddp.stages.sources import Observations, StartedTarget, observe_outside_source, start_target
from dflash_ddp.stages.summary import write_summary
from dflash_ddp.target.loading import read_layer, read_vocabulary
from dflash_ddp.target.self_check import OTHER_VOCABULARY, PASSED
from dflash_ddp.training.budget import Budget
from dflash_ddp.training.exchange import Exchange
from dflash_ddp.training.loops import AfterStep, DrafterLoop, stream_features
from dflash_ddp.training.models import blank_vocabulary, new_learner
from dflash_ddp.training.open_schedule import OpenSchedule
from dflash_ddp.training.schedule import Schedule
from dflash_ddp.training.trainer import Trainer
from dflash_ddp.training.warmup import warm_up, warm_up_rank_first, with_cache_for_node

BARRIER = "all ranks to load and warm up"


@dataclass(frozen=True)
class _Startup:
    """What a rank has ready when it comes to the barrier."""

    compiled: CompileRecord
    vocabulary: str  # a checksum of its embedding and head
    notes: list[str]  # warnings, which rank 0 prints once for all ranks
    observations: Observations | None  # Only ranks that looked at the target's hidden states have these.
    trainer: Trainer | None = None  # on a drafter rank
    stream: Callable[[], None] | None = None  # the loop of a target rank


def train_drafter(job: Job, placement: Placement, plan: RunPlan, after_step: AfterStep | None = None) -> RunPlan:
    """Make the steps that remain, and free the GPU for evaluation. Returns the plan with all that is known then."""
    plan = replace(plan, settings=with_cache_for_node(job, plan.settings))
    if not plan.steps:
        return plan
    _check_links(job, placement, plan)
    with forgetting_graphs(plan.settings.compile):
        if job.role == "generator":
            _pass_barrier(job, placement)
            answer_the_rest(job, plan)
        else:
            _start_and_run(job, placement, plan, after_step)
        job.watchdog.enter("freeing its memory", "slow")
    free_memory()

    if plan.split.generators:
        job.gather("the last answers and the last step")
        job.assign(["target" if role == "generator" else role for role in job.roles])
    if job.rank == 0:
        plan.segments.wait_for_all()
        write_summary(plan, job.device)
        if plan.split.generators:  # Only now are all the prompts known that were trained on.
            plan = replace(plan, suites=suites_of_run(plan.settings, record_segments(plan.settings, [])))
    return plan


def _start_and_run(job: Job, placement: Placement, plan: RunPlan, after_step: AfterStep | None) -> None:
    split = placement.split
    settings = plan.settings
    budget = Budget(job, settings, plan.state, split.drafters, plan.ending_gpu_hours) if settings.train.budget else None
    schedule = _schedule(plan, budget)
    with ExitStack() as opened:
        if job.role == "target":
            ready = _start_target_rank(job, placement, plan, schedule)
        else:
            ready = _start_drafter_rank(job, placement, plan, schedule, opened)

        observer = split.senders[0] if split.has_target else 0
        own = ready.observations and asdict(ready.observations)
        observations = Observations(**job.broadcast("the target's self-check", own, source=observer))
        if trainer := ready.trainer:
            trainer.greedy_held_out = observations.greedy_held_out
            _load_weights(job, plan, trainer, observations.feature_rms)
            loop = DrafterLoop(trainer, settings, plan.state, plan.segments, budget, after_step).run
            _share_from_rank_0(job, placement, "the weights", trainer.learner.drafter.state_dict().values())
            if trainer.optimizer.shards > 1:  # Each rank then holds the weights as it would after a step.
                trainer.share_weights(plan.state.step)
        else:
            assert ready.stream
            loop = ready.stream

        _barrier(job, placement, settings, ready)
        loop()


def _check_links(job: Job, placement: Placement, plan: RunPlan) -> None:
    layout = _layout(plan, job.device)
    row_bytes = plan.corpus.row_tokens * layout.width * layout.dtype.itemsize
    speeds = check_links(job, placement.groups, placement.routing.pairs(), row_bytes)
    if rates := speeds.links.values():
        log.info(
            f"Links ({placement.groups.backend}): {len(rates)} checked, at {min(rates):.2g} to {max(rates):.2g} GB/s."
        )


def _layout(plan: RunPlan, device: torch.device) -> FeatureLayout:
    return plan.state.spec.feature_layout(plan.settings.train.loss, compute_dtype(device))


def _buffer_maker(plan: RunPlan, device: torch.device) -> Callable[[], Tensor]:
    return partial(_layout(plan, device).buffer, plan.settings.data.row_tokens, device)


def _schedule(plan: RunPlan, budget: Budget | None) -> Schedule:
    schedule = Schedule(
        corpus_rows=len(plan.corpus),
        train=plan.settings.train,
        seed=plan.settings.seed,
        steps=plan.steps,
        held_out_rows=len(plan.corpus.held_out_rows),
        validate_every=plan.settings.validation.every,
        chunks=plan.corpus.chunks,
        held_out_chunks=plan.corpus.held_out_chunks,
    )
    if plan.segments.sizes or plan.settings.train.gpu_hours:
        return OpenSchedule(**vars(schedule), segments=plan.segments, budget=budget)
    return schedule


def _learning_rate(plan: RunPlan, schedule: Schedule, number: int) -> float:
    train = plan.settings.train
    steps = schedule.length_at(number)
    warmup = plan.state.warmup_steps
    if train.gpu_hours:  # The budget may pay for far fewer steps than were estimated.
        warmup = min(warmup, round(train.warmup_share * steps))
    return learning_rate(train, number, steps, warmup)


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


def _start_target_rank(job: Job, placement: Placement, plan: RunPlan, schedule: Schedule) -> _Startup:
    """Only a checksum of the embedding and head is kept, so that the head's memory is freed."""
    started = _load_target(job, placement, plan)
    sender = Sender(
        job, placement.groups.links, placement.routing, _buffer_maker(plan, job.device), plan.settings.train
    )
    routing = placement.routing
    first_of_replica = routing.split.replica_of(job.rank)[0]
    mine = schedule.to_compute_if_known(lambda batch: routing.sender(batch) == first_of_replica)
    row_of = ImagePrefetch(started.vision, plan.row, mine)
    stream = partial(stream_features, job, schedule, routing, row_of, started.target, sender)
    checksum = started.vocabulary.checksum()
    return _Startup(started.compiled, checksum, started.target.notes, started.observations, stream=stream)


def _start_drafter_rank(
    job: Job, placement: Placement, plan: RunPlan, schedule: Schedule, opened: ExitStack
) -> _Startup:
    """Open this rank's source of features, build the trainer around it, and compile the drafter's step."""
    settings = plan.settings
    source: FeatureSource
    observations = None
    notes = []
    if job.role == "both":
        started = _load_target(job, placement, plan)
        mine = schedule.to_compute_if_known(lambda batch: placement.routing.receiver(batch) == job.rank)
        source = OwnTarget(started.target, ImagePrefetch(started.vision, plan.row, mine), job.watchdog)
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
        source = opened.enter_context(closing(_read_ahead(job, placement.routing, plan, schedule, states)))

    trainer = _build_trainer(job, placement, plan, schedule, source, vocabulary)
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


def _read_ahead(job: Job, routing: Routing, plan: RunPlan, schedule: Schedule, states: HostStates) -> ReadAhead:
    layers = _layout(plan, job.device).layers
    mine = (batch for batch in schedule.to_compute() if routing.receiver(batch) == job.rank)
    on_gpu = job.device.type == "cuda"
    staging = (states.staging(layers, plan.corpus.row_tokens, on_gpu) for _ in range(plan.settings.features.rows_ahead))
    return ReadAhead(states, layers, mine, plan.row, staging, job.watchdog)


def _build_trainer(
    job: Job, placement: Placement, plan: RunPlan, schedule: Schedule, source: FeatureSource, vocabulary: Vocabulary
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
        schedule=schedule,
        routing=placement.routing,
        row_of=plan.row,
        ring=ring,
        learner=learner,
        optimizer=optimizer,
        exchange=Exchange(placement.groups.drafters),
        learning_rate=partial(_learning_rate, plan, schedule),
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
    exchange = Exchange(placement.groups.drafters)
    for tensor in tensors:
        job.watchdog.enter(f"sharing {what}", "waiting")
        exchange.broadcast(tensor)
        synchronize(job.device)


def _barrier(job: Job, placement: Placement, settings: Settings, ready: _Startup) -> None:
    """Wait until all ranks have loaded and compiled, and record in startup.json who did what."""
    synchronize(job.device)
    own = {
        "description": _describe(job, placement, ready.compiled),
        "vocabulary": ready.vocabulary,
        "notes": ready.notes,
    }
    ranks = job.gather(BARRIER, own)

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


def _pass_barrier(job: Job, placement: Placement) -> None:
    """A generator does not wait there, so it starts its engine while the other ranks load and compile."""
    now = time.time()
    job.post(BARRIER, {"description": _describe(job, placement, CompileRecord(0, 0, now, now)), "notes": []})


def _describe(job: Job, placement: Placement, compiled: CompileRecord) -> dict[str, Any]:
    return {
        "rank": job.rank,
        "role": job.role,
        "pid": os.getpid(),
        "device": str(job.device),
        "node": job.launch.node,
        "backend": placement.groups.backend,
        **asdict(compiled),
    }
