"""From a checkpoint to the folder that engines load, as a stage of `train` and as the `export` command."""

import filecmp
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from dflash_ddp.config import Settings
from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import unused_name
from dflash_ddp.core.run_dir import CheckpointDir, ExportDir, RunDir, refuse_foreign_files
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.exporting import (
    Provenance,
    as_served,
    is_intact,
    read_provenance,
    write_export,
    write_provenance,
)
from dflash_ddp.evaluation.results import evaluation_of_export, make_latest
from dflash_ddp.reporting.advice import say_how_to_serve
from dflash_ddp.reporting.evaluations import read_result, read_results
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.reporting.trained_for import upgrade_exports, with_target
from dflash_ddp.runs.checkpoints import RunState, newest_intact, read_state
from dflash_ddp.stages.records import Published, RunPlan


def publish_export(job: Job, plan: RunPlan) -> Published:
    """Rank 0 exports the last checkpoint, and tells all ranks whether that export still needs its evaluation."""
    run = plan.settings.run_dir
    needs_evaluation = None
    if job.rank == 0:
        job.watchdog.enter("exporting", "slow")
        _ensure_export(run, plan.state, trained=bool(plan.steps))
        kept = evaluation_of_export(run)
        if kept and read_result(run.evaluation).get("inputs") != kept.inputs:
            make_latest(run, kept)
        needs_evaluation = bool(plan.suites) and kept is None
    return Published(run.export.path, job.broadcast("the export", needs_evaluation))


def export(settings: Settings) -> None:
    """The `export` command."""
    run = settings.run_dir
    checkpoint, state = _find_checkpoint(run, settings.export.checkpoint)
    refuse_foreign_files(run, run.report)
    read_results(run)  # This refuses another program's evaluation.json, which would be set aside with the export.
    export_checkpoint(run, checkpoint, state)
    write_card_and_report(settings, state)


def _find_checkpoint(run: RunDir, asked: str | None) -> tuple[CheckpointDir, RunState]:
    """`asked` is a step, a folder's name or path, "best", or None for the newest intact checkpoint."""
    newest = newest_intact(run, to_resume=False) if asked in (None, "best") else None
    if newest:
        if asked is None:
            return newest
        asked = str(newest[1].best_step or asked)
    if asked is not None:
        for folder in (run.checkpoint(asked).path, run.checkpoints / asked, Path(asked).expanduser()):
            if folder.is_dir():
                return CheckpointDir(folder), read_state(CheckpointDir(folder))
    wanted = "an intact checkpoint" if asked is None else f"export.checkpoint={asked}"
    held = ", ".join(checkpoint.path.name for checkpoint in run.saved_checkpoints()) or "none"
    raise UserError(f"Cannot find {wanted} in {run.checkpoints} (it holds: {held}); check output_dir.")


def _ensure_export(run: RunDir, state: RunState, trained: bool) -> None:
    """Export the last step, unless the user has since exported another one. A damaged export is written again."""
    upgrade_exports(run)
    existing = None
    with suppress(Damaged):
        existing = read_provenance(run.export)
    if trained or not existing or existing.corpus != state.corpus or (existing.run_step or state.step) < state.step:
        export_checkpoint(run, run.checkpoint(state.step), state)
        return
    if not is_intact(run.export):
        checkpoint = run.checkpoint(existing.step)
        if not checkpoint.path.is_dir():
            checkpoint = run.checkpoint(state.step)
        export_checkpoint(run, checkpoint, replace(state, step=read_state(checkpoint).step))
        return
    current = with_target(existing, state.settings["target.name"], state.target)
    if current != existing:  # The same target has moved.
        write_provenance(run.export, current)
    if existing.step != state.step:
        command = command_line("export", {"output_dir": str(run)})
        log.info(f"{run.export} holds step {existing.step}, and is kept. To export step {state.step}:\n  {command}")


def write_card_and_report(settings: Settings, state: RunState) -> None:
    """Write the model card and the report, and say how to serve the export."""
    run = settings.run_dir
    exported = read_provenance(run.export)
    assert exported
    write_card(settings)
    if run.summary.exists():
        log.info(f"Wrote {write_report(settings, [])}")
    if state.best_step not in (0, exported.step):
        command = command_line("export", {"output_dir": str(run), "export.checkpoint": "best"})
        log.info(f"Step {state.best_step} did better on held-out data. To export that one:\n  {command}")
    say_how_to_serve(settings)


def _provenance(run: RunDir, state: RunState) -> Provenance:
    made = Provenance(
        target=state.settings["target.name"],
        revision=state.settings["target.revision"],
        thinking=state.settings["data.thinking"],
        template_kwargs=state.settings["data.template_kwargs"],
        step=state.step,
        corpus=state.corpus,
        run_step=max((each.step for each in run.saved_checkpoints()), default=state.step),
    )
    return with_target(made, made.target, state.target)


def export_checkpoint(run: RunDir, checkpoint: CheckpointDir, state: RunState) -> None:
    upgrade_exports(run)
    spec, weights = as_served(state.spec, load_file(checkpoint.weights))
    write_export(run.export, spec, weights, _provenance(run, state), lambda new: _set_aside(run, new))
    log.info(f"Exported step {state.step} to {run.export}.")


def _set_aside(run: RunDir, new: ExportDir) -> None:
    """Move the export that `new` is about to replace out of its way, together with its evaluation."""
    old = run.export
    files = [file for file in (old.provenance, old.config, old.weights) if file.exists()]
    if not files:
        return
    if not is_intact(old):
        aside = unused_name(old.path.with_suffix(".damaged"))
        fate = "is damaged or incomplete"
    elif filecmp.cmp(old.config, new.config, shallow=False) and filecmp.cmp(old.weights, new.weights, shallow=False):
        return
    else:
        aside = _room_for_previous(run)
        fate = "is replaced"
    if run.evaluation.exists():
        files.insert(0, run.evaluation)
    aside.mkdir()
    for file in files:
        file.rename(aside / file.name)
    log.warning(f"The export in {old} {fate}. It is kept in {aside}, with any evaluation of it.")


def _room_for_previous(run: RunDir) -> Path:
    """Return a free name for the replaced export. The one before it is removed, unless the user has added to it."""
    previous = run.previous_export
    ours = {previous.weights, previous.config, previous.provenance, RunDir(previous.path).evaluation}
    is_plain_folder = previous.path.is_dir() and not previous.path.is_symlink()
    if is_plain_folder and set(previous.path.iterdir()) <= ours and is_intact(previous):
        log.warning(f"Removing {previous}: only the export that was replaced last is kept.")
        for file in ours:
            file.unlink(missing_ok=True)
        previous.path.rmdir()
    return unused_name(previous.path)
