"""The end of a run: its export, the evaluation of that export, and the result."""

from dataclasses import dataclass
from pathlib import Path

from dflash_ddp.core.files import appears
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.evaluation.announcing import announce
from dflash_ddp.evaluation.results import Evaluation, evaluation_of_export, make_latest, write_evaluation
from dflash_ddp.evaluation.together import evaluate_together
from dflash_ddp.reporting.evaluations import read_result
from dflash_ddp.reporting.metrics import read_metrics
from dflash_ddp.training.publishing import conclude, ensure_export
from dflash_ddp.training.roles import Run
from dflash_ddp.training.without_target import evaluate_without_target


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    drafter: Path  # the export
    steps: int
    loss: float | None  # of the last step
    validation_acceptance: float | None  # after the last step
    evaluation: Evaluation | None


def export_and_evaluate(run: Run, trained: bool) -> None:
    """A run evaluates its own export, whatever drafter.path and evaluate.url say, unless it has a result already."""
    job, settings, plan, folder = run.job, run.settings, run.plan, run.settings.run_dir
    if job.rank == 0:
        job.watchdog.enter("exporting", "slow")
        ensure_export(folder, plan.state, trained)
        kept = evaluation_of_export(folder)
        if kept and read_result(folder.evaluation).get("inputs") != kept.inputs:
            make_latest(folder, kept)
        job.post("the export", bool(plan.suites) and kept is None)
    (to_evaluate,) = job.read("the export", [0])
    found = None
    if to_evaluate:
        job.watchdog.enter("looking for the export", "patient")
        appears(folder.export.provenance, settings.distributed.timeout_s)
    if to_evaluate and run.routing.split.has_target:
        found = evaluate_together(job, run.routing.split, run.groups.replica, settings, folder.export.path, plan.suites)
    elif to_evaluate and job.rank == 0:
        job.watchdog.enter("evaluating", "patient")
        found = evaluate_without_target(settings, plan, job.device)
    if job.rank == 0:
        job.watchdog.enter("writing the report", "slow")
        if found:
            announce(folder, write_evaluation(settings, found))
        conclude(settings, plan.state)


def result_of(folder: RunDir, steps: int) -> TrainResult:
    last = (read_metrics(folder.metrics) or [{}])[-1]
    loss, acceptance = last.get("loss"), last.get("validation_acceptance")
    return TrainResult(folder.path, folder.export.path, steps, loss, acceptance, evaluation_of_export(folder))
