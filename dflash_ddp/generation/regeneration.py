"""Writing a data set again with the target's own answers."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.readers.paths import refuse_to_write_into
from dflash_ddp.data.readers.sources import DATA_CHANGED, data_path, read_conversations
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.replicas import Replicas, check_replicas
from dflash_ddp.generation.selection import EARLIER_STAGE, Selection, select, share_of
from dflash_ddp.generation.servers import given_servers
from dflash_ddp.generation.turns import Dialogue, Engine

Announce = Callable[[Selection], None]


def regenerate(settings: Settings, owns_process: bool = False) -> None:
    """The `regenerate` command."""
    launch, asked = Launch.from_environment(), settings.regenerate
    if not asked.out:
        raise UserError("Set regenerate.out to the JSON Lines file to write.")
    if asked.url is not None and launch.world > 1:
        raise UserError("With regenerate.url one process drives all servers: use plain python, not torchrun.")
    if asked.url is not None:
        _ask_given_servers(settings)
        return
    with join(settings, launch, "target", "Lower regenerate.batch_size", owns_process) as job:
        answer_together(job, settings)


def answer_together(job: Job, settings: Settings, announce: Announce = lambda _: None) -> None:
    """All ranks call this. Rank 0 alone reads the data, calls `announce` and writes regenerate.out."""
    job.watchdog.enter("reading the data", "slow")
    if settings.regenerate.url is not None:
        if job.rank == 0:
            _ask_given_servers(settings, announce)
        return
    check_replicas(settings, job.launch)
    if job.rank == 0:
        selection = _survey(settings, announce)
        job.post("the data", selection.has_tools)
        _rewrite(settings, selection, Replicas(job, settings, selection.has_tools).answer)
    else:
        Replicas(job, settings, *job.read("the data", [0])).serve()


def what_decides_answers(settings: Settings) -> dict[str, Any]:
    """Beside the target and the data. Where and how fast they are generated may change at any time."""
    sampling = ("max_new_tokens", "temperature", "top_p", "top_k")
    keys = {f"regenerate.{name}": getattr(settings.regenerate, name) for name in sampling}
    return keys | {"regenerate.share": share_of(settings)}


def _ask_given_servers(settings: Settings, announce: Announce = lambda _: None) -> None:
    servers = given_servers(settings)  # A bad address is refused before the data is read.
    _rewrite(settings, _survey(settings, announce), servers.answer)


def _survey(settings: Settings, announce: Announce) -> Selection:
    """It reads all the data, and so finds a bad line before any work."""
    refuse_to_write_into(data_path(settings), "regenerate.out", _out(settings))
    selection = select(read_conversations(data_path(settings), settings.data), settings)
    announce(selection)
    return selection


def _rewrite(settings: Settings, selection: Selection, engine: Engine) -> None:
    """The engine has a reader of its own, so that the conversations which it passes over need not wait in memory."""
    asked = selection.asked.copy()

    def read() -> Iterator[Conversation]:
        return islice(read_conversations(data_path(settings), settings.data, extras=True, quiet=True), len(asked))

    with closing(AnswerFile(_out(settings), _journal_header(settings))) as output:
        unwritten = read()
        output.resume(unwritten)
        asked[: output.read] = False
        asked[output.refused] = True
        _introduce(output, selection, int(asked.sum()), settings)
        dialogues = (selection.dialogue(each, place) for place, each in enumerate(read()) if asked[place])
        with closing(engine(dialogues if asked.any() else iter([]))) as finished:
            answered = _with_progress(finished, int(asked.sum()))
            if output.refused:
                output.replace_refused(answered)
            for place, conversation in enumerate(unwritten, output.read):
                if asked[place]:
                    output.write(next(answered))
                elif selection.earlier_stage[place]:
                    output.skip(conversation, EARLIER_STAGE)
                else:
                    output.keep(conversation)
            if next(finished, None):  # Only at its end does an engine dismiss the other ranks.
                raise UserError(DATA_CHANGED)
    _conclude(output, settings)


def _with_progress(finished: Iterator[Dialogue], total: int) -> Iterator[Dialogue]:
    progress = Progress("Answered", total)
    for dialogue in finished:
        progress.advance()
        yield dialogue
    raise UserError(DATA_CHANGED)


def _introduce(output: AnswerFile, selection: Selection, to_answer: int, settings: Settings) -> None:
    total = len(selection.asked)
    if output.read:
        again = f", and asking again for the {len(output.refused):,} that were refused" if output.refused else ""
        log.info(f"Resuming after {output.read:,} of {total:,} conversations{again}.")
    kept = int((~selection.asked & ~selection.earlier_stage)[output.read :].sum())
    if to_answer:
        log.info(
            f"Answering {to_answer:,} conversations, with up to {settings.regenerate.max_new_tokens:,} tokens a turn."
            + (f" {kept:,} keep their answers (regenerate.share={share_of(settings):g})." if kept else "")
        )


def _conclude(output: AnswerFile, settings: Settings) -> None:
    for problem, times in output.problems.items():
        log.warning(f"{times:,} of {output.read:,} conversations {problem}. {output.journal_path} names each.")
    if 2 * len(output.refused) > output.read - output.not_asked:
        raise UserError(
            f"The server refused {len(output.refused):,} of {output.read - output.not_asked:,} conversations. "
            f"The last: {output.last_refusal}\nFix the server, regenerate.max_new_tokens or the data. "
            "The same command then asks for those again, and keeps the other answers."
        )
    if output.written == 0:
        raise UserError(f"No conversation of data.path={data_path(settings)} could be answered.")
    log.info(
        f"{output.path} holds {output.written:,} conversations; {output.cut:,} answers were cut at the length limit."
    )


def _out(settings: Settings) -> Path:
    return Path(str(settings.regenerate.out)).expanduser()


def _journal_header(settings: Settings) -> dict[str, Any]:
    """A file is continued only under the same values."""
    asked, target = settings.regenerate, settings.target
    return {
        "target.name (or regenerate.model)": asked.model if asked.url is not None and asked.model else target.name,
        "target.revision": target.revision,
        "data.thinking and data.template_kwargs": template_variables(settings.data),
        **what_decides_answers(settings),
        "seed": settings.seed,
    }
