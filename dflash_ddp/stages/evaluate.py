"""The last stage of `train`: evaluate the export, and write the model card and the report."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.console import log
from dflash_ddp.core.files import appears
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.distributed.job import Job
from dflash_ddp.evaluation.evaluators import evaluate_by_server, evaluate_stored, evaluate_together, vocabulary_on
from dflash_ddp.evaluation.results import Evaluation, announce, write_evaluation
from dflash_ddp.evaluation.suites import on_held_out
from dflash_ddp.features.host_states import open_states, states_of
from dflash_ddp.stages.publish import write_card_and_report
from dflash_ddp.stages.records import Placement, Published, RunPlan
from dflash_ddp.target.greedy import are_greedy_by_states


def evaluate_export(job: Job, placement: Placement, plan: RunPlan, export: Published) -> None:
    """A run evaluates its own export, whatever drafter.path and evaluate.url say, unless it has a result already."""
    settings = plan.settings
    results = score_drafters(job, placement, plan, [export.path]) if export.needs_evaluation else []
    if job.rank == 0:
        job.watchdog.enter("writing the report", "slow")
        for result in results:
            announce(settings.run_dir, write_evaluation(settings, result))
        write_card_and_report(settings, plan.state)


def score_drafters(job: Job, placement: Placement, plan: RunPlan, drafters: list[Path]) -> list[Evaluation]:
    """Score drafters on the plan's suites, once the run has its export. Only rank 0 gets the results."""
    settings = plan.settings
    job.watchdog.enter("looking for the export", "patient")
    appears(settings.run_dir.export.provenance, settings.distributed.timeout_s)
    if placement.split.has_target:
        all_replicas = replace(placement.split, generators=0)
        return evaluate_together(job, all_replicas, placement.groups.replica, settings, drafters, plan.suites)
    if job.rank != 0:
        return []
    job.watchdog.enter("evaluating", "patient")
    return [result for drafter in drafters if (result := _evaluate_without_target(plan, drafter, job.device))]


def _evaluate_without_target(plan: RunPlan, export: Path, device: torch.device) -> Evaluation | None:
    """Servers can answer any prompt. Files hold only the held-out answers, which must be the target's greedy ones."""
    settings = plan.settings
    if settings.features.url is not None:
        return evaluate_by_server(settings, export, plan.suites, device)
    is_greedy = settings.evaluate.temperature == 0
    if on_held_out(settings) and is_greedy and load_facts(settings.target).residual_streams == 1:
        with open_states(settings, plan.state.spec, rank=0) as states:
            vocabulary = vocabulary_on(device, settings)
            answered = plan.corpus.held_out_conversations(settings.evaluate.prompts)
            read = partial(states_of, states, [plan.state.spec.target_layers - 1], vocabulary.head)
            if all(ids in states for ids, _ in answered) and are_greedy_by_states(read, vocabulary, answered):
                return evaluate_stored(settings, export, answered, states, vocabulary)
    command = command_line("evaluate", {"output_dir": str(settings.run_dir)})
    log.info(
        f"Stored states can evaluate only the target's greedy held-out answers. To load it and decode:\n  {command}"
    )
    return None
