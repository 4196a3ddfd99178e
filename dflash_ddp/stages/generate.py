"""The stage of `train` in which all ranks answer prompts, until all have answers or generators can do the rest."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, keep_log, log
from dflash_ddp.core.devices import GIB, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.inputs import survey
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.data.segments import Segments
from dflash_ddp.distributed.job import Job
from dflash_ddp.engines.sizing import GpuMemory
from dflash_ddp.generation.division import LEFT_OUT, Division, SegmentFolder
from dflash_ddp.generation.journal import AnswerFile
from dflash_ddp.generation.journal_header import what_decides_answers
from dflash_ddp.generation.regeneration import TO_SAVE_MEMORY, Orders, follow, leading_engine, plan_answers, write_whole
from dflash_ddp.generation.selection import Selection, answers_file, scope_of
from dflash_ddp.generation.writing import Writer, check_answered, report
from dflash_ddp.planning.advice import describe_forecast
from dflash_ddp.planning.cost import HOUR, Reached
from dflash_ddp.planning.estimates import work_of
from dflash_ddp.planning.planner import Planner
from dflash_ddp.planning.sizes import planned_spec
from dflash_ddp.runs.checkpoints import Generated, RunState
from dflash_ddp.runs.resume import START_ANEW
from dflash_ddp.stages.answer_checks import with_answers_as_output
from dflash_ddp.stages.records import Answers, Checked
from dflash_ddp.stages.segments import LaterSegments, build_segment, same_segments
from dflash_ddp.training.progress import FirstAnswers

BUDGET_MARGIN = 4  # Under a budget, this many times the prompts that it is estimated to pay for go into segments.


def generate_missing_answers(job: Job, checked: Checked) -> Answers:
    """All ranks generate, and rank 0 writes the answers."""
    settings = with_answers_as_output(checked.settings)
    saved = checked.resumed.state if checked.resumed else None
    job.assign(["generator"] * job.launch.world)
    job.to_save_memory = TO_SAVE_MEMORY
    generated = None
    if job.rank == 0:
        job.watchdog.enter("reading the data", "slow")
        generated = saved.generated if saved else _what_is_answered(settings)
        keep_log(settings.run_dir.log)
        log.info(f"First the target answers {data_path(settings)}, into {answers_file(settings)}. Training follows.")

    orders, selection = plan_answers(job, settings, for_training=True)
    if selection:
        answers = replace(_lead(job, settings, saved, orders, selection, checked.gpu_hours), generated=generated)
    else:
        answers = Answers(orders)
        follow(job, settings, orders)
    job.gather("the engines to end")  # A server may hold another rank's GPU until then.

    job.watchdog.after_stop = ""
    job.watchdog.enter("going on to training", "slow")
    free_memory()
    if memory := GpuMemory.of(job.device):
        log.info(f"After generating, {memory.free / GIB:.1f} of the GPU's {memory.total / GIB:.1f} GiB are free.")
    return answers


def _what_is_answered(settings: Settings) -> Generated:
    share = scope_of(settings, for_training=True).share
    return Generated(survey(settings, load_tokenizer(settings.target)), what_decides_answers(settings, share or 0.0))


def _lead(
    job: Job, settings: Settings, saved: RunState | None, orders: Orders, selection: Selection, spent: float
) -> Answers:
    job.watchdog.enter("planning the job", "slow")
    folder = SegmentFolder(answers_file(settings))
    division = folder.read_division() if saved else folder.division_for(settings)
    if saved and not division:
        raise UserError(f"{folder.path} is gone, with the run's unfinished answers. Restore it, {START_ANEW}.")
    work = work_of(settings, selection, load_tokenizer(settings.target))
    planned = orders.applied_to(settings.with_values({"train.steps": saved.steps}) if saved else settings)
    spent = max(spent, division.gpu_hours if division else 0, saved.gpu_hours if saved else 0)
    planner = Planner(job, planned, saved.spec if saved else planned_spec(settings), work, spent)
    if not (division or folder.is_merged):
        division = _divide(settings, selection, planner)
    if division:
        return _Segmented(job, settings, saved, orders, planner, division).answer(division.with_held_out(selection))

    if selection.asked.any():
        log.info(describe_forecast(work, planner.choice(), planner.choice_of_auto()))
    write_whole(job, settings, orders, selection, partial(FirstAnswers, partial(planner.seconds_left, 1)))
    return Answers(orders, planner=planner)


def _divide(settings: Settings, selection: Selection, planner: Planner) -> Division | None:
    model = planner.model
    share = 1.0
    if budget := settings.train.budget:
        share = min(1, BUDGET_MARGIN * planner.spending().conversations / model.work.conversations)
        if settings.data.weights and model.generation_s / HOUR > budget:
            raise UserError(
                f"With data.weights every prompt is answered, which takes about {model.generation_s / HOUR:.3g} "
                f"GPU-hours. Raise train.gpu_hours={budget:g}, give fewer prompts, or set data.weights=null."
            )
    return Division.choose(settings, selection, model.corpus_rows, share)


class _Segmented:
    """Rank 0's work while all ranks answer segments. After each, the planner learns from it, and may end the stage."""

    def __init__(
        self, job: Job, settings: Settings, saved: RunState | None, orders: Orders, planner: Planner, division: Division
    ) -> None:
        self._job = job
        self._settings = settings
        self._saved = saved
        self._orders = orders
        self._planner = planner
        self._division = division
        self._folder = SegmentFolder(answers_file(settings))
        self._corpora: list[Corpus] = same_segments(saved, settings) if saved else []
        self._answered = len(self._corpora)  # Some more segments may have their answers, and not yet their corpus.
        self._inputs = saved.data if saved else None
        self._sizes: list[int] = []  # the conversations to train on in each segment
        self._wanted = 0  # A budget may want only the first so many segments.
        self._asked_share = 1.0

    def answer(self, selection: Selection) -> Answers:
        settings = self._settings
        planner = self._planner
        numbers = self._division.numbers(selection)
        to_train_on = numbers[(numbers != LEFT_OUT) & ~selection.held_out]
        self._sizes = self._saved.segment_sizes if self._saved else np.bincount(to_train_on).tolist()
        self._asked_share = float(selection.asked.mean())
        self._plan()
        if not self._saved:
            log.info(describe_forecast(planner.model.work, planner.choice(), planner.choice_of_auto()))
            self._folder.write_division(self._division)
        self._folder.write_tasks(selection.tasks(settings), numbers, len(self._sizes))
        self._folder.begin_merged(self._orders.header)

        end = len(self._sizes)
        if self._has_steps_left and planner.starts_with_first_segment() and not planner.model.settings.train.budget:
            end = max(1, len(self._corpora))  # Then no engine runs ahead, and no prompt is asked twice.
        parts = [self._folder.part(number) for number in range(len(self._corpora), end)]
        with (
            closing(Writer(settings, self._orders.header, self._orders.max_length, parts)) as writer,
            closing(LaterSegments(self._job, settings, records_prompts=False)) as later,
        ):
            writer.log_plan(int((~selection.anew).sum()), selection.scope.share)
            self._write(writer, later)
            self._job.watchdog.enter("preparing the segments", "slow")
            if self._answered == self._wanted:
                report(self._folder.merge(self._orders.header, self._wanted, writer.outputs), settings)
            self._corpora += later.take(waits=True)
        if self._wanted < len(self._sizes) or self._division.share < 1:
            log.info(f"The budget is spent on {counted(sum(self._sizes[: self._wanted]), 'conversation')}.")
        segments = Segments(self._corpora, self._sizes[: self._wanted])
        planner.needs_generators = not segments.is_whole
        return Answers(self._orders, planner=planner, segments=segments, inputs=self._inputs)

    @property
    def _has_steps_left(self) -> bool:
        return self._saved is None or self._saved.step < self._saved.steps

    def _write(self, writer: Writer, later: LaterSegments) -> None:
        planner = self._planner
        progress = partial(FirstAnswers, partial(planner.seconds_left, len(writer.outputs)))
        with (
            leading_engine(self._job, self._settings, self._orders) as engine,
            closing(writer.write(engine, progress)) as written,
        ):
            for to_answer in writer.to_answer:
                if to_answer and self._answered == self._wanted:
                    return
                if to_answer and self._has_steps_left and planner.may_start_training():
                    return
                self._add_segment(next(written), later)
                if to_answer:
                    planner.learn_pace(sum(self._sizes[: self._answered]))
                self._plan()

    def _add_segment(self, answers: AnswerFile, later: LaterSegments) -> None:
        check_answered(answers, self._settings)
        if self._inputs:
            later.begin(answers, self._answered, self._inputs.date)
            self._corpora += later.take()
        else:
            first, self._inputs = build_segment(self._settings, 0, date=None)
            self._corpora.append(first)
        self._answered += 1
        self._folder.write_division(replace(self._division, gpu_hours=self._planner.gpu_hours))

    def _plan(self) -> None:
        """Tell the planner what is known by now, and let it say how many segments a budget pays for."""
        planner = self._planner
        done = self._answered
        reached = Reached(done, self._saved.step if self._saved else 0)
        self._wanted = len(self._sizes)
        planner.expect(sum(self._sizes), self._wanted, reached)
        if done:
            planner.learn_lengths(self._corpora, sum(self._sizes[: len(self._corpora)]), self._asked_share)
        if planner.model.settings.train.budget:
            spending = planner.spending()
            planner.plan_for(spending)
            self._wanted = max(1, done, round(spending.conversations / sum(self._sizes) * len(self._sizes)))
            planner.expect(sum(self._sizes[: self._wanted]), self._wanted, reached)
