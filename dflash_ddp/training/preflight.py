"""All that is checked and decided before training. It may generate answers and build a corpus."""

import shutil
from dataclasses import replace
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import canonical_name, load_config, load_facts, load_tokenizer
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.data.cache import prepare_corpus
from dflash_ddp.data.inputs import survey
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec, choose_mask_token
from dflash_ddp.engines.support import serving_notes
from dflash_ddp.evaluation.prompts import evaluation_suites, on_held_out, prepare_evaluation
from dflash_ddp.planning.memory import check_drafter_fits
from dflash_ddp.planning.shapes import check_precision, planned_spec
from dflash_ddp.planning.small_data import for_data, total_steps, with_choices
from dflash_ddp.reporting.trackers import check_installed
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.identity import identify, pinned
from dflash_ddp.training import answering, resume
from dflash_ddp.training.checkpoints import half_written
from dflash_ddp.training.compile_cache import CompileCache
from dflash_ddp.training.compile_warmup import check_init
from dflash_ddp.training.rehearsal import rehearse, rehearse_nothing
from dflash_ddp.training.run_plan import RunPlan
from dflash_ddp.training.run_state import RunState
from dflash_ddp.training.target_start import check_can_load
from dflash_ddp.training.without_target import check_coverage, check_source


def preflight(job: Job, settings: Settings) -> RunPlan:
    """On rank 0."""
    check_installed(settings)
    if found := resume.resume_point(settings.run_dir):
        _skip_generation(job)
        settings = with_choices(settings, found[1].settings)
    plan = _resumed_run(job, settings, *found) if found else _new_run(job, settings)
    if settings.features.external and plan.state.steps > plan.state.step:
        check_coverage(plan.pin(settings), plan)
    return plan


def _new_run(job: Job, asked: Settings) -> RunPlan:
    """The quick checks come first, and reading the target's weights last."""
    settings, device = replace(asked, target=pinned(asked.target)), job.device
    spec = planned_spec(settings)
    _check_can_train(job, settings, spec)
    check_init(settings)
    tokenizer = load_tokenizer(settings.target)
    answering.warn_of_other_authors(settings)
    if answering.needs_answers(settings):
        _check_before_generating(job, settings, spec, tokenizer)
        generated, on_data = answering.generate(job, settings, tokenizer), answering.on_answers(settings)
    else:
        _skip_generation(job)
        generated, on_data = None, settings
    inputs = survey(on_data, tokenizer)
    corpus = prepare_corpus(on_data, tokenizer, inputs)
    if max(corpus.used_token_ids) >= spec.vocab_size:
        raise UserError(f"The corpus in {corpus.folder} has token ids past the target's {spec.vocab_size} embeddings.")
    drafters = Split.choose(settings, job.launch.world, job.nodes).drafters
    settings = for_data(settings, corpus.tokens, len(corpus), drafters)
    spec = replace(spec, windows=planned_spec(settings).windows)  # The taps stay, since servers may supply them.
    if settings.drafter.mask_token_id is None:
        spec = replace(spec, mask_token_id=choose_mask_token(tokenizer, spec.vocab_size, corpus.used_token_ids))
    elif spec.mask_token_id in corpus.used_token_ids:
        log.warning(f"drafter.mask_token_id={spec.mask_token_id} also occurs in the data, which can cost acceptance.")
    _check_positions(settings, spec, len(corpus.longest()[0]))
    chosen = {"drafter.mask_token_id": spec.mask_token_id, "drafter.target_layer_ids": spec.target_layer_ids}
    steps, suites = total_steps(settings.train, len(corpus)), prepare_evaluation(settings, corpus)
    state = RunState(
        spec=spec,
        settings=resume.fixed_settings(replace(settings, target=asked.target)) | chosen,
        corpus=corpus.fingerprint,
        target=identify(settings.target),
        data=replace(inputs, date=corpus.manifest.get("date")),
        generated=generated,
        init=settings.drafter.init,
        warmup_steps=round(settings.train.warmup_share * steps),
        steps=steps,
    )
    return RunPlan(state, None, corpus, suites, why_not_fast(load_config(settings.target), settings, device))


def _check_before_generating(job: Job, settings: Settings, spec: DrafterSpec, tokenizer: Any) -> None:
    """All that could refuse the run once it has its answers, as far as that can be known without them."""
    answering.check_can_answer(settings)
    if not on_held_out(settings):
        evaluation_suites(settings)
    if settings.drafter.mask_token_id is None:
        choose_mask_token(tokenizer, spec.vocab_size, set())
    if spec.max_positions < min(settings.data.max_length, load_facts(settings.target).max_positions):
        raise _past_yarn(f"Conversations may have up to data.max_length={settings.data.max_length} tokens", spec)
    rehearse(job, settings, spec, tokenizer)


def _skip_generation(job: Job) -> None:
    rehearse_nothing(job)
    answering.generate_nothing(job)


def _resumed_run(job: Job, asked: Settings, checkpoint: CheckpointDir, saved: RunState) -> RunPlan:
    """The drafter and the corpus are the checkpoint's, whatever this release would make of the same settings."""
    resume.check_same_settings(saved, asked)
    target, identity = resume.same_target(saved, asked.target)
    settings, tokenizer = replace(asked, target=target), load_tokenizer(target)
    if saved.generated:
        answering.check_same_prompts(saved.generated, settings, tokenizer)
    on_data = answering.on_answers(settings) if saved.generated else settings
    corpus, inputs = resume.same_corpus(saved, on_data, tokenizer)
    steps = total_steps(settings.train, len(corpus))
    resume.check_new_length(checkpoint, saved, steps, settings)
    if steps > saved.step:
        _check_can_train(job, settings, saved.spec)
    fixed = saved.settings | {"target.name": canonical_name(target.name)}
    state = replace(saved, settings=fixed, target=identity, data=inputs, sampled=None, steps=steps)
    suites = prepare_evaluation(settings, corpus)
    return RunPlan(state, checkpoint, corpus, suites, why_not_fast(load_config(target), settings, job.device))


def _check_can_train(job: Job, settings: Settings, spec: DrafterSpec) -> None:
    if settings.features.external:
        check_source(settings, spec)
    else:
        check_can_load(settings, job.device)
    check_precision(settings, spec, job.device)
    check_drafter_fits(settings, spec, Split.choose(settings, job.launch.world, job.nodes), job.device)
    _check_disk(settings, spec)
    if settings.compile.enabled:
        CompileCache(settings.compile).open_lock().close()
    for note in serving_notes(settings.target, spec.kind):
        log.warning(note)


def _check_positions(settings: Settings, spec: DrafterSpec, longest: int) -> None:
    if longest > (positions := load_facts(settings.target).max_positions):
        log.warning(
            f"The data has a sequence of {longest:,} tokens, but the target was made for {positions:,}, and no engine "
            "serves it past that. Lower data.max_length, or give its config.json the max_position_embeddings and the "
            "RoPE scaling that you serve it with."
        )
    elif longest > spec.max_positions:
        raise _past_yarn(f"The data has a sequence of {longest:,} tokens", spec)


def _past_yarn(length: str, spec: DrafterSpec) -> UserError:
    return UserError(
        f"{length}, but the drafter's YaRN covers {spec.max_positions:,}. "
        "Raise drafter.yarn_factor or drafter.yarn_length, or lower data.max_length."
    )


def _check_disk(settings: Settings, spec: DrafterSpec) -> None:
    """Room for the kept checkpoints, the best one, the one being written, and the export."""
    run, keep = settings.run_dir, settings.checkpoint.keep
    further = max(1, keep + 1 + bool(settings.validation.every) - len(run.saved_checkpoints()))
    needed = parameter_count(spec, settings.train) * (12 * further + 2)
    freed = sum(file.stat().st_size for folder in half_written(run) for file in folder.iterdir())
    if (free := shutil.disk_usage(run.path).free + freed) < needed:
        raise UserError(
            f"output_dir={run} has {free / 2**30:.3g} GiB free, but checkpoints and the export need "
            f"{needed / 2**30:.3g} GiB. Free some space, lower checkpoint.keep={keep}, or choose another disk."
        )
