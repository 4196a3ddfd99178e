"""The bill of the paper's recipe, beside that of recipe=auto, from rates that are measured on one GPU."""

from dataclasses import asdict, replace
from typing import Any

import torch

from dflash_ddp.benchmarks.generation_speed import ANSWER, PROMPT, measure_generation, measure_vllm
from dflash_ddp.benchmarks.scaling import Roles, measure_roles, project
from dflash_ddp.benchmarks.workloads import WORKLOADS, row_of
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.engine_choice import has_vllm
from dflash_ddp.planning.bill import Rates, Work, bill
from dflash_ddp.planning.estimates import LAYER_S
from dflash_ddp.training.compile_cache import forgetting_graphs

PROMPTS = 800_000  # as in the paper
JOBS = {"paper": ("paper", 1), "auto": ("auto", 2), "auto_without_replay": ("auto", 1)}  # the recipe, and its replay


def measure_job(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """With the faster of the generation engines that are installed."""
    workload, generation = WORKLOADS[shape], {"transformers": measure_generation(settings, device, shape)}
    if has_vllm():
        generation["vllm"] = measure_vllm(settings, device, shape)

    def measured(recipe: Settings, spec: DrafterSpec) -> tuple[Settings, Roles]:
        row = row_of(recipe.data.row_tokens, PROMPT + ANSWER, spec.vocab_size)
        with forgetting_graphs(recipe.compile):
            return recipe, measure_roles(recipe, workload.config(), spec, row, device)

    recipes = {
        "paper": measured(*workload.fitted(settings)),
        "auto": measured(*workload.auto(settings, Gpu.of(device), "fp8")[1:]),
    }
    fastest = max(each["tokens_per_second"] for each in generation.values())
    speeds = fastest, LAYER_S * workload.target["num_hidden_layers"]
    seconds = {name: asdict(roles.costs) for name, (_, roles) in recipes.items()}
    bills = {gpus: job_bills(recipes, gpus, *speeds) for gpus in (1, 8)}
    return {"generation": generation, "seconds": seconds, "gpu_hours_by_gpus": bills}


def job_bills(
    recipes: dict[str, tuple[Settings, Roles]], gpus: int, generation: float, decoding_s: float
) -> dict[str, Any]:
    """Each at its own fastest split."""
    work = Work(PROMPTS, PROMPTS * (PROMPT + ANSWER), PROMPTS * ANSWER)
    bills: dict[str, dict[str, Any]] = {}
    for name, (recipe, replay) in JOBS.items():
        settings, roles = recipes[recipe]
        settings = replace(settings, train=replace(settings.train, replay=replay))
        projection = project(settings, roles, gpus, settings.data.row_tokens)
        assert projection
        rates = Rates(roles.costs, settings.data.row_tokens, generation, decoding_s)
        settings, rates, split = projection.applied(settings, rates)
        cost = bill(settings, work, rates, split)
        bills[name] = asdict(cost) | {"total": cost.total, "drafters": split.drafters}
    return {name: each | {"share": each["total"] / bills["paper"]["total"]} for name, each in bills.items()}
