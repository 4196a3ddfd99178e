"""The stage of `train` that opens or builds the corpus, and decides all that depends on it."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.config.stored import to_yaml
from dflash_ddp.core.console import counted, keep_log, log
from dflash_ddp.core.files import write_text
from dflash_ddp.core.pretrained import canonical_name, load_config, load_facts, load_tokenizer
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.data.inputs import DataInputs, survey
from dflash_ddp.data.preparation import log_report, prepare_corpus
from dflash_ddp.data.segments import Segments
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.spec import DrafterSpec, choose_mask_token
from dflash_ddp.evaluation.suites import Suite, prepare_evaluation
from dflash_ddp.planning.advice import advice_on_split
from dflash_ddp.planning.cost import Reached, Work
from dflash_ddp.planning.planner import Planner
from dflash_ddp.planning.sizes import for_data, planned_spec, steps_known_at, total_steps, with_choices
from dflash_ddp.runs.checkpoints import RunState, clear_after
from dflash_ddp.runs.resume import check_new_length, fixed_settings, same_corpus
from dflash_ddp.stages.answer_checks import with_answers_as_data
from dflash_ddp.stages.check import check_can_train, require_first_nodes_target, too_long_for_yarn
from dflash_ddp.stages.records import Answers, Checked, Resumed, RunPlan
from dflash_ddp.stages.segments import Announced, check_token_ids, open_corpus, same_segments
from dflash_ddp.stages.sources import check_source_covers_corpus
from dflash_ddp.stages.summary import summarize
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.identity import identify


def prepare_run(job: Job, checked: Checked, answers: Answers | None) -> RunPlan:
    """Rank 0 makes the plan, and the others open the same corpus. No result changes until every check has passed."""
    plan = None
    if job.rank == 0:
        job.watchdog.enter("preparing the data", "slow")
        if checked.resumed:
            plan = _plan_resumed_run(job, checked.settings, checked.resumed, answers)
        else:
            plan = _plan_new_run(job, checked, answers)
        if plan.settings.features.external and plan.steps:
            check_source_covers_corpus(plan.settings, plan.state, plan.corpus)
        _claim_folder(plan)

    message = _Message(*job.broadcast("the data and the checkpoint", plan and _Message.of(plan)))
    plan = plan or _follow_plan(job, checked.settings, message)
    if job.rank == 0:
        summarize(plan, job.device)
    if not plan.split.generators:
        return plan
    assert answers
    arrivals = Announced(job, plan.settings, plan.split.generator_ranks)
    return replace(plan, segments=Segments(plan.segments.corpora, plan.segments.sizes, arrivals), orders=answers.orders)


def _plan_new_run(job: Job, checked: Checked, answers: Answers | None) -> RunPlan:
    """Of a corpus in segments, only the first decides anything, so it does not matter how many exist by now."""
    settings = checked.settings
    spec = planned_spec(settings)
    tokenizer = load_tokenizer(settings.target)
    segments, inputs = _new_segments(settings, tokenizer, answers)
    for each in segments.corpora:
        check_token_ids(each, spec.vocab_size)
    corpus = segments.corpora[0]
    planner = _planner(job, settings, spec, segments, answers)

    rows = segments.estimated_rows(0)
    planned = settings.train
    if planner and planned.budget:
        spending = planner.spending()
        planner.plan_for(spending)
        planned = planner.model.settings.train
        rows = math.ceil(rows * min(1, spending.conversations / planner.model.work.conversations))
    split = _choose_split(job, settings, planner, advises=answers is None)
    settings = for_data(settings, round(rows * corpus.tokens / len(corpus)), rows, split.drafters, planned)
    steps = total_steps(replace(planned, rows_per_step=settings.train.rows_per_step), rows)

    if settings.drafter.mask_token_id is None:
        spec = replace(spec, mask_token_id=choose_mask_token(tokenizer, spec.vocab_size, corpus.used_token_ids))
    elif spec.mask_token_id in corpus.used_token_ids:
        log.warning(f"drafter.mask_token_id={spec.mask_token_id} also occurs in the data, which can cost acceptance.")
    _check_positions(settings.target, spec, max(len(each.longest()[0]) for each in segments.corpora))

    suites = prepare_evaluation(settings, corpus, segments.corpora[1:])
    fixed = fixed_settings(settings) | {
        "target.revision": checked.asked_revision,
        "drafter.mask_token_id": spec.mask_token_id,
        "drafter.target_layer_ids": spec.target_layer_ids,
    }
    state = RunState(
        spec=spec,
        settings=fixed,
        corpus=corpus.fingerprint,
        target=identify(settings.target),  # This reads all of the weights, so it comes last.
        data=replace(inputs, date=corpus.manifest.get("date")),
        generated=answers.generated if answers else None,
        init=settings.drafter.init,
        warmup_steps=round(settings.train.warmup_share * steps),
        segment_sizes=segments.sizes,
        segments=segments.fingerprints,
        gpu_hours=planner.spent if planner else 0.0,
        awaits_timing=bool(planned.budget),
        steps=steps,
    )
    slow = why_not_fast(load_config(settings.target), settings, job.device)
    plan = _plan(checked.settings, state, None, segments, split, suites, slow)
    return replace(plan, ending_gpu_hours=planner.ending_gpu_hours(split)) if planner else plan


def _new_segments(settings: Settings, tokenizer: Any, answers: Answers | None) -> tuple[Segments, DataInputs]:
    if answers and answers.segments and answers.inputs:
        segments = answers.segments
        log.info(f"The data is in {counted(len(segments.sizes), 'segment')}. The next lines are about the first.")
        log_report(segments.corpora[0])
        return segments, answers.inputs
    data_settings = with_answers_as_data(settings) if answers else settings
    inputs = survey(data_settings, tokenizer)
    return Segments([prepare_corpus(data_settings, tokenizer, inputs)]), inputs


def _plan_resumed_run(job: Job, settings: Settings, resumed: Resumed, answers: Answers | None) -> RunPlan:
    """The drafter and the corpus are the checkpoint's, whatever this release would make of the same settings."""
    saved = resumed.state
    tokenizer = load_tokenizer(settings.target)
    inputs = saved.data
    if answers and answers.segments:
        segments = answers.segments
    elif saved.segment_sizes:
        segments = Segments(same_segments(saved, settings), saved.segment_sizes)
    else:
        corpus, inputs = same_corpus(saved, with_answers_as_data(settings) if saved.generated else settings, tokenizer)
        segments = Segments([corpus])
    steps = saved.steps if settings.train.budget else steps_known_at(settings.train, segments, saved.step)
    check_new_length(resumed.checkpoint, saved, steps, settings)

    planner = None
    if steps > saved.step:
        planned = settings.with_values({"train.steps": steps})
        planner = _planner(job, planned, saved.spec, segments, answers, saved.step)
    split = _choose_split(job, settings, planner, advises=True)
    if steps > saved.step:
        check_can_train(settings, saved.spec, split, job.device)
    state = replace(
        saved,
        settings=saved.settings | {"target.name": canonical_name(settings.target.name)},
        target=resumed.target,
        data=inputs,
        sampled=None,
        segments=segments.fingerprints,
        awaits_timing=saved.awaits_timing and bool(settings.train.budget),
        steps=steps,
    )
    suites = prepare_evaluation(settings, segments.corpora[0], segments.corpora[max(1, len(saved.segments)) :])
    slow = why_not_fast(load_config(settings.target), settings, job.device)
    plan = _plan(settings, state, resumed.checkpoint, segments, split, suites, slow)
    return replace(plan, ending_gpu_hours=planner.ending_gpu_hours(split)) if planner else plan


def _planner(
    job: Job, settings: Settings, spec: DrafterSpec, segments: Segments, answers: Answers | None, steps_made: int = 0
) -> Planner | None:
    """Return a planner for what is left of the job, or None if there is neither a split to choose nor a budget."""
    earlier = answers.planner if answers else None
    if not segments.is_whole:
        return earlier
    if not settings.train.gpu_hours and (job.launch.world == 1 or settings.features.external):
        return None
    report = segments.report()
    conversations = report["kept"]
    planner = Planner(job, settings, spec, Work(conversations, report["tokens"]), earlier.spent if earlier else 0.0)
    planner.expect(conversations, 1, Reached(1, steps_made))
    planner.learn_lengths(segments.corpora, conversations, asked_share=0)
    return planner


def _choose_split(job: Job, settings: Settings, planner: Planner | None, advises: bool) -> Split:
    if planner is None:
        return Split.choose(settings, job.launch.world, job.nodes)
    choice = planner.choice()
    if advises and (advice := advice_on_split(choice, planner.choice_of_auto())):
        log.info(advice)
    return choice.split


def _plan(
    settings: Settings,
    state: RunState,
    checkpoint: CheckpointDir | None,
    segments: Segments,
    split: Split,
    suites: list[Suite],
    why_slow: str | None,
) -> RunPlan:
    """Every rank derives its final settings from the run's state in this one way."""
    assert state.target
    settings = with_choices(settings, state.settings).with_values({"target.revision": state.target.commit})
    steps = range(state.step + 1, state.steps + 1)
    return RunPlan(settings, state, checkpoint, segments, split, steps, suites, why_slow)


def _check_positions(target: TargetSettings, spec: DrafterSpec, longest: int) -> None:
    positions = load_facts(target).max_positions
    if longest > positions:
        log.warning(
            f"The data has a sequence of {longest:,} tokens, but the target was made for {positions:,}, and no engine "
            "serves it past that. Lower data.max_length, or give its config.json the max_position_embeddings and the "
            "RoPE scaling that you serve it with."
        )
    elif longest > spec.max_positions:
        raise too_long_for_yarn(f"The data has a sequence of {longest:,} tokens", spec)


def _claim_folder(plan: RunPlan) -> None:
    """Start the run's log, make way for its next checkpoints, and save its settings."""
    run = plan.settings.run_dir
    keep_log(run.log)
    clear_after(run, plan.state.step)
    write_text(run.config, to_yaml(plan.settings))


class _Message(NamedTuple):
    """The plan as it travels from rank 0 to the other ranks."""

    state: dict[str, Any]
    corpora: list[tuple[str, str]]  # the folder and the fingerprint of each segment
    split: dict[str, Any]
    resumes: bool
    why_not_fast: str | None

    @classmethod
    def of(cls, plan: RunPlan) -> "_Message":
        corpora = [(str(corpus.folder), corpus.fingerprint) for corpus in plan.segments.corpora]
        return cls(asdict(plan.state), corpora, asdict(plan.split), plan.checkpoint is not None, plan.why_not_fast)


def _follow_plan(job: Job, settings: Settings, message: _Message) -> RunPlan:
    """Open rank 0's corpus, and refuse a node whose corpus or target is not the first node's."""
    job.watchdog.enter("opening the corpus and checking the target", "slow")
    state = RunState.from_json(message.state)
    segments = Segments([open_corpus(job, settings, *each) for each in message.corpora], state.segment_sizes)
    split = replace(Split(**message.split), nodes=tuple(message.split["nodes"]))
    checkpoint = settings.run_dir.checkpoint(state.step) if message.resumes else None
    plan = _plan(settings, state, checkpoint, segments, split, [], message.why_not_fast)
    assert state.target
    require_first_nodes_target(job, state.target, plan.settings.target)
    return plan
