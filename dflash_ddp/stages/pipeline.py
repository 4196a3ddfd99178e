"""The `train` command as a list of stages. Every rank runs the same lines, and a restart does only what is missing."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears, try_lock, write_text, writing
from dflash_ddp.core.run_dir import RunDir, refuse_foreign_files
from dflash_ddp.distributed.groups import connect_ranks, make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.stop_requests import latest_request, listening
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.evaluation.results import Evaluation, evaluation_of_export
from dflash_ddp.features.routing import Routing
from dflash_ddp.generation import regeneration
from dflash_ddp.reporting.evaluations import read_results
from dflash_ddp.reporting.metrics import read_metrics
from dflash_ddp.runs.resume import START_ANEW, fixed_settings
from dflash_ddp.stages.check import check_inputs
from dflash_ddp.stages.evaluate import evaluate_export
from dflash_ddp.stages.generate import generate_missing_answers
from dflash_ddp.stages.prepare import prepare_run
from dflash_ddp.stages.publish import publish_export
from dflash_ddp.stages.records import Checked, Placement, Published, RunPlan
from dflash_ddp.stages.synthesize import synthesize_prompts
from dflash_ddp.stages.train import train_drafter
from dflash_ddp.training.loops import AfterStep

_TO_SAVE_MEMORY = {
    "drafter": "Lower train.anchors_per_row, or data.row_tokens and data.max_length",
    "target": "Lower data.row_tokens and data.max_length, or raise target.gpus",
    "generator": regeneration.TO_SAVE_MEMORY,
    "both": "Lower train.anchors_per_row or data.row_tokens, or give the two roles a GPU each",
}


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    drafter: Path  # the export
    steps: int
    loss: float | None  # of the last step
    validation_acceptance: float | None  # after the last step
    evaluation: Evaluation | None


def train(settings: Settings, owns_process: bool = False, after_step: AfterStep | None = None) -> TrainResult:
    """Take a run from its prompts to an evaluated drafter. Rank 0 calls `after_step` with each step's number."""
    with joined(settings, owns_process) as job:
        placement, plan, export = train_to_export(job, check_inputs(job, settings), after_step)
        evaluate_export(job, placement, plan, export)
    return _result(settings.run_dir, plan.state.steps)


def train_to_export(
    job: Job, checked: Checked, after_step: AfterStep | None = None
) -> tuple[Placement, RunPlan, Published]:
    """Run all the stages between the checks and the evaluation."""
    if checked.needs_prompts:
        checked = synthesize_prompts(job, checked)
    answers = generate_missing_answers(job, checked) if checked.needs_answers else None
    plan = prepare_run(job, checked, answers)
    placement = _place(job, plan.split)
    plan = train_drafter(job, placement, plan, after_step)
    return placement, plan, publish_export(job, plan)


@contextmanager
def joined(settings: Settings, owns_process: bool) -> Iterator[Job]:
    """Meet the other ranks, and lock output_dir."""
    launch = Launch.from_environment()
    Split.choose(settings, launch.world)  # An impossible split is refused before any rank waits for the others.
    with (
        join(settings, launch, "starting", "Free its GPU", owns_process) as job,
        _owning_output_dir(job, settings.run_dir, settings.distributed.timeout_s),
    ):
        job.to_save_memory = _TO_SAVE_MEMORY["target"]  # Until it trains, a rank holds only the target.
        _require_one_command(job, settings)
        connect_ranks(job)
        yield job


def _place(job: Job, split: Split) -> Placement:
    """Give each rank its role and its process groups."""
    job.assign([split.role(rank) for rank in range(split.world)])
    job.to_save_memory = _TO_SAVE_MEMORY[job.role]
    if job.role != "generator":
        job.to_save_memory += ". Raise train.rows_per_step to keep the size of a step"
    routing = Routing(split)
    return Placement(routing, make_groups(job, split, routing.pairs()))


@contextmanager
def _owning_output_dir(job: Job, run: RunDir, patience_s: float) -> Iterator[None]:
    """Keep other jobs out of output_dir, check that every node sees it, and listen there for the `stop` command."""
    job.watchdog.enter("opening output_dir", "busy")
    with ExitStack() as held:
        if job.rank == 0:
            refuse_foreign_files(run)
            read_results(run)  # This refuses another program's evaluation.json, which the run's own would replace.
            with writing(run.path, "Fix that or choose another output_dir"):
                run.path.mkdir(parents=True, exist_ok=True)
                earlier_request = job.at_first_attempt("request", latest_request(run))
                lock = held.enter_context(run.lock.open("a"))  # The system frees it however this process ends.
            if not try_lock(lock, remedy="Choose another output_dir"):
                raise UserError(f"Another job is writing to output_dir={run}. Stop it, {START_ANEW}.")

        _require_shared_folder(job, run, patience_s)

        if job.rank == 0:
            held.enter_context(listening(job, run, earlier_request))
        yield


def _require_shared_folder(job: Job, run: RunDir, patience_s: float) -> None:
    """Rank 0 writes an empty file under a new name, and every rank must see that file."""
    name = uuid.uuid4().hex
    if job.rank == 0:
        write_text(run.marker(name), "")
    marker = run.marker(job.broadcast("output_dir", name))
    job.watchdog.enter("looking for output_dir", "patient")
    if not appears(marker, patience_s):
        raise UserError(f"output_dir={run} on node {job.launch.node} is not the first node's: share it.")
    job.gather("all ranks to see output_dir")
    if job.rank == 0:
        marker.unlink()


def _require_one_command(job: Job, settings: Settings) -> None:
    """Refuse nodes with different settings. With two different splits, making the process groups would hang."""
    own = fixed_settings(settings) | {
        "target.name": None,  # Each node may keep the target's folder where it likes.
        "target.gpus": settings.target.gpus,
        "topology.drafters": settings.topology.drafters,
        "topology.generators": settings.topology.generators,
        "topology.shard_optimizer": settings.topology.shard_optimizer,
        "validation.every": settings.validation.every,
        "compile.enabled": settings.compile.enabled,
        "features.url or features.path": settings.features.external,
    }
    first = job.gather("the settings of all ranks", own)[0]
    for name, value in own.items():
        if value != first[name]:
            raise UserError(
                f"Node {job.launch.node} has {name}={value} and the first {first[name]}: give all one command."
            )


def _result(run: RunDir, steps: int) -> TrainResult:
    lines = read_metrics(run.metrics)
    last = lines[-1] if lines else {}
    return TrainResult(
        output_dir=run.path,
        drafter=run.export.path,
        steps=steps,
        loss=last.get("loss"),
        validation_acceptance=last.get("validation_acceptance"),
        evaluation=evaluation_of_export(run),
    )
