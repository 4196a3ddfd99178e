"""Writes a data set again with the target's own answers, as the `regenerate` command or as a stage of `train`.

Rank 0 reads the data, chooses the engine and writes the file. All ranks generate, through `Replicas`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.generated import refuse_unfinished
from dflash_ddp.data.readers.paths import data_files, data_path, refuse_to_write_into
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.stop_requests import stoppable
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.engines.launcher import fetch_weights
from dflash_ddp.generation.division import SegmentFolder, earlier_answers
from dflash_ddp.generation.engine_choice import (
    Choice,
    Circumstances,
    check_fp8_is_possible,
    check_replicas,
    check_transformers,
    check_vllm,
    choose_engine,
    has_vllm,
    shares_gpus,
)
from dflash_ddp.generation.journal_header import (
    PRECISION,
    Author,
    JournalHeader,
    at_commit,
    change_of_author,
    continued,
    local_author,
    recorded_settings,
    served_author,
)
from dflash_ddp.generation.replicas import Replicas, heed_stop
from dflash_ddp.generation.selection import (
    Scope,
    Selection,
    answers_file,
    conversations_of,
    scope_of,
    select,
    trainability_check,
)
from dflash_ddp.generation.servers import given_servers
from dflash_ddp.generation.turns import Engine
from dflash_ddp.generation.writing import Part, Writer, report

TO_SAVE_MEMORY = "Lower regenerate.batch_size"


def regenerate(settings: Settings, owns_process: bool = False) -> None:
    """Runs the `regenerate` command."""
    launch = Launch.from_environment()
    asked = settings.regenerate
    if not asked.out:
        raise UserError("Set regenerate.out to the JSON Lines file to write.")
    segments = SegmentFolder(answers_file(settings))
    if segments.read_division() and not segments.is_merged:
        raise UserError(
            f"The train command began {segments.merged}, in {segments.path}. Only that command finishes it."
        )
    if asked.url is not None and launch.world > 1:
        raise UserError("With regenerate.url one process drives all servers: use plain python, not torchrun.")
    if asked.url is not None:
        settings = replace(settings, device="cpu")  # The GPUs belong to the servers.
    with (
        join(settings, launch, "target", TO_SAVE_MEMORY, owns_process) as job,
        stoppable(job, settings.run_dir),
    ):
        answer_together(job, settings)


def check_engine(settings: Settings, launch: Launch) -> None:
    """Refuses an engine or an address that cannot work, without starting anything."""
    if settings.regenerate.url is None:
        check_replicas(settings, launch)
    else:
        given_servers(settings)


def check_output(settings: Settings, scope: Scope) -> None:
    """Checks that regenerate.out is no part of the data, and that this target and these keys can continue it."""
    refuse_to_write_into(data_path(settings), "regenerate.out", answers_file(settings))
    _, stored = earlier_answers(settings)
    if stored:
        _header(settings, scope, conversations=None)


def answer_together(job: Job, settings: Settings) -> None:
    """Generates regenerate.out. All ranks call this, and rank 0 alone reads the data and writes the file."""
    orders, selection = plan_answers(job, settings, for_training=False)
    if selection:
        write_whole(job, settings, orders, selection)
    else:
        follow(job, settings, orders)
    job.gather("the engines to end")  # A server may hold another rank's GPU until then.


@dataclass(frozen=True)
class Orders:
    """What rank 0 decides before any answer is asked for, and all that another rank needs in order to generate."""

    header: JournalHeader
    has_tools: bool
    has_images: bool
    max_length: int | None  # as in `Scope`
    choice: Choice | None  # There is no engine to choose if the user gives servers.

    def applied_to(self, settings: Settings) -> Settings:
        """Returns the settings with the chosen engine, and with the target that the header records."""
        engine = self.choice.engine if self.choice else settings.regenerate.engine
        target = at_commit(settings.target, self.header.target)
        return replace(settings, target=target, regenerate=replace(settings.regenerate, engine=engine))


def plan_answers(job: Job, settings: Settings, for_training: bool) -> tuple[Orders, Selection | None]:
    """All ranks call this, and get the orders. Rank 0 reads the data, and alone gets the selection."""
    job.watchdog.enter("checking the engine", "slow")
    job.watchdog.after_stop = f"The answers in {answers_file(settings)} are kept, and the same command goes on."
    check_engine(settings, job.launch)
    check_fp8_is_possible(settings)
    all_have_vllm = all(job.gather("all ranks to look for vLLM", has_vllm()))
    selection = None
    message = None
    if job.rank == 0:
        job.watchdog.enter("reading the data", "slow")
        selection = _survey(settings, for_training)
        choice = None
        if settings.regenerate.url is None:
            choice = _choose(job, settings, selection, all_have_vllm)
            job.watchdog.enter("fetching the target", "slow")
            fetch_weights(settings.target, [])
        job.watchdog.enter("fingerprinting the target", "slow")
        header = _header(settings, selection.scope, len(selection.asked))
        _warn_of_other_precision(settings)
        survey = selection.survey
        message = [header.to_json(), survey.has_tools, survey.has_images, selection.scope.max_length, choice]
    fields, has_tools, has_images, max_length, chosen = job.broadcast("the data", message)
    header = JournalHeader.from_json(fields, answers_file(settings), settings.target)
    orders = Orders(header, has_tools, has_images, max_length, chosen and Choice(*chosen))
    if orders.choice and job.node_of[job.rank] != job.node_of[0]:
        _check_own_copy(job, orders.applied_to(settings).target, header.target)
    return orders, selection


def write_whole(
    job: Job,
    settings: Settings,
    orders: Orders,
    selection: Selection,
    new_progress: Callable[[int], Progress] = partial(Progress, "Answered"),  # noqa: B008
) -> None:
    """Does the part of rank 0 when all answers go straight into regenerate.out, while all other ranks `follow`."""
    part = Part(answers_file(settings), selection.asked.tolist(), partial(selection.tasks, settings))
    with closing(Writer(settings, orders.header, orders.max_length, [part])) as writer:
        writer.log_plan(int((~selection.anew)[writer.outputs[0].read :].sum()), selection.scope.share)
        with leading_engine(job, settings, orders) as engine:
            (output,) = writer.write(engine, new_progress)
    report(output, settings)


@contextmanager
def leading_engine(
    job: Job, settings: Settings, orders: Orders, ranks: Sequence[int] | None = None
) -> Iterator[Engine]:
    """Yields the engine of the first of the `ranks`, which deals out the conversations. By default all take part."""
    if orders.choice:
        replicas = _replicas(job, settings, orders, ranks)
        yield replicas.answer
        replicas.dismiss()
    else:
        job.watchdog.enter("generating", "patient")
        yield given_servers(orders.applied_to(settings), partial(heed_stop, job)).answer


def follow(job: Job, settings: Settings, orders: Orders, ranks: Sequence[int] | None = None) -> None:
    """Does the part of each of the other ranks. They have nothing to do if the user gives servers."""
    if orders.choice:
        _replicas(job, settings, orders, ranks).serve()


def _replicas(job: Job, settings: Settings, orders: Orders, ranks: Sequence[int] | None) -> Replicas:
    assert orders.choice
    pinned = orders.applied_to(settings)
    check = trainability_check(pinned, orders.max_length)
    return Replicas(job, pinned, orders.has_tools, check, orders.choice.may_fall_back, ranks, orders.has_images)


def _choose(job: Job, settings: Settings, selection: Selection, all_have_vllm: bool) -> Choice:
    answer_tokens = min(settings.plan.answer_tokens, settings.regenerate.max_new_tokens)
    turns = np.array(selection.survey.question_counts)[selection.asked]
    circumstances = Circumstances(
        device=job.device,
        memory=Gpu.of(job.device).memory if job.device.type == "cuda" else 0,
        has_vllm=all_have_vllm,
        shares_gpus=shares_gpus(job.launch, job.device),
        has_tools=selection.survey.has_tools,
        turns=int(turns.sum()) / max(1, len(turns)),
        tokens_per_rank=len(turns) * answer_tokens / job.launch.world,
    )
    job.watchdog.enter("choosing the engine", "slow")
    choice = choose_engine(settings, circumstances)
    if choice.engine == "transformers":
        check_transformers(settings, job.device)
    else:
        check_vllm(settings, circumstances)
    log.info(f"The engine is {choice.engine}, since {choice.why}.")
    return choice


def _check_own_copy(job: Job, target: TargetSettings, author: Author) -> None:
    job.watchdog.enter("checking its copy of the target", "slow")
    fetch_weights(target, [])
    if change := change_of_author(author, local_author(target, author), target):
        raise UserError(f"target.name={target.name} on node {job.launch.node} is not the first node's: {change}.")


def _survey(settings: Settings, for_training: bool) -> Selection:
    """Reads all the data to choose what to answer, and so finds a bad line before any generation."""
    refuse_to_write_into(data_path(settings), "regenerate.out", answers_file(settings))
    refuse_unfinished(chain.from_iterable(data_files(data_path(settings), settings.data)))
    scope = scope_of(settings, for_training)
    selection = select(conversations_of(settings, scope.keeps_plain, quiet=False), settings, scope)
    for line in selection.survey.untrainable.lines():
        log.warning(f"Not answered, since training could not use the answers: {line}")
    return selection


def _header(settings: Settings, scope: Scope, conversations: int | None) -> JournalHeader:
    """Returns this job's journal header. It refuses a file that these settings cannot continue."""
    target = settings.target
    place, stored = earlier_answers(settings)
    earlier = stored.target if stored else None
    if settings.regenerate.url is None:
        author = local_author(target, earlier)
    else:
        author = served_author(settings, earlier, needs_weights=scope.for_training)
    keys = recorded_settings(settings, scope.share or 0.0)
    header = JournalHeader(author, keys, conversations, settings.data.path, scope.keeps_plain)
    if stored:
        continued(stored, header, place, target)
        header = replace(header, skips_images=stored.skips_images)
    return header


def _warn_of_other_precision(settings: Settings) -> None:
    place, stored = earlier_answers(settings)
    if stored and stored.settings[PRECISION] != settings.regenerate.precision:
        log.warning(
            f"{place} was begun with {PRECISION}={stored.settings[PRECISION]}. Its answers are kept, and only new "
            f"ones are in {settings.regenerate.precision}. To replace them all, delete it."
        )
