"""The third stage of `train`: open or build the corpus, and decide all that depends on it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.config.stored import to_yaml
from dflash_ddp.core.console import counted, keep_log, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears, write_json, write_text
from dflash_ddp.core.pretrained import canonical_name, load_config, load_facts, load_tokenizer
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.inputs import survey
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.optimizer import peak_rate
from dflash_ddp.drafter.spec import DrafterSpec, choose_mask_token, rope_note
from dflash_ddp.evaluation.suites import Suite, prepare_evaluation
from dflash_ddp.planning.sizes import for_data, planned_spec, total_steps, with_choices
from dflash_ddp.runs.checkpoints import Generated, RunState, clear_after
from dflash_ddp.runs.resume import check_new_length, fixed_settings, same_corpus
from dflash_ddp.stages.check import check_can_train, require_first_nodes_target, too_long_for_yarn
from dflash_ddp.stages.generate import with_answers_as_data
from dflash_ddp.stages.records import Checked, Placement, Resumed, RunPlan
from dflash_ddp.stages.sources import check_source_covers_corpus
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.identity import identify


def prepare_run(job: Job, placement: Placement, checked: Checked, generated: Generated | None) -> RunPlan:
    """Rank 0 makes the plan, and the others open the same corpus. No result changes until every check has passed."""
    plan = None
    if job.rank == 0:
        job.watchdog.enter("preparing the data", "slow")
        if checked.resumed:
            plan = _plan_resumed_run(checked.settings, checked.resumed, placement.split, job.device)
        else:
            plan = _plan_new_run(checked, generated, placement.split, job.device)
        if plan.settings.features.external and plan.steps:
            check_source_covers_corpus(plan.settings, plan.state, plan.corpus)
        _claim_folder(plan)

    message = _Message(*job.broadcast("the data and the checkpoint", plan and _Message.of(plan)))
    plan = plan or _follow_plan(job, checked.settings, message)
    if job.rank == 0:
        _summarize(job, placement, plan)
    return plan


def _plan_new_run(checked: Checked, generated: Generated | None, split: Split, device: torch.device) -> RunPlan:
    settings = checked.settings
    spec = planned_spec(settings)
    tokenizer = load_tokenizer(settings.target)
    data_settings = with_answers_as_data(settings) if generated else settings
    inputs = survey(data_settings, tokenizer)
    corpus = prepare_corpus(data_settings, tokenizer, inputs)
    if max(corpus.used_token_ids) >= spec.vocab_size:
        raise UserError(f"The corpus in {corpus.folder} has token ids past the target's {spec.vocab_size} embeddings.")

    settings = for_data(settings, corpus.tokens, len(corpus), split.drafters)
    if settings.drafter.mask_token_id is None:
        spec = replace(spec, mask_token_id=choose_mask_token(tokenizer, spec.vocab_size, corpus.used_token_ids))
    elif spec.mask_token_id in corpus.used_token_ids:
        log.warning(f"drafter.mask_token_id={spec.mask_token_id} also occurs in the data, which can cost acceptance.")
    _check_positions(settings.target, spec, len(corpus.longest()[0]))

    suites = prepare_evaluation(settings, corpus)
    steps = total_steps(settings.train, len(corpus))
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
        generated=generated,
        init=settings.drafter.init,
        warmup_steps=round(settings.train.warmup_share * steps),
        steps=steps,
    )
    slow = why_not_fast(load_config(settings.target), settings, device)
    return _plan(checked.settings, state, None, corpus, suites, slow)


def _plan_resumed_run(settings: Settings, resumed: Resumed, split: Split, device: torch.device) -> RunPlan:
    """The drafter and the corpus are the checkpoint's, whatever this release would make of the same settings."""
    saved = resumed.state
    data_settings = with_answers_as_data(settings) if saved.generated else settings
    corpus, inputs = same_corpus(saved, data_settings, load_tokenizer(settings.target))
    steps = total_steps(settings.train, len(corpus))
    check_new_length(resumed.checkpoint, saved, steps, settings)
    if steps > saved.step:
        check_can_train(settings, saved.spec, split, device)
    fixed = saved.settings | {"target.name": canonical_name(settings.target.name)}
    state = replace(saved, settings=fixed, target=resumed.target, data=inputs, sampled=None, steps=steps)
    suites = prepare_evaluation(settings, corpus)
    slow = why_not_fast(load_config(settings.target), settings, device)
    return _plan(settings, state, resumed.checkpoint, corpus, suites, slow)


def _plan(
    settings: Settings,
    state: RunState,
    checkpoint: CheckpointDir | None,
    corpus: Corpus,
    suites: list[Suite],
    why_slow: str | None,
) -> RunPlan:
    """Every rank derives its final settings from the run's state in this one way."""
    assert state.target
    settings = with_choices(settings, state.settings).with_values({"target.revision": state.target.commit})
    return RunPlan(settings, state, checkpoint, corpus, range(state.step + 1, state.steps + 1), suites, why_slow)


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
    corpus_folder: str
    resumes: bool
    why_not_fast: str | None

    @classmethod
    def of(cls, plan: RunPlan) -> "_Message":
        return cls(asdict(plan.state), str(plan.corpus.folder), plan.checkpoint is not None, plan.why_not_fast)


def _follow_plan(job: Job, settings: Settings, message: _Message) -> RunPlan:
    """Open rank 0's corpus, and refuse a node whose corpus or target is not the first node's."""
    job.watchdog.enter("opening the corpus and checking the target", "slow")
    state = RunState.from_json(message.state)
    folder = Path(message.corpus_folder)
    corpus = Corpus(folder) if appears(folder, settings.distributed.timeout_s) else None
    if corpus is None or corpus.fingerprint != state.corpus:
        raise UserError(f"Node {job.launch.node} does not see the corpus in {folder}: share data.cache_dir.")
    checkpoint = settings.run_dir.checkpoint(state.step) if message.resumes else None
    plan = _plan(settings, state, checkpoint, corpus, [], message.why_not_fast)
    assert state.target
    require_first_nodes_target(job, state.target, plan.settings.target)
    return plan


def _summarize(job: Job, placement: Placement, plan: RunPlan) -> None:
    """Say what the run is, in the log and in summary.json."""
    settings = plan.settings
    corpus = plan.corpus
    state = plan.state
    summary = {
        "Target": _describe_target(plan, job.device),
        "Drafter": _describe_drafter(plan, job.device),
        "Data": f"{corpus.tokens:,} tokens in {counted(len(corpus), 'row')} of {corpus.row_tokens:,}",
        "Steps": _describe_steps(plan),
        "Split": f"{_describe_split(placement.split)}, on {job.device.type}",
        "Files": str(settings.run_dir),
    }
    log.info("\n".join(f"{label + ':':<9}{text}" for label, text in summary.items()))
    data = corpus.manifest["report"] | {"tokens": corpus.tokens, "rows": len(corpus), "fullness": corpus.fullness}
    write_json(settings.run_dir.summary, {"summary": summary, "steps": state.steps, "data": data})

    if placement.routing.crosses_nodes():
        log.info("Some hidden states cross between nodes. With the same split on each node, none would.")
    if note := rope_note(state.spec, load_facts(settings.target)):
        log.info(note)
    if settings.train.rows_per_step % placement.split.drafters:
        log.warning(
            f"train.rows_per_step={settings.train.rows_per_step} does not divide among {placement.split.drafters} "
            "drafters, so some idle in each step."
        )
    if state.step and plan.steps:
        log.info(f"Resuming from step {state.step}.")
    elif state.step:
        log.info(f"Resuming from step {state.step}: training is complete.")
    elif settings.recipe != "auto" and settings.train.loss != "topk_kl":
        log.info("recipe=auto has given a better drafter in a fraction of the time; see docs/recipes.md.")


def _precision(asked: str, device: torch.device) -> str:
    return asked if device.type == "cuda" else "float32"


def _describe_target(plan: RunPlan, device: torch.device) -> str:
    target = plan.settings.target
    features = plan.settings.features
    name = f"{target.name} at {target.revision[:10]}" if target.revision else target.name
    if features.external:
        return f"{name}, whose hidden states come from {features.path or 'vLLM'}"
    layers = f"transformers' own layers ({plan.why_not_fast})" if plan.why_not_fast else "the fast path"
    return f"{name} in {_precision(target.precision, device)}, on {layers}"


def _describe_drafter(plan: RunPlan, device: torch.device) -> str:
    spec = plan.state.spec
    parts = [
        f"{spec.kind} in {_precision(plan.settings.train.precision, device)}",
        counted(len(spec.windows), "layer"),
        f"{parameter_count(spec) / 1e6:,.1f}M parameters",
        f"block {spec.block_size}",
        f"taps {spec.target_layer_ids}",
        f"mask token {spec.mask_token_id}",
    ]
    if plan.state.init:
        parts.append(f"from {plan.state.init}")
    return ", ".join(parts)


def _describe_steps(plan: RunPlan) -> str:
    train = plan.settings.train
    steps = plan.state.steps
    passes = steps * train.rows_per_step / train.replay / len(plan.corpus)
    return (
        f"{steps:,}, each of {counted(train.rows_per_step, 'row')}; epochs {passes:.3g}, "
        f"recipe {plan.settings.recipe}, {train.loss} loss, {train.optimizer}, replay {train.replay}, "
        f"peak rate {peak_rate(train, steps):.2g}"
    )


def _describe_split(split: Split) -> str:
    if split.role(0) == "both":
        return "one process with both roles"
    return f"{counted(split.world - split.drafters, 'target rank')} and {counted(split.drafters, 'drafter rank')}"
