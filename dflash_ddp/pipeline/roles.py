"""Each role from its start-up to its last row."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from dflash_ddp.console import log
from dflash_ddp.drafter.importing import start_from
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.files import write_json
from dflash_ddp.pipeline.checkpoints import OPTIMIZER, WEIGHTS, Tensors, load_into
from dflash_ddp.pipeline.context import Run
from dflash_ddp.pipeline.drafter_loop import train_steps
from dflash_ddp.pipeline.ledger import Ledger
from dflash_ddp.pipeline.resuming import check_same_vocabulary
from dflash_ddp.pipeline.transport import Inbox, Outbox, OwnTarget, Source
from dflash_ddp.pipeline.warming import blank_vocabulary, describe_warm_up, new_learner, warm_up
from dflash_ddp.pretrained import load_facts
from dflash_ddp.ranks.compile_cache import CompileCache, compile_record
from dflash_ddp.ranks.groups import settle
from dflash_ddp.target.capture import Target, checked_target
from dflash_ddp.target.checking import SAMPLES
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.loading import load_model
from dflash_ddp.vocabulary import Vocabulary


def be_target(run: Run) -> None:
    job, sender = run.job, run.job.split.replica_of(run.job.rank)[0]
    target, vocabulary, record = _load_target(run)
    outbox = Outbox(run)
    job.gather("all ranks to load and warm up")
    if job.rank == job.split.senders[0]:
        job.watch.enter("sending the embedding and head to rank 0", "waiting")
        for tensor in (vocabulary.embedding, vocabulary.head):
            dist.send(tensor.detach().contiguous(), 0, run.groups.links[0])
        del tensor
    del vocabulary
    _barrier(run, record, target.notes)

    for parcel in run.schedule.sent_by(sender):
        buffer = outbox.free_buffer()  # Waits for a slow drafter, which bounds memory.
        job.watch.enter(f"computing row {parcel.place}", "busy", parcel.place)
        target.features(run.row(parcel), buffer)
        if job.rank == sender:
            outbox.send(parcel)
        if run.groups.replica:  # A pending send beside the replica's own collectives could deadlock.
            outbox.drain()
    outbox.drain()


def be_drafter(run: Run) -> None:
    job, inbox = run.job, Inbox(run)
    vocabulary = blank_vocabulary(run.outset.state.spec, job.device)
    learner, optimizer, record = _build_drafter(run, vocabulary, inbox)
    job.gather("all ranks to load and warm up")
    job.watch.enter("receiving the target's embedding and head", "waiting")
    for tensor in (vocabulary.embedding, vocabulary.head):
        if job.rank == 0:
            dist.recv(tensor, job.split.senders[0], run.groups.links[job.split.senders[0]])
        if run.groups.drafters:
            dist.broadcast(tensor, 0, run.groups.drafters)
    learner.read_vocabulary()
    _train(run, inbox, learner, optimizer, record, [])


def be_both(run: Run) -> None:
    target, vocabulary, _ = _load_target(run)
    source = OwnTarget(run, target)
    _train(run, source, *_build_drafter(run, vocabulary, source), target.notes)


def _load_target(run: Run) -> tuple[Target, Vocabulary, dict[str, Any]]:
    job, settings, corpus = run.job, run.settings, run.outset.corpus
    job.watch.enter("loading the target", "slow")
    model = load_model(settings.target, job.device, run.groups.replica)
    fast = None if run.outset.why_stock else FastPath(settings.data.row_tokens, settings.target.precision)
    with _in_turn(run, "the target's warm-up") if fast else nullcontext():
        job.watch.enter("checking the target", "slow")
        started, samples = time.time(), corpus.conversations(SAMPLES)
        target, vocabulary = checked_target(model, load_facts(settings.target), run.taps, samples, fast)
        settle(job.device)
        if fast and fast.precision == "fp8":
            target.notes.append(f"In FP8, features differ from the stock model's by up to {max(target.errors):.1%}.")
        return target, vocabulary, compile_record(started)


def _build_drafter(run: Run, vocabulary: Vocabulary, source: Source) -> tuple[Learner, Optimizer, dict[str, Any]]:
    run.job.watch.enter("building the drafter", "slow")
    learner = new_learner(run.settings, run.outset.state.spec, vocabulary)
    optimizer = Optimizer(learner.drafter, run.settings.train)
    with _in_turn(run, "the drafter's warm-up") if run.settings.compile.enabled else nullcontext():
        return learner, optimizer, warm_up(learner, source.buffers[0])


@contextmanager
def _in_turn(run: Run, work: str) -> Iterator[None]:
    """On each node the first rank of a role compiles; its peers wait for it, and then only load."""
    job = run.job
    first = next(pulse.rank for pulse in job.watch.pulses if (pulse.node, pulse.role) == (job.launch.node, job.role))
    if job.rank != first:
        job.read(work, [first])
    job.watch.enter(f"in {work}", "slow")
    log.info(f"Starting {work}. From an empty compile cache this takes a minute or two.")
    with CompileCache(run.settings.compile).use(fill=job.rank == first):
        yield
    job.post(work)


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
        elif state.init:
            start_from(learner.drafter, state.init, load_facts(run.settings.target))
        ledger = Ledger(job, run.settings, state, tensors)
    if run.groups.drafters:
        for tensor in (tensor for named in tensors.values() for tensor in named.values()):
            job.watch.enter("sharing rank 0's weights", "waiting")
            dist.broadcast(tensor.detach(), 0, run.groups.drafters)
            settle(job.device)
    _barrier(run, record, notes)

    with ledger if job.rank == 0 else nullcontext():
        for step in train_steps(run, source, learner, optimizer):
            if job.rank == 0:
                ledger.record(step)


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
