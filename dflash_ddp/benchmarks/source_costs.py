"""The `plan` command's comparison of where hidden states may come from."""

import math
from dataclasses import replace

from dflash_ddp.benchmarks.scaling import Roles, project
from dflash_ddp.config import Settings
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.planning.bill import HOUR
from dflash_ddp.planning.small_data import total_steps


def compare_sources(
    settings: Settings, spec: DrafterSpec, roles: Roles, gpus: int, tokens_per_row: float, tokens: float
) -> str:
    """GPU-hours for the target and the drafters together. The size of a step stays, so all three learn the same."""
    streamed, plan, copy = project(settings, roles, gpus, tokens_per_row), settings.plan, settings.target.gpus
    assert streamed
    train, rows = replace(settings.train, rows_per_step=streamed.rows_per_step), math.ceil(tokens / tokens_per_row)
    rows_read = total_steps(train, rows) / train.replay * train.rows_per_step
    taps, state = len(spec.target_layer_ids), 2 * spec.hidden_size
    sizes = {"bf16": (taps + 1) * state, "fp8": taps * (spec.hidden_size + 4) + state}  # of a token

    def hours(tokens_per_second: float) -> float:
        return gpus * rows_read * tokens_per_row / tokens_per_second / HOUR

    def line(source: str, cost: float, remark: str) -> str:
        return f"  {source:<42}{cost:10.2f}  {remark}"

    # A server is taken to prefill as fast as a target rank, unless handing the states out is slower.
    handing_s = tokens_per_row * sizes["bf16"] / plan.server_gb_s / 1e9
    slowed = replace(roles, costs=replace(roles.costs, target_row=max(roles.costs.target_row, handing_s)))
    served, split = project(settings, slowed, gpus, tokens_per_row), streamed.split
    costs = {"target ranks": hours(streamed.tokens_per_second)}
    lines = [
        f"{'Projected, by the source of hidden states:':<44} GPU-hours",
        line("target ranks", costs["target ranks"], f"topology.drafters={split.drafters}"),
    ]
    if served and gpus > copy:
        servers = f"topology.drafters={served.split.drafters}, with launch/vllm.sh"
        lines.append(line("vLLM (features.url)", hours(served.tokens_per_second), servers))

    drafters = min(gpus, train.rows_per_step)  # More would idle.
    learning_s = streamed.costs.learning_s(drafters, train.rows_per_step, train.replay)
    for precision, size in sizes.items():
        disk_s = tokens_per_row * size / plan.disk_gb_s / 1e9  # for a row
        # Capturing takes no more GPUs than the disk keeps busy.
        capturing = rows * copy * max(roles.costs.target_row, disk_s) / HOUR
        training = drafters * rows_read * max(learning_s / train.rows_per_step, disk_s) / HOUR
        costs[f"files in {precision}"] = capturing + training
        remark = f"{tokens * size / 1e9:,.3g} GB; each further run {training:.2f}, on {drafters} GPUs"
        lines.append(line(f"files (features.precision={precision})", capturing + training, remark))
    cheapest = min(costs, key=costs.__getitem__)
    verdict = (
        "Streaming is cheaper than storing" if cheapest == "target ranks" else f"Storing is cheaper, as {cheapest}"
    )
    assumed = f"plan.disk_gb_s={plan.disk_gb_s:g} and plan.server_gb_s={plan.server_gb_s:g}"
    return "\n".join([*lines, f"{verdict}, for this one run. This assumes {assumed}."])
