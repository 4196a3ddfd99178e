"""Writing a data set again with the target's own answers."""

from collections.abc import Callable, Iterator
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, log, speak
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.sources import data_path, read_conversations
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.distributed.job import join
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.replicas import Replicas
from dflash_ddp.generation.servers import Servers
from dflash_ddp.generation.turns import Dialogue

Answer = Callable[[Iterator[Dialogue], int, Callable[[list[Dialogue]], None]], None]


def regenerate(settings: Settings, owns_process: bool = False) -> None:
    launch, asked = Launch.from_environment(), settings.regenerate
    if not asked.out:
        raise UserError("Set regenerate.out to the JSON Lines file to write.")
    out = Path(asked.out).expanduser()
    _refuse_to_write_into_input(out, data_path(settings))
    if asked.url is not None:
        if launch.world > 1:
            raise UserError("With regenerate.url one process drives all servers: use plain python, not torchrun.")
        servers = Servers(settings)
        _rewrite(settings, out, lambda dialogues, _, write: servers.answer(dialogues, write))
        return
    if settings.target.gpus > 1:
        raise UserError(
            f"regenerate loads a whole target on each GPU, but target.gpus={settings.target.gpus}. "
            "Set it to 1, or serve the target and set regenerate.url."
        )
    with join(settings, launch, "target", "Lower regenerate.batch_size", owns_process) as job:
        replicas = Replicas(job, settings)
        if job.rank > 0:
            replicas.serve()
        else:
            job.watchdog.enter("reading the data", "slow")
            _rewrite(settings, out, replicas.answer)
            replicas.dismiss()


def _rewrite(settings: Settings, out: Path, answer: Answer) -> None:
    speak(False)  # The reader's warnings come in the second pass.
    total = sum(1 for _ in read_conversations(data_path(settings), settings.data))  # Finds a bad line before any work.
    speak(True)
    conversations = read_conversations(data_path(settings), settings.data)
    with closing(AnswerFile(out, _what_decides_answers(settings))) as output:
        output.resume(conversations)
        if output.read:
            log.info(f"Resuming after {output.read:,} of {total:,} conversations.")
        progress = Progress("Answered", total, output.read)

        def write(finished: list[Dialogue]) -> None:
            for dialogue in finished:
                output.write(dialogue)
            progress.advance(len(finished))

        answer(map(Dialogue, conversations), output.read, write)
    for problem, times in output.problems.items():
        log.warning(f"{times:,} of {total:,} conversations {problem}. {output.journal_path} names each.")
    if output.written == 0:
        raise UserError(f"No conversation of data.path={data_path(settings)} could be answered.")
    log.info(f"{out} holds {output.written:,} conversations; {output.cut:,} answers were cut at the length limit.")


def _what_decides_answers(settings: Settings) -> dict[str, Any]:
    """A file is continued only under the same values. Where and how fast it is answered may change."""
    asked, target = settings.regenerate, settings.target
    model = asked.model if asked.url is not None and asked.model else target.name
    sampling = ("max_new_tokens", "temperature", "top_p", "top_k")
    return {
        "target.name (or regenerate.model)": model,
        "target.revision": target.revision,
        "data.thinking and data.template_kwargs": template_variables(settings.data),
        **{f"regenerate.{name}": getattr(asked, name) for name in sampling},
        "seed": settings.seed,
    }


def _refuse_to_write_into_input(out: Path, paths: Any) -> None:
    for given in paths if isinstance(paths, list) else [paths]:
        source, written = str(Path(str(given)).expanduser().resolve()), out.resolve()
        at_any_depth = "**" in source and fnmatch(str(written), source.replace("**/", "*"))
        if at_any_depth or any(str(each) == source or each.match(source) for each in (written, *written.parents)):
            raise UserError(f"regenerate.out={out} would be read as part of data.path={given}; write it elsewhere.")
