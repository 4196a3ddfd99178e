"""Saying what a run is, in its log and in summary.json."""

import torch

from dflash_ddp.core.console import counted, log
from dflash_ddp.core.files import write_json
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.optimizer import peak_rate
from dflash_ddp.drafter.spec import rope_note
from dflash_ddp.features.routing import Routing
from dflash_ddp.planning.advice import describe_split
from dflash_ddp.planning.sizes import rows_read_by
from dflash_ddp.stages.records import RunPlan


def write_summary(plan: RunPlan, device: torch.device) -> dict[str, str]:
    """Write summary.json, and return its lines. A run with segments or a budget knows more once it has trained."""
    data = plan.segments.report()
    summary = {
        "Target": _describe_target(plan, device),
        "Drafter": _describe_drafter(plan, device),
        "Data": _describe_data(plan, data["tokens"], data["rows"]),
        "Steps": _describe_steps(plan),
        "Split": f"{describe_split(plan.split)}, on {device.type}",
        "Files": str(plan.settings.run_dir),
    }
    write_json(plan.settings.run_dir.summary, {"summary": summary, "steps": plan.state.steps, "data": data})
    return summary


def summarize(plan: RunPlan, device: torch.device) -> None:
    """Do that as the run starts, and log the same lines with whatever else a user should know then."""
    settings = plan.settings
    state = plan.state
    log.info("\n".join(f"{label + ':':<9}{text}" for label, text in write_summary(plan, device).items()))
    if Routing(plan.split).crosses_nodes():
        log.info("Some hidden states cross between nodes. With the same split on each node, none would.")
    if note := rope_note(state.spec, load_facts(settings.target)):
        log.info(note)
    if settings.train.rows_per_step % plan.split.drafters:
        log.warning(
            f"train.rows_per_step={settings.train.rows_per_step} does not divide among {plan.split.drafters} "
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
    passes = (
        steps * train.rows_per_step / train.replay / plan.segments.estimated_rows(rows_read_by(train, plan.state.step))
    )
    is_estimate = plan.state.awaits_timing or (plan.state.segment_sizes and not train.steps and plan.state.step < steps)
    about = "about " if is_estimate else ""
    return (
        f"{about}{steps:,}, each of {counted(train.rows_per_step, 'row')}; epochs {passes:.3g}, "
        f"recipe {plan.settings.recipe}, {train.loss} loss, {train.optimizer}, replay {train.replay}, "
        f"peak rate {peak_rate(train, steps):.2g}"
    )


def _describe_data(plan: RunPlan, tokens: int, rows: int) -> str:
    segments = plan.segments
    so_far = "" if segments.is_whole else f", in the first {len(segments.corpora)} of {len(segments.sizes)} segments"
    return f"{tokens:,} tokens in {counted(rows, 'row')} of {plan.corpus.row_tokens:,}{so_far}"
