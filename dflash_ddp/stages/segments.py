"""From a segment's answers to its corpus, and the work of the generators, which do that while the other ranks train."""

import logging
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Outage, UserError
from dflash_ddp.core.files import appears
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.inputs import DataInputs, survey
from dflash_ddp.data.preparation import AnotherCorpus, cached_corpus, stored_corpora
from dflash_ddp.data.workers import worker_pool
from dflash_ddp.distributed.job import Job
from dflash_ddp.evaluation.trained_prompts import record_segments
from dflash_ddp.generation.division import SegmentFolder
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.regeneration import follow, leading_engine
from dflash_ddp.generation.selection import answers_file
from dflash_ddp.generation.turns import Dialogue, Engine
from dflash_ddp.generation.writing import Writer, check_answered, report
from dflash_ddp.runs.checkpoints import RunState
from dflash_ddp.runs.resume import START_ANEW, with_same_images
from dflash_ddp.stages.answer_checks import with_answers_as_data, with_answers_as_output
from dflash_ddp.stages.records import RunPlan
from dflash_ddp.training.progress import LaterAnswers

LARGE_BYTES = 2**20  # A file of answers of this size takes long enough to build to be worth another process.


def build_segment(
    settings: Settings, number: int, date: str | None, expected: str | None = None
) -> tuple[Corpus, DataInputs]:
    """Return the corpus of a segment's answers, and its inputs. All segments have the first one's `date`."""
    tokenizer = load_tokenizer(settings.target)
    as_data = with_answers_as_data(settings, SegmentFolder(answers_file(settings)).answers(number))
    inputs = replace(survey(as_data, tokenizer), date=date)
    corpus = cached_corpus(as_data, tokenizer, inputs, expected, is_segment=True)
    return corpus, replace(inputs, date=corpus.manifest.get("date"))


class LaterSegments:
    """Builds the segments after the first, in order.

    Among several ranks, another process builds the large ones. All ranks would wait if the one that deals out the
    prompts paused for that.
    """

    def __init__(self, job: Job, settings: Settings, records_prompts: bool) -> None:
        """With `records_prompts`, each segment is also added to the run's record of the prompts that it trains on."""
        self._settings = settings
        self._records_prompts = records_prompts
        self._pool = worker_pool(1, [__name__]) if job.launch.world > 1 else None  # It starts at its first use.
        self._begun: deque[Future[Path]] = deque()

    def begin(self, answers: AnswerFile, number: int, date: str | None) -> None:
        build = partial(_build_later_segment, self._settings, number, date, self._records_prompts)
        if self._pool and (self._begun or answers.path.stat().st_size >= LARGE_BYTES):
            with _explaining_death():
                self._begun.append(self._pool.submit(build))
        else:
            self._begun.append(Future())
            self._begun[-1].set_result(build())

    def take(self, waits: bool = False) -> Iterator[Corpus]:
        """Yield the segments that are built by now, or else wait for all that are begun."""
        while self._begun and (waits or self._begun[0].done()):
            with _explaining_death():
                folder = self._begun.popleft().result()
            yield Corpus(folder)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


@contextmanager
def _explaining_death() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool as error:
        raise Outage("The process that prepares the segments died, perhaps out of memory.") from error


def _build_later_segment(settings: Settings, number: int, date: str | None, records_prompts: bool) -> Path:
    corpus, _ = build_segment(settings, number, date)
    if records_prompts:
        record_segments(settings, [corpus])
    return corpus.folder


def same_segments(saved: RunState, settings: Settings) -> list[Corpus]:
    """Return the segments that a checkpoint has made final. One that is lost must come out the same again."""
    assert saved.data
    folder = SegmentFolder(answers_file(settings))
    corpora = []
    for number, fingerprint in enumerate(saved.segments):
        usable, change = with_same_images(stored_corpora(settings, settings.run_dir, fingerprint), settings)
        corpus = next(iter(usable), None)
        if corpus is None and folder.answers(number).is_file():
            with suppress(AnotherCorpus):
                corpus, _ = build_segment(settings, number, saved.data.date, fingerprint)
        if corpus is None and change:
            raise UserError(f"The run in {settings.run_dir} cannot resume, since {change}. Restore it, {START_ANEW}.")
        if corpus is None:
            raise UserError(
                f"The run in {settings.run_dir} was trained on corpus {fingerprint}, whose folder is gone or damaged, "
                f"and {folder.answers(number)} does not give it again. Restore one of them to resume, {START_ANEW}."
            )
        corpora.append(corpus)
    return corpora


def check_token_ids(corpus: Corpus, vocab_size: int) -> None:
    if max(corpus.used_token_ids) >= vocab_size:
        raise UserError(f"The corpus in {corpus.folder} has token ids past the target's {vocab_size} embeddings.")


def open_corpus(job: Job, settings: Settings, folder: str, fingerprint: str) -> Corpus:
    """Open a corpus that another rank has built."""
    corpus = Corpus(folder) if appears(Path(folder), settings.distributed.timeout_s) else None
    if corpus is None or corpus.fingerprint != fingerprint:
        raise UserError(f"Node {job.launch.node} does not see the corpus in {folder}: share data.cache_dir.")
    return corpus


@dataclass(frozen=True)
class Announced:
    """The segments that the first of the generators announces, as they reach a rank that trains."""

    job: Job
    settings: Settings
    generators: Sequence[int]

    def has(self, number: int) -> bool:
        return self.job.has_broadcast(_topic(number), self.generators[0])

    def take(self, number: int) -> Corpus:
        return open_corpus(self.job, self.settings, *self.job.broadcast(_topic(number), None, self.generators[0]))


def answer_the_rest(job: Job, plan: RunPlan) -> None:
    """The work of a generator. The first of them writes the answers, and builds and announces each segment."""
    assert plan.orders
    settings = with_answers_as_output(plan.settings)
    ranks = plan.split.generator_ranks
    level = log.level
    log.setLevel(logging.WARNING)  # Only the first generator learns of conversations that fail.
    try:
        if job.rank == ranks[0]:
            _lead_generators(job, settings, plan)
        else:
            follow(job, settings, plan.orders, ranks)
    except UserError:
        # A signal to stop may have ended this rank's helper processes. Rank 0 ends the job once it has saved.
        if not job.watchdog.stop:
            raise
    log.setLevel(level)


def _lead_generators(job: Job, settings: Settings, plan: RunPlan) -> None:
    orders = plan.orders
    assert orders and plan.state.data
    sizes = plan.segments.sizes
    numbers = range(len(plan.segments.corpora), len(sizes))
    job.watchdog.answered = sum(sizes[: numbers[0]]) / sum(sizes)
    job.watchdog.enter("reading the prompts", "slow")
    folder = SegmentFolder(answers_file(settings))
    unannounced = iter(numbers)

    def announce(corpora: Iterator[Corpus]) -> None:
        for corpus in corpora:
            check_token_ids(corpus, plan.state.spec.vocab_size)
            job.post(_topic(next(unannounced)), [str(corpus.folder), corpus.fingerprint])

    def announcing(engine: Engine, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
        with closing(engine(dialogues)) as finished:
            for dialogue in finished:
                announce(later.take())
                yield dialogue

    with (
        closing(Writer(settings, orders.header, orders.max_length, [folder.part(each) for each in numbers])) as writer,
        closing(LaterSegments(job, settings, records_prompts=True)) as later,
    ):
        with leading_engine(job, settings, orders, plan.split.generator_ranks) as engine:
            progress = partial(LaterAnswers, job.watchdog, job.watchdog.answered)
            for number, output in zip(numbers, writer.write(partial(announcing, engine), progress), strict=True):
                check_answered(output, settings)
                later.begin(output, number, plan.state.data.date)
                if number != numbers[-1]:
                    announce(later.take())
        # The last segment is announced after the merge, so a checkpoint that has all of them shows that it was done.
        job.watchdog.enter("merging the answers", "slow")
        report(folder.merge(orders.header, len(sizes), writer.outputs), settings)
        job.watchdog.answered = 1
        announce(later.take(waits=True))


def _topic(number: int) -> str:
    return f"segment {number} of the answers"
