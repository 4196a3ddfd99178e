"""Each role's start-up: loading, the compile warm-up and the barrier; then its loop."""

import os
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import compute_dtype, synchronize
from dflash_ddp.core.errors import Outage, Stopped, UserError
from dflash_ddp.core.feature_layout import FeatureLayout
from dflash_ddp.core.files import appears, write_json
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.distributed.groups import Groups
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.importing import start_from
from dflash_ddp.drafter.initialization import start_from_target
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.optimizer import Optimizer, learning_rate
from dflash_ddp.features.feature_source import FeatureSource, OwnTarget
from dflash_ddp.features.outside import open_states
from dflash_ddp.features.read_ahead import ReadAhead
from dflash_ddp.features.ring import FeatureRing
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.streaming import Sender, TargetRanks
from dflash_ddp.target.checking import OTHER_VOCABULARY, PASSED
from dflash_ddp.target.weights import read_layer, read_vocabulary
from dflash_ddp.training.checkpoints import Tensors, load_into
from dflash_ddp.training.compile_cache import CompileRecord
from dflash_ddp.training.compile_warmup import blank_vocabulary, in_turn, new_learner, warm_up
from dflash_ddp.training.drafter_loop import DrafterLoop
from dflash_ddp.training.gradient_sync import GradientSync
from dflash_ddp.training.run_plan import RunPlan
from dflash_ddp.training.schedule import Schedule
from dflash_ddp.training.step_logger import StepLogger, help_save
from dflash_ddp.training.target_loop import stream_features
from dflash_ddp.training.target_start import StartedTarget, start_target
from dflash_ddp.training.without_target import survey

_SELF_CHECK = "the target's self-check"
_SCALES = "the scales of the target's embedding and logits"


@dataclass(frozen=True)
class Run:
    """What a role starts from. The loops are handed only the parts that they use."""

    job: Job
    groups: Groups
    routing: Routing
    settings: Settings
    plan: RunPlan
    schedule: Schedule

    @property
    def layout(self) -> FeatureLayout:
        return self.plan.state.spec.feature_layout(self.settings.train.loss, compute_dtype(self.job.device))

    def new_buffer(self) -> Tensor:
        return self.layout.buffer(self.settings.data.row_tokens, self.job.device)


def be_target(run: Run) -> None:
    target, vocabulary, record, _ = _load_target(run)
    sender, borrowed = Sender(run.job, run.groups.links, run.routing, run.new_buffer), vocabulary.checksum()
    del vocabulary
    _barrier(run, record, borrowed, target.notes)
    stream_features(run.job, run.schedule, run.routing, run.plan.row, target, sender)


def be_drafter(run: Run) -> None:
    """Rank 0 reads the embedding and the head from the target's files, for all drafters."""
    job, target = run.job, run.settings.target
    job.watchdog.enter("reading the target's embedding and head", "slow")
    vocabulary = blank_vocabulary(run.plan.state.spec, job.device)
    if job.rank == 0:
        stored = read_vocabulary(target, load_facts(target))
        vocabulary.embedding.copy_(stored.embedding)
        vocabulary.head.copy_(stored.head)
        job.post(_SCALES, [stored.embedding_scale, stored.logit_scale, stored.logit_cap])
        del stored
    _share_from_rank_0(run, "the embedding and head", [vocabulary.embedding, vocabulary.head])
    (scales,) = job.read(_SCALES, [0])
    vocabulary = Vocabulary(vocabulary.embedding, vocabulary.head, *scales)
    if run.routing.split.has_target:
        _train(run, TargetRanks(job, run.groups.links, run.routing), vocabulary, [])
    else:
        _train_without_target(run, vocabulary)


def be_both(run: Run) -> None:
    target, vocabulary, *_ = _load_target(run)
    _train(run, OwnTarget(target, run.plan.row, run.job.watchdog), vocabulary, target.notes)


def _load_target(run: Run) -> StartedTarget:
    job, settings, plan, split = run.job, run.settings, run.plan, run.routing.split
    first = job.rank in split.replica_of(split.senders[0])
    fast, judges = not plan.why_not_fast, first and bool(settings.validation.every)
    started = start_target(job, settings, run.groups.replica, plan.corpus, run.layout.layers, fast, judges)
    if first:
        job.post(_SELF_CHECK, [started.greedy, started.target.feature_rms])
    return started


def _train_without_target(run: Run, vocabulary: Vocabulary) -> None:
    job, settings, plan, layers = run.job, run.settings, run.plan, run.layout.layers
    job.watchdog.enter("opening the hidden states", "patient")
    with open_states(settings, plan.state.spec, job.rank) as states:
        notes = list(states.notes)
        if job.rank == 0:
            *found, further_notes = survey(settings, plan.state.spec, plan.corpus, states, vocabulary)
            job.post(_SELF_CHECK, found)
            notes += further_notes
        mine = (batch for batch in run.schedule.to_compute() if run.routing.receiver(batch) == job.rank)
        rows, pinned = range(settings.features.rows_ahead), job.device.type == "cuda"
        staging = (states.staging(layers, plan.corpus.row_tokens, pinned) for _ in rows)
        with closing(ReadAhead(states, layers, mine, plan.row, staging, job.watchdog)) as source:
            _train(run, source, vocabulary, notes)


def _train(run: Run, source: FeatureSource, vocabulary: Vocabulary, notes: list[str]) -> None:
    job, settings, state, split = run.job, run.settings, run.plan.state, run.routing.split
    job.watchdog.enter("building the drafter", "slow")
    ring = FeatureRing(source, run.new_buffer, settings.train, split)
    learner = new_learner(settings, state.spec, vocabulary)
    shard = (split.drafter_ranks.index(job.rank), split.drafters) if settings.topology.shard_optimizer else ()
    optimizer = Optimizer(learner.drafter, settings.train, *shard)
    with in_turn(job, settings, "drafter") if settings.compile.enabled else nullcontext():
        record = warm_up(learner, ring.buffers[0])

    ((greedy, feature_rms),) = job.read(_SELF_CHECK, split.senders[:1] or [0])
    _restore(run, learner, optimizer, feature_rms)
    sync, sources = GradientSync(run.groups.drafters), run.plan.corpus.held_out_sources
    loop = DrafterLoop(job, run.schedule, run.routing, run.plan.row, ring, learner, optimizer, sync, greedy, sources)
    logger = StepLogger(job, split, settings, state, loop) if job.rank == 0 else None
    _share_from_rank_0(run, "the weights", list(learner.drafter.state_dict().values()))
    _barrier(run, record, vocabulary.checksum(), notes)

    with logger or nullcontext():
        for step in loop.steps(partial(learning_rate, settings.train, steps=state.steps, warmup=state.warmup_steps)):
            logger.record(step) if logger else help_save(loop)
        failures = [] if split.has_target else list(filter(None, job.gather("the last step", ring.failure)))
        if failures:
            logger.save(due=not state.troubled_steps) if logger else help_save(loop)
            _end_without_source(job, failures[0], logger)


def _restore(run: Run, learner: Learner, optimizer: Optimizer, feature_rms: list[float]) -> None:
    """Each drafter reads its own part of the optimizer's state, and rank 0 gets the weights for all."""
    settings, drafter, first = run.settings, learner.drafter, run.job.rank == 0
    run.job.watchdog.enter("restoring the drafter", "slow")
    if run.plan.checkpoint:
        appears(run.plan.checkpoint.optimizer, settings.distributed.timeout_s)
        load_into(Tensors(drafter.state_dict() if first else {}, optimizer.state()), run.plan.checkpoint)
    elif first and run.plan.state.init:
        start_from(drafter, run.plan.state.init, load_facts(settings.target))
    elif first and settings.train.initialization == "target":
        layers = partial(read_layer, settings.target)
        copied = start_from_target(drafter, learner.vocabulary, torch.tensor(feature_rms), layers)
        log.info(f"The drafter's layers start from {copied} of the target's matrices, those whose shapes fit.")


def _end_without_source(job: Job, failure: str, logger: StepLogger | None) -> NoReturn:
    if logger:
        logger.saver.wait()
    job.post("the checkpoint", logger and logger.saved_step)
    (saved,) = job.read("the checkpoint", [0])
    message = failure + (f" Saved at step {saved}: the same command resumes." if saved else "")
    raise Stopped(message, stop.exit_code) if (stop := job.watchdog.stop) else Outage(message)


def _share_from_rank_0(run: Run, what: str, tensors: list[Tensor]) -> None:
    """The drafters first meet through the store, since a rank that waits in a collective keeps its GPU spinning."""
    job, sync = run.job, GradientSync(run.groups.drafters)
    job.post(f"all drafters to be ready for {what}")
    job.read(f"all drafters to be ready for {what}", run.routing.split.drafter_ranks)
    for tensor in tensors:
        job.watchdog.enter(f"sharing {what}", "waiting")
        sync.broadcast(tensor)
        synchronize(job.device)


def _barrier(run: Run, record: CompileRecord, vocabulary: str, notes: list[str]) -> None:
    """The last meeting of all ranks before the end. `vocabulary` is a checksum of this rank's embedding and head."""
    job = run.job
    synchronize(job.device)
    own = {"rank": job.rank, "role": job.role, "pid": os.getpid(), "device": str(job.device)}
    own |= {"node": job.launch.node, "backend": run.groups.backend} | asdict(record)
    ranks, vocabularies, all_notes = zip(
        *job.gather("all ranks to load and warm up", [own, vocabulary, notes]), strict=True
    )
    job.watchdog.enter("starting to train", "busy")
    if vocabulary != vocabularies[0]:
        raise UserError(OTHER_VOCABULARY)
    if job.rank == 0:
        write_json(run.settings.run_dir.startup, ranks)
        if run.routing.split.has_target:
            log.info(PASSED)
        for note in dict.fromkeys(note for each in all_notes for note in each):
            log.warning(note)
        if run.settings.compile.enabled:
            log.info(str(record))
