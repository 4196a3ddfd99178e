"""Each role from its start-up to its last row."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.files import write_json
from dflash_ddp.pipeline.checkpoints import OPTIMIZER, WEIGHTS, Tensors, load_into
from dflash_ddp.pipeline.drafter_loop import Source, Sum, train_steps
from dflash_ddp.pipeline.ledger import Ledger
from dflash_ddp.pipeline.preflight import Outset
from dflash_ddp.pipeline.resuming import check_same_vocabulary
from dflash_ddp.pipeline.schedule import Parcel, Schedule
from dflash_ddp.pipeline.transport import Inbox, Outbox, feature_buffer
from dflash_ddp.pipeline.warming import blank_vocabulary, compile_record, describe_warm_up, new_learner, warm_up
from dflash_ddp.ranks.groups import Groups, settle
from dflash_ddp.ranks.job import Job
from dflash_ddp.vocabulary import Vocabulary

if TYPE_CHECKING:
    from dflash_ddp.target.capture import Target


@dataclass(frozen=True)
class Run:
    """What every role is given."""

    job: Job
    groups: Groups
    settings: Settings
    outset: Outset
    schedule: Schedule

    @property
    def feature_shape(self) -> tuple[int, int]:
        return self.settings.data.row_tokens, self.outset.state.spec.feature_size


def be_target(run: Run) -> None:
    job, corpus, state = run.job, run.outset.corpus, run.outset.state
    sender = job.split.replica_of(job.rank)[0]
    target, vocabulary = _load_target(run)
    outbox = Outbox(job, run.groups, run.feature_shape)
    job.watch.enter("trying a first row", "slow")
    started = time.time()
    target.features(corpus.row(0), outbox.free_buffer())
    settle(job.device)
    record = compile_record(started)
    job.gather("all ranks to load and warm up")
    if job.rank == job.split.senders[0]:
        job.watch.enter("sending the embedding and head to rank 0", "waiting")
        for tensor in (vocabulary.embedding, vocabulary.head):
            dist.send(tensor.detach().contiguous(), 0, run.groups.links[0])
    del vocabulary
    _barrier(run, record, target.notes)

    for step in range(state.step + 1, state.steps + 1):
        for parcel in run.schedule.step(step):
            if parcel.sender != sender:
                continue
            buffer = outbox.free_buffer()  # Waits for a slow drafter, which bounds memory.
            job.watch.enter(f"computing row {parcel.place}", "busy", parcel.place)
            target.features(corpus.row(parcel.row), buffer)
            if job.rank == sender:
                outbox.send(parcel)
            if run.groups.replica:  # A pending send beside the replica's own collectives could deadlock.
                outbox.drain()
    outbox.drain()


def be_drafter(run: Run) -> None:
    job, spec = run.job, run.outset.state.spec
    job.watch.enter("building the drafter", "slow")
    vocabulary = blank_vocabulary(spec, job.device)
    learner = new_learner(run.settings, spec, vocabulary)
    optimizer = Optimizer(learner.drafter, run.settings.train)
    inbox = Inbox(job, run.groups, run.feature_shape)
    record = _warm_up_in_turn(run, learner, inbox.buffers[0])
    job.gather("all ranks to load and warm up")
    job.watch.enter("receiving the target's embedding and head", "waiting")
    for tensor in (vocabulary.embedding, vocabulary.head):
        if job.rank == 0:
            dist.recv(tensor, job.split.senders[0], run.groups.links[job.split.senders[0]])
        if run.groups.drafters:
            dist.broadcast(tensor, 0, run.groups.drafters)
    _train(run, inbox, learner, optimizer, record, [])


def be_both(run: Run) -> None:
    target, vocabulary = _load_target(run)
    run.job.watch.enter("building the drafter", "slow")
    learner = new_learner(run.settings, run.outset.state.spec, vocabulary)
    optimizer = Optimizer(learner.drafter, run.settings.train)
    source = _OwnTarget(run.job, target, run.outset.corpus, feature_buffer(run.feature_shape, run.job.device))
    target.features(run.outset.corpus.row(0), source.buffer)
    _train(run, source, learner, optimizer, _warm_up_in_turn(run, learner, source.buffer), target.notes)


@dataclass
class _OwnTarget:
    job: Job
    target: "Target"
    corpus: Corpus
    buffer: Tensor
    waited_s: float = 0.0

    def features(self, parcels: Sequence[Parcel]) -> Iterator[Tensor]:
        for parcel in parcels:
            self.job.watch.enter(f"computing row {parcel.place}", "busy", parcel.place)
            self.target.features(self.corpus.row(parcel.row), self.buffer)
            yield self.buffer


def _load_target(run: Run) -> tuple["Target", Vocabulary]:
    run.job.watch.enter("loading the target", "slow")
    from dflash_ddp.target.capture import load_target  # It imports transformers, which drafter ranks can do without.

    taps, samples = run.outset.state.spec.target_layer_ids, run.outset.corpus.conversations(4)
    return load_target(run.settings.target, taps, run.job.device, samples, run.groups.replica)


def _warm_up_in_turn(run: Run, learner: Learner, features: Tensor) -> dict[str, Any]:
    """On each node the first drafter compiles; its peers wait for it, and then only load."""
    job = run.job
    first = next(pulse.rank for pulse in job.watch.pulses if pulse.node == job.launch.node)
    if job.rank != first:
        job.read("the warm-up", [first])
    job.watch.enter("warming up", "slow")
    if run.settings.compile.enabled:
        log.info("Warming up. From an empty compile cache this takes a minute or two.")
    record = warm_up(run.settings, learner, features, fill=job.rank == first)
    job.post("the warm-up")
    return record


def _train(
    run: Run, source: Source, learner: Learner, optimizer: Optimizer, record: dict[str, Any], notes: list[str]
) -> None:
    job, state = run.job, run.outset.state
    tensors: Tensors = {WEIGHTS: dict(learner.drafter.named_parameters()), OPTIMIZER: optimizer.state()}
    if job.rank == 0:
        job.watch.enter("restoring the drafter", "slow")
        check_same_vocabulary(state, learner.vocabulary)
        if run.outset.checkpoint:
            load_into(tensors, run.outset.checkpoint)
        ledger = Ledger(job, run.settings, state, tensors)
    if run.groups.drafters:
        for tensor in (tensor for named in tensors.values() for tensor in named.values()):
            job.watch.enter("sharing rank 0's weights", "waiting")
            dist.broadcast(tensor.detach(), 0, run.groups.drafters)
            settle(job.device)
    _barrier(run, record, notes)

    steps = train_steps(
        job, run.settings, run.schedule, run.outset.corpus, source, learner, optimizer, Sum(run.groups.drafters), state
    )
    if job.rank == 0:
        with ledger:
            for figures in steps:
                ledger.record(figures)
    else:
        for _ in steps:
            pass


def _barrier(run: Run, record: dict[str, Any], notes: list[str]) -> None:
    """The last meeting of all ranks before the end."""
    job = run.job
    settle(job.device)
    mine = {"rank": job.rank, "role": job.role, "pid": os.getpid(), "device": str(job.device)}
    met = job.gather("the start of training", [mine | {"backend": run.groups.backend} | record, notes])
    job.watch.enter("starting to train", "busy")
    if job.rank == 0:
        write_json(run.settings.run_dir / "startup.json", [each for each, _ in met])
        for note in dict.fromkeys(note for _, each in met for note in each):
            log.warning(note)
        if run.settings.compile.enabled:
            log.info(describe_warm_up(record))
