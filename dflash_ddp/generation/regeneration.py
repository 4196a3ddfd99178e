"""Writes a data set again with the target's own answers, as the `regenerate` command or as a stage of `train`.

Rank 0 reads the data, chooses the engine and writes the file. All ranks generate, through `Replicas`.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.generated import refuse_unfinished
from dflash_ddp.data.readers.paths import data_files, data_path, refuse_to_write_into
from dflash_ddp.data.readers.sources import DATA_CHANGED
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.stop_requests import stoppable
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.engines.launcher import fetch_weights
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
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.journal_header import (
    Author,
    JournalHeader,
    at_commit,
    change_of_author,
    continued,
    local_author,
    recorded_settings,
    served_author,
    stored_header,
)
from dflash_ddp.generation.replicas import Replicas
from dflash_ddp.generation.selection import (
    EARLIER_STAGE,
    Scope,
    Selection,
    conversations_of,
    out_of,
    scope_of,
    select,
    trainability_check,
)
from dflash_ddp.generation.servers import given_servers
from dflash_ddp.generation.turns import Dialogue, Engine

Announce = Callable[[Settings, Selection], None]


def regenerate(settings: Settings, owns_process: bool = False) -> None:
    """Runs the `regenerate` command."""
    launch = Launch.from_environment()
    asked = settings.regenerate
    if not asked.out:
        raise UserError("Set regenerate.out to the JSON Lines file to write.")
    if asked.url is not None and launch.world > 1:
        raise UserError("With regenerate.url one process drives all servers: use plain python, not torchrun.")
    if asked.url is not None:
        settings = replace(settings, device="cpu")  # The GPUs belong to the servers.
    with (
        join(settings, launch, "target", "Lower regenerate.batch_size", owns_process) as job,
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
    refuse_to_write_into(data_path(settings), "regenerate.out", out_of(settings))
    if stored_header(out_of(settings), settings.target):
        _header(settings, scope, conversations=None)


def answer_together(job: Job, settings: Settings, announce: Announce | None = None) -> None:
    """Generates regenerate.out. All ranks call this, and rank 0 alone reads the data and writes the file.

    `announce` is given only by the stage before training. Rank 0 calls it before any answer is asked for.
    """
    job.watchdog.enter("checking the engine", "slow")
    job.watchdog.after_stop = f"The answers in {out_of(settings)} are kept, and the same command goes on."
    check_engine(settings, job.launch)
    check_fp8_is_possible(settings)
    all_have_vllm = all(job.gather("all ranks to look for vLLM", has_vllm()))
    plan = _plan(job, settings, all_have_vllm, announce) if job.rank == 0 else None
    orders = job.broadcast("the data", plan and plan.orders())
    if plan:
        _lead(job, plan)
    elif orders:
        _follow(job, settings, *orders)
    job.gather("the engines to end")  # A server may hold another rank's GPU until then.
    job.watchdog.after_stop = ""


@dataclass(frozen=True)
class _Plan:
    """What rank 0 decides before any answer is asked for."""

    settings: Settings  # with the chosen engine
    selection: Selection
    header: JournalHeader
    choice: Choice | None  # There is no engine to choose if the user gives servers.

    def orders(self) -> list[Any] | None:
        """Returns the arguments of `_follow` for the other ranks, or None if they have nothing to do."""
        if self.choice is None:
            return None
        return [asdict(self.header.target), self.selection.has_tools, self.selection.scope.max_length, self.choice]


def _plan(job: Job, settings: Settings, all_have_vllm: bool, announce: Announce | None) -> _Plan:
    job.watchdog.enter("reading the data", "slow")
    selection = _survey(settings, for_training=announce is not None)
    choice = None
    if settings.regenerate.url is None:
        choice = _choose(job, settings, selection, all_have_vllm)
        settings = _with_engine(settings, choice)
        job.watchdog.enter("fetching the target", "slow")
        fetch_weights(settings.target, [])
    job.watchdog.enter("fingerprinting the target", "slow")
    header = _header(settings, selection.scope, len(selection.asked))
    if announce:
        announce(settings, selection)
    return _Plan(settings, selection, header, choice)


def _lead(job: Job, plan: _Plan) -> None:
    """Does the part of rank 0, which deals out the conversations and writes their answers."""
    settings = plan.settings
    selection = plan.selection
    pinned = replace(settings, target=at_commit(settings.target, plan.header.target))
    if plan.choice:
        engine = Replicas(job, pinned, selection.has_tools, selection.check, plan.choice.may_fall_back).answer
    else:
        job.watchdog.enter("generating", "patient")
        engine = given_servers(pinned, job.watchdog.check_stop).answer
    with closing(AnswerFile(out_of(settings), selection.scope.max_length)) as output:
        _rewrite(output, settings, plan.header, selection, engine)
    _report(output, settings)


def _choose(job: Job, settings: Settings, selection: Selection, all_have_vllm: bool) -> Choice:
    answer_tokens = min(settings.plan.answer_tokens, settings.regenerate.max_new_tokens)
    circumstances = Circumstances(
        device=job.device,
        has_vllm=all_have_vllm,
        shares_gpus=shares_gpus(job.launch, job.device),
        has_tools=selection.has_tools,
        tokens_per_rank=int(selection.asked.sum()) * answer_tokens / job.launch.world,
    )
    job.watchdog.enter("choosing the engine", "slow")
    choice = choose_engine(settings, circumstances)
    if choice.engine == "transformers":
        check_transformers(settings, job.device)
    else:
        check_vllm(settings, circumstances)
    log.info(f"The engine is {choice.engine}, since {choice.why}.")
    return choice


def _with_engine(settings: Settings, choice: Choice) -> Settings:
    return replace(settings, regenerate=replace(settings.regenerate, engine=choice.engine))


def _follow(
    job: Job,
    settings: Settings,
    author_fields: dict[str, Any],
    has_tools: bool,
    max_length: int | None,
    chosen: list[Any],
) -> None:
    """Does the part of every other rank, which answers with the target and the engine that rank 0 has recorded."""
    choice = Choice(*chosen)
    job.watchdog.enter("checking its copy of the target", "slow")
    author = Author.from_json(author_fields)
    target = at_commit(settings.target, author)
    if job.node_of[job.rank] != job.node_of[0]:
        fetch_weights(target, [])
        if change := change_of_author(author, local_author(target, author), target):
            raise UserError(f"target.name={target.name} on node {job.launch.node} is not the first node's: {change}.")
    pinned = _with_engine(replace(settings, target=target), choice)
    Replicas(job, pinned, has_tools, trainability_check(pinned, max_length), choice.may_fall_back).serve()


def _survey(settings: Settings, for_training: bool) -> Selection:
    """Reads all the data to choose what to answer, and so finds a bad line before any generation."""
    refuse_to_write_into(data_path(settings), "regenerate.out", out_of(settings))
    refuse_unfinished(chain.from_iterable(data_files(data_path(settings), settings.data)))
    scope = scope_of(settings, for_training)
    selection = select(conversations_of(settings, scope.keeps_plain, quiet=False), settings, scope)
    for line in selection.untrainable.lines():
        log.warning(f"Not answered, since training could not use the answers: {line}")
    return selection


def _header(settings: Settings, scope: Scope, conversations: int | None) -> JournalHeader:
    """Returns this job's journal header. It refuses a file that these settings cannot continue."""
    target = settings.target
    out = out_of(settings)
    stored = stored_header(out, target)
    earlier = stored.target if stored else None
    if settings.regenerate.url is None:
        author = local_author(target, earlier)
    else:
        author = served_author(settings, earlier, needs_weights=scope.for_training)
    keys = recorded_settings(settings, scope.share or 0.0)
    header = JournalHeader(author, keys, conversations, settings.data.path, scope.keeps_plain)
    if stored:
        continued(stored, header, out, target)
    return header


def _rewrite(
    output: AnswerFile, settings: Settings, header: JournalHeader, selection: Selection, engine: Engine
) -> None:
    """Writes every conversation that the file still lacks, in the order of the data.

    The engine has a reader of its own, so that the conversations which it passes over need not wait in memory.
    """
    asked = selection.asked.copy()

    def read() -> Iterator[Conversation]:
        return islice(conversations_of(settings, selection.scope.keeps_plain, extras=True), len(asked))

    unwritten = read()
    _resume(output, settings, header, unwritten)
    asked[: output.read] = False
    asked[output.to_redo] = True
    _log_plan(output, selection, int(asked.sum()), settings)
    dialogues = (selection.dialogue(each, place) for place, each in enumerate(read()) if asked[place])
    with closing(engine(dialogues if asked.any() else iter([]))) as finished:
        answered = _with_progress(finished, int(asked.sum()))
        if output.to_redo:
            output.redo(answered)
        for place, conversation in enumerate(unwritten, output.read):
            if asked[place]:
                output.write(next(answered))
            elif selection.earlier_stage[place]:
                output.skip(conversation, EARLIER_STAGE)
            else:
                output.keep(selection.dialogue(conversation, place))
        if next(finished, None):  # Only at its end does an engine dismiss the other ranks.
            raise UserError(DATA_CHANGED)


def _resume(output: AnswerFile, settings: Settings, header: JournalHeader, data: Iterator[Conversation]) -> None:
    """Begins the file, or skips what it holds. The header is read again here, since only now is the file locked."""
    fields = output.header()
    if fields is None:
        output.begin(header.to_json())
        return
    stored = JournalHeader.from_json(fields, output.path, settings.target)
    output.resume(continued(stored, header, output.path, settings.target).to_json(), data)
    known_by_name = not (stored.target.identity or stored.target.commit)
    if stored.conversations is None or (known_by_name and header.target.identity):
        log.warning(
            f"{output.path} recorded its target only by name, as {stored.target.name}. Its answers are adopted as "
            "those of that target as it is now. If the target has changed since they were generated, delete the file."
        )


def _with_progress(finished: Iterator[Dialogue], total: int) -> Iterator[Dialogue]:
    progress = None
    for dialogue in finished:
        if progress is None:  # The clock starts only now, or the engine's start would count towards its pace.
            progress = Progress("Answered", total)
        progress.advance()
        yield dialogue
    raise UserError(DATA_CHANGED)


def _log_plan(output: AnswerFile, selection: Selection, to_answer: int, settings: Settings) -> None:
    if output.read:
        again = f", and asking again for {len(output.to_redo):,} that got no whole answer" if output.to_redo else ""
        log.info(f"Resuming after {output.read:,} of {counted(len(selection.asked), 'conversation')}{again}.")
    if not to_answer:
        return
    limit = counted(settings.regenerate.max_new_tokens, "token")
    message = f"Answering {counted(to_answer, 'conversation')}, with up to {limit} a turn."
    kept = int((~selection.anew)[output.read :].sum())
    if kept:
        share = selection.scope.share
        why = "regenerate.share is unset" if share is None else f"regenerate.share={share:g}"
        message += f" {counted(kept, 'keeps its', 'keep their')} answers ({why})."
    log.info(message)


def _report(output: AnswerFile, settings: Settings) -> None:
    """Logs what the file holds. It fails if the servers refused most conversations, or if none was answered."""
    read = counted(output.read, "conversation")
    for problem, times in output.problems.items():
        log.warning(f"{times:,} of {read} {problem}. {output.journal_path} names each.")
    asked = output.read - output.not_asked
    if 2 * output.refused > asked:
        raise UserError(
            f"The server refused {output.refused:,} of {counted(asked, 'conversation')}. "
            f"The last: {output.last_refusal}\nFix the server, regenerate.max_new_tokens or the data. "
            "The same command then asks for those again, and keeps the other answers."
        )
    if output.written == 0:
        raise UserError(f"No conversation of data.path={data_path(settings)} could be answered.")
    cut = counted(output.cut, "answer was", "answers were")
    log.info(f"{output.path} holds {counted(output.written, 'conversation')}; {cut} cut at the length limit.")
