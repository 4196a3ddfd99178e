"""Writes the answers into their files, in order, and goes on from whatever those files already hold."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.data.readers.sources import DATA_CHANGED
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.journal_header import JournalHeader, continued
from dflash_ddp.generation.selection import EARLIER_STAGE, Task, trainability_check
from dflash_ddp.generation.turns import Dialogue, Engine


@dataclass(frozen=True)
class Part:
    """The conversations that go into one file: all of the data, or one segment."""

    path: Path
    asked: Sequence[bool]  # for each conversation, whether an engine has work to do
    tasks: Callable[[], Iterator[Task]]  # Each call reads them again, so that none has to wait in memory.


class Writer:
    """Opens and locks the files of some parts, and checks what they hold. Close it afterwards."""

    def __init__(
        self, settings: Settings, header: JournalHeader, max_length: int | None, parts: Sequence[Part]
    ) -> None:
        self._settings = settings
        self._check = trainability_check(settings, max_length)
        self._parts = parts
        self._unwritten = [part.tasks() for part in parts]
        with ExitStack() as files:
            self.outputs = [files.enter_context(closing(AnswerFile(part.path, max_length))) for part in parts]
            for part, output, tasks in zip(parts, self.outputs, self._unwritten, strict=True):
                self._resume(output, replace(header, conversations=len(part.asked)), tasks)
            self.close = files.pop_all().close
        self._to_ask = [_to_ask(part, output) for part, output in zip(parts, self.outputs, strict=True)]
        self.to_answer = [sum(to_ask) for to_ask in self._to_ask]  # for each part

    def write(self, engine: Engine, new_progress: Callable[[int], Progress]) -> Generator[AnswerFile, None, None]:
        """Yields each part's file once it is whole. One engine serves all parts, and does not pause between them."""
        dialogues = chain.from_iterable(map(self._dialogues, self._parts, self._to_ask))
        with closing(engine(dialogues)) as finished:
            answered = _with_progress(finished, sum(self.to_answer), new_progress)
            for output, tasks, to_ask in zip(self.outputs, self._unwritten, self._to_ask, strict=True):
                self._complete(output, tasks, to_ask, answered)
                is_last = output is self.outputs[-1]
                if output.read != len(to_ask) or (is_last and next(finished, None)):  # Only then does the engine end.
                    raise UserError(DATA_CHANGED)
                output.sync()
                yield output

    def log_plan(self, kept: int, share: float | None) -> None:
        """`kept` conversations of the data keep their answers, because of that regenerate.share."""
        if read := sum(output.read for output in self.outputs):
            to_redo = sum(len(output.to_redo) for output in self.outputs)
            again = f", and asking again for {to_redo:,} that got no whole answer" if to_redo else ""
            total = sum(len(part.asked) for part in self._parts)
            log.info(f"Resuming after {read:,} of {counted(total, 'conversation')}{again}.")
        if not any(self.to_answer):
            return
        limit = counted(self._settings.regenerate.max_new_tokens, "token")
        message = f"Answering {counted(sum(self.to_answer), 'conversation')}, with up to {limit} a turn."
        if kept:
            why = "regenerate.share is unset" if share is None else f"regenerate.share={share:g}"
            message += f" {counted(kept, 'keeps its', 'keep their')} answers ({why})."
        log.info(message)

    def _resume(self, output: AnswerFile, header: JournalHeader, tasks: Iterator[Task]) -> None:
        """Begins the file, or skips what it holds. The header is read again here, since only now is the file locked."""
        target = self._settings.target
        fields = output.header()
        if fields is None:
            output.begin(header.to_json())
            return
        stored = JournalHeader.from_json(fields, output.path, target)
        output.resume(continued(stored, header, output.path, target).to_json(), (task.conversation for task in tasks))
        known_by_name = not (stored.target.identity or stored.target.commit)
        if stored.conversations is None or (known_by_name and header.target.identity):
            log.warning(
                f"{output.path} recorded its target only by name, as {stored.target.name}. Its answers are adopted as "
                "those of that target as it is now. If the target has changed since they were generated, delete the "
                "file."
            )

    def _dialogues(self, part: Part, to_ask: list[bool]) -> Iterator[Dialogue]:
        if any(to_ask):
            yield from (task.dialogue(self._check) for task in compress(part.tasks(), to_ask))

    def _complete(
        self, output: AnswerFile, tasks: Iterator[Task], to_ask: list[bool], answered: Iterator[Dialogue]
    ) -> None:
        if output.to_redo:
            output.redo(answered)
        for task in tasks:
            if to_ask[output.read]:
                output.write(next(answered))
            elif task.earlier_stage:
                output.skip(task.conversation, EARLIER_STAGE)
            else:
                output.keep(task.dialogue(self._check))


def _to_ask(part: Part, output: AnswerFile) -> list[bool]:
    to_ask = [False] * output.read + list(part.asked[output.read :])
    for place in output.to_redo:
        to_ask[place] = True
    return to_ask


def _with_progress(
    finished: Iterator[Dialogue], total: int, new_progress: Callable[[int], Progress]
) -> Iterator[Dialogue]:
    progress = None
    for dialogue in finished:
        if progress is None:  # The clock starts only now, or the engine's start would count towards its pace.
            progress = new_progress(total)
        progress.advance()
        yield dialogue
    raise UserError(DATA_CHANGED)


def report(output: AnswerFile, settings: Settings) -> None:
    """Logs what a finished file holds, and checks it."""
    read = counted(output.read, "conversation")
    for problem, times in output.problems.items():
        log.warning(f"{times:,} of {read} {problem}. {output.journal_path} names each.")
    check_answered(output, settings)
    cut = counted(output.cut, "answer was", "answers were")
    log.info(f"{output.path} holds {counted(output.written, 'conversation')}; {cut} cut at the length limit.")


def check_answered(output: AnswerFile, settings: Settings) -> None:
    """Fails if the servers refused most of a file's conversations, or if none was answered."""
    asked = output.read - output.not_asked
    if 2 * output.refused > asked:
        raise UserError(
            f"The server refused {output.refused:,} of {counted(asked, 'conversation')}. "
            f"The last: {output.last_refusal}\nFix the server, regenerate.max_new_tokens or the data. "
            "The same command then asks for those again, and keeps the other answers."
        )
    if output.written == 0:
        raise UserError(f"No conversation of data.path={data_path(settings)} could be answered.")
