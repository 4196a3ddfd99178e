"""What the cost model tells the user: before generation, during training, and in the `plan` command."""

import math
from dataclasses import asdict, replace
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted
from dflash_ddp.core.devices import GIB
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Split, usual_drafters
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.planning.cost import HOUR, Bill, CostModel, Costs, Projection, Work, possible_splits
from dflash_ddp.planning.memory import cache_bytes, history_bytes
from dflash_ddp.planning.planner import USUAL_GPUS
from dflash_ddp.planning.sizes import step_for_data, total_epochs

LONG_WAIT = 0.15  # A role that waits for this share of the time is worth advice.
CLEARLY_FASTER = 0.9  # Another split is worth advice if it takes less than this share of the time.
LISTED_GPUS = (1, 2, 4, 8, 16, 32, 64)
PLENTY = 10**8  # A budget may buy this many conversations if the size of the data is unknown.


def describe_forecast(work: Work, choice: Projection, of_auto: Projection) -> str:
    """The job's estimated GPU-hours, before its answers are generated."""
    lines = [
        f"This is an estimate for {counted(work.generated, 'token')} to generate and {work.tokens:,.0f} to train on, "
        f"if an answer has {counted(work.answer, 'token')} (plan.answer_tokens):",
        _bill_table(choice.bill, choice.split.world),
        advice_on_split(choice, of_auto),
        "To measure the rates instead, run python -m dflash_ddp.plan with the same keys.",
    ]
    return "\n".join(filter(None, lines))


def advice_on_split(choice: Projection, of_auto: Projection) -> str | None:
    """The key to give, if another split would be clearly faster than the one that the job has."""
    if of_auto.bill.total >= CLEARLY_FASTER * choice.bill.total:
        return None
    return (
        f"topology.drafters=auto would take {describe_split(of_auto.split)}. That should save "
        f"{(choice.seconds - of_auto.seconds) / HOUR:.3g} of the {choice.seconds / HOUR:.3g} hours that are left, or "
        f"{choice.bill.total - of_auto.bill.total:.3g} GPU-hours."
    )


def describe_split(split: Split) -> str:
    if split.has_both_roles:
        return "one process with both roles" if split.world == 1 else f"{split.world} ranks with both roles"
    targets = counted(split.world - split.drafters - split.generators, "target rank")
    generators = f"{counted(split.generators, 'generator')}, " if split.generators else ""
    return f"{generators}{targets} and {counted(split.drafters, 'drafter rank')}"


def advice_on_waits(split: Split, rows: int, replay: int, drafter_wait: float, target_wait: float) -> str | None:
    """What to change in a running job, given the share of the time that each role has waited."""
    if not split.has_target and drafter_wait >= LONG_WAIT:
        return (
            f"Drafters wait {drafter_wait:.0%} of the time for hidden states. More servers or a faster disk would "
            f"help, and so would a higher features.rows_ahead. A new run could also take train.replay={replay + 1}."
        )
    if split.has_both_roles or split.generators or max(drafter_wait, target_wait) < LONG_WAIT:
        return None
    # The waits give each role's cost of a row, in units of the present cycle.
    costs = Costs(
        target_row=(1 - target_wait) * len(split.senders) / rows,
        drafter_row=(1 - drafter_wait) / replay / math.ceil(rows / split.drafters),
    )
    best = min(possible_splits(split.world, split.target_gpus), key=lambda other: costs.cycle_s(other, rows, replay))
    best_cycle = costs.cycle_s(best, rows, replay)
    speedup = costs.cycle_s(split, rows, replay) / best_cycle if best_cycle else 1
    waits = f"Drafters wait {drafter_wait:.0%} of the time, and targets {target_wait:.0%}."
    if speedup > 1.05:
        return (
            f"{waits} topology.drafters={best.drafters} should be {speedup:.2f}x as fast; the run can resume with it."
        )
    if (1 - drafter_wait) * (replay + 1) / replay <= 1:
        return f"{waits} No other split is faster; in a new run, train.replay={replay + 1} would use the idle drafters."
    return f"{waits} No other split of {split.world} ranks is faster."


def planned_gpus(settings: Settings) -> int:
    """The number of GPUs that `plan` is asked about."""
    plan = settings.plan
    gpus = plan.nodes * plan.gpus_per_node if plan.nodes else plan.gpus
    if not possible_splits(gpus, settings.target.gpus):
        raise UserError(f"plan.gpus={gpus} leaves no room for a drafter beside target.gpus={settings.target.gpus}.")
    return gpus


def describe_splits(model: CostModel, gpus: int, gpu_gib: float, size_is_known: bool) -> str:
    """A table of the fastest split of each number of GPUs, for reading the same tokens. It marks the line of `gpus`."""
    model = _without_generation(model)
    settings = model.settings
    costs = model.rates.costs
    train = step_for_data(settings.train, model.corpus_rows, model.fastest(gpus).split.drafters)
    remark = ""
    if train.steps:
        tokens = train.steps / train.replay * train.rows_per_step * model.rates.tokens_per_row
    else:
        epochs = total_epochs(train, model.work.tokens / model.rates.tokens_per_row)
        tokens = epochs * model.work.tokens
        if not size_is_known:
            remark = f" ({counted(epochs, 'epoch')} of 1e9: set data.path or plan.tokens)"
    lines = [
        f"Measured: a row takes the target {costs.target_row:.3g} s and a drafter {costs.drafter_row:.3g} s; "
        f"the optimizer takes {costs.step:.3g} s a step.",
        f"Projected, for reading {counted(tokens, 'token')}{remark}, with train.replay={train.replay}:",
        "  GPUs  targets+drafters  rows a step  tokens/s     hours  GPU-hours  target GiB  drafter GiB",
    ]
    for count in sorted({gpus, *LISTED_GPUS}):
        if count >= settings.target.gpus and possible_splits(count, settings.target.gpus):
            marker = ">" if count == gpus else " "
            lines.append(f"{marker} {_split_line(model, count, tokens, gpu_gib)}")
    lines.append(
        f"This assumes GPUs like this one, links of plan.link_gb_s={settings.plan.link_gb_s:g} in a node and "
        f"plan.network_gb_s={settings.plan.network_gb_s:g} between nodes, and that target.gpus scales perfectly. "
        "More rows a step mean fewer, larger steps, which may need another train.lr."
    )
    return "\n".join(lines)


def _split_line(model: CostModel, gpus: int, tokens: float, gpu_gib: float) -> str:
    projection = model.fastest(gpus)
    target_gib, drafter_gib = model.memory_gib(projection)
    if projection.split.has_both_roles:
        roles = "both"
        needed_gib = target_gib + drafter_gib if gpus == 1 else 0  # Several have both roles only if that fits.
    else:
        roles = f"{gpus - projection.split.drafters}+{projection.split.drafters}"
        needed_gib = max(target_gib, drafter_gib)
    hours = tokens / projection.tokens_per_second / HOUR
    line = (
        f"{gpus:4}  {roles:>16}  {projection.train.rows_per_step:11}  {projection.tokens_per_second:8,.0f}  "
        f"{hours:8.2f}  {hours * gpus:9.1f}  {target_gib:10.1f}  {drafter_gib:11.1f}"
    )
    return f"{line}  too large for this GPU" if needed_gib > gpu_gib else line


def describe_long_conversations(settings: Settings, config: Any, spec: DrafterSpec, timed_tokens: int) -> str:
    return (
        f"Of that memory, a conversation of data.max_length={settings.data.max_length} takes "
        f"{cache_bytes(settings, config) / GIB:.3g} GiB on a target rank and about "
        f"{history_bytes(settings, spec) / GIB:.3g} GiB on a drafter rank. "
        f"A row of {counted(timed_tokens, 'token')} was timed."
    )


def describe_sources(model: CostModel, spec: DrafterSpec, gpus: int) -> str:
    """The GPU-hours of the target and the drafters together, for each source of hidden states and the same rows."""
    model = _without_generation(model)
    taps = len(spec.target_layer_ids)
    state_bytes = 2 * spec.hidden_size
    # In FP8 each tap has a float32 scale, and the final state stays in bf16.
    token_bytes = {"bf16": (taps + 1) * state_bytes, "fp8": taps * (spec.hidden_size + 4) + state_bytes}
    streamed = model.fastest(gpus)
    tokens = streamed.rows_read * model.rates.tokens_per_row

    def line(source: str, gpu_hours: float, remark: str) -> str:
        return f"  {source:<42}{gpu_hours:10.2f}  {remark}"

    least_gpu_hours = gpus * tokens / streamed.tokens_per_second / HOUR
    verdict = "Streaming is cheaper than storing"
    lines = [
        f"{'Projected, by the source of hidden states:':<44} GPU-hours",
        line("target ranks", least_gpu_hours, _key_of(streamed.split)),
    ]
    if gpus > model.settings.target.gpus:
        served = model.served(token_bytes["bf16"]).fastest(gpus)
        remark = f"topology.drafters={served.split.drafters}, with launch/vllm.sh"
        lines.append(line("vLLM (features.url)", gpus * tokens / served.tokens_per_second / HOUR, remark))
    for precision, size in token_bytes.items():
        storing = model.stored(streamed, size)
        gpu_hours = storing.capture_gpu_hours + storing.training_gpu_hours
        remark = (
            f"{model.work.tokens * size / 1e9:,.3g} GB; each further run {storing.training_gpu_hours:.2f}, "
            f"on {counted(storing.drafters, 'GPU')}"
        )
        lines.append(line(f"files (features.precision={precision})", gpu_hours, remark))
        if gpu_hours < least_gpu_hours:
            least_gpu_hours = gpu_hours
            verdict = f"Storing is cheaper, as files in {precision}"
    plan = model.settings.plan
    lines.append(
        f"{verdict}, for this one run. This assumes plan.disk_gb_s={plan.disk_gb_s:g} and "
        f"plan.server_gb_s={plan.server_gb_s:g}."
    )
    return "\n".join(lines)


def describe_generation(model: CostModel, is_measured: bool) -> str:
    origin = "Measured through transformers" if is_measured else "Estimated from the shapes"
    return (
        f"{origin}: a GPU generates {model.rates.generation:,.0f} tokens/s, if an answer has "
        f"{counted(model.work.answer, 'token')} (plan.answer_tokens)."
    )


def describe_job(model: CostModel, gpus: int, size_is_known: bool) -> str:
    """The whole job's GPU-hours, how to spend plan.gpu_hours if that is set, and the overrides to train with."""
    train = model.settings.train
    work = model.work
    projection = model.fastest(gpus)
    overrides = [_key_of(projection.split)]
    if "train.rows_per_step" not in train.fit_to_data:  # Otherwise the run itself gives each drafter its rows.
        overrides.append(f"train.rows_per_step={projection.train.rows_per_step}")
    lines = [
        f"The whole job, for {counted(round(work.conversations), 'conversation')} and "
        f"{counted(round(work.generated), 'generated token')}:",
        _bill_table(projection.bill, gpus),
        f"That is with {describe_split(projection.split)}.",
    ]
    if gpus == USUAL_GPUS:
        usual = usual_job(model, gpus)
        lines.append(
            f"Without topology.drafters, the job has {describe_split(usual.split)}, and takes "
            f"{usual.seconds / HOUR:.3g} hours, or {usual.bill.total:.3g} GPU-hours."
        )
    budget = model.settings.plan.gpu_hours
    if budget:
        available = round(work.conversations) if size_is_known else PLENTY
        spending = model.spend(budget, projection.split, available)
        if spending is None:
            lines.append(f"plan.gpu_hours={budget:g} does not pay for one step and the evaluation.")
        else:
            remark = "all of them" if spending.conversations == available else "give only that many"
            lines.append(
                f"Spend plan.gpu_hours={budget:g} on {counted(spending.conversations, 'conversation')} ({remark}), "
                f"and train.epochs={spending.epochs}:"
            )
            lines.append(_bill_table(spending.bill, gpus))
            overrides.append(f"train.epochs={spending.epochs}")
            if train.steps:
                overrides.append("train.steps=null")
    lines.append(f"For {counted(gpus, 'GPU')}, add: {' '.join(overrides)}")
    return "\n".join(lines)


def usual_job(model: CostModel, gpus: int) -> Projection:
    """The job with the usual number of drafter ranks."""
    split = Split(gpus, usual_drafters(model.settings, gpus), model.settings.target.gpus, nodes=model.nodes_of(gpus))
    return model.fastest_of(model.with_generators(split) or [split])


def _key_of(split: Split) -> str:
    return f"topology.drafters={'all' if split.has_both_roles and split.world > 1 else split.drafters}"


def _without_generation(model: CostModel) -> CostModel:
    return replace(model, work=replace(model.work, generated=0), segments=1)


def _bill_table(bill: Bill, gpus: int) -> str:
    stages = asdict(bill) | {"whole job": bill.total}
    lines = [f"  {stage:<10}  {gpu_hours:9.2f}  {gpu_hours / gpus:8.2f}" for stage, gpu_hours in stages.items()]
    return "\n".join([f"  {'':<10}  GPU-hours     hours", *lines])
