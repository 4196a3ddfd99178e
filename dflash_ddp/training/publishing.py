"""From a checkpoint to the export. An export that is replaced is set aside, with its evaluation."""

import filecmp
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import unused_name
from dflash_ddp.core.overrides import command_line
from dflash_ddp.core.ownership import refuse_foreign_files
from dflash_ddp.core.run_dir import CheckpointDir, ExportDir, RunDir
from dflash_ddp.drafter.exporting import Provenance, is_intact, read_provenance, write_export, write_provenance
from dflash_ddp.drafter.serving_config import as_served
from dflash_ddp.reporting.evaluations import read_results
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.instructions import say_how_to_serve
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.reporting.trained_for import upgrade_exports, with_target
from dflash_ddp.training.checkpoints import newest_intact, read_state
from dflash_ddp.training.run_state import RunState


def export(settings: Settings) -> None:
    """The `export` command."""
    run, asked = settings.run_dir, settings.export.checkpoint
    found = newest_intact(run, to_resume=False) if asked in (None, "best") else None
    if found and asked == "best":
        asked = str(found[1].best_step or asked)
    if asked is not None:
        folders = (run.checkpoint(asked).path, run.checkpoints / asked, Path(asked).expanduser())
        found = next(((each, read_state(each)) for each in map(CheckpointDir, folders) if each.path.is_dir()), None)
    if found is None:
        wanted = "an intact checkpoint" if asked is None else f"export.checkpoint={asked}"
        held = ", ".join(each.path.name for each in run.saved_checkpoints()) or "none"
        raise UserError(f"Cannot find {wanted} in {run.checkpoints} (it holds: {held}); check output_dir.")
    refuse_foreign_files(run, run.report)
    read_results(run)  # It refuses another program's evaluation.json, which would be set aside with the export.
    _publish(run, *found)
    conclude(settings, found[1])


def ensure_export(run: RunDir, state: RunState, trained: bool) -> None:
    """At the end of training. A step that the user chose since then stays, and is written again if it is damaged."""
    upgrade_exports(run)
    made = None
    with suppress(Damaged):
        made = read_provenance(run.export)
    if trained or not made or made.corpus != state.corpus or (made.run_step or state.step) < state.step:
        _publish(run, run.checkpoint(state.step), state)
    elif not is_intact(run.export):
        step = made.step if run.checkpoint(made.step).path.is_dir() else state.step
        _publish(run, run.checkpoint(step), replace(state, step=read_state(run.checkpoint(step)).step))
    else:
        now = with_target(made, state.settings["target.name"], state.target)
        if now != made:  # The same target has moved.
            write_provenance(run.export, now)
        if made.step != state.step:
            last = command_line("export", {"output_dir": str(run)})
            log.info(f"{run.export} holds step {made.step}, and is kept. To export step {state.step}:\n  {last}")


def conclude(settings: Settings, state: RunState) -> None:
    """Write the model card and the report, and say how to serve the export."""
    run, made = settings.run_dir, read_provenance(settings.run_dir.export)
    assert made
    write_card(settings)
    if run.summary.exists():
        log.info(f"Wrote {write_report(settings, [])}")
    if state.best_step not in (0, made.step):
        best = command_line("export", {"output_dir": str(run), "export.checkpoint": "best"})
        log.info(f"Step {state.best_step} did better on held-out data. To export that one:\n  {best}")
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


def _publish(run: RunDir, checkpoint: CheckpointDir, state: RunState) -> None:
    upgrade_exports(run)
    spec, weights = as_served(state.spec, load_file(checkpoint.weights))
    write_export(run.export, spec, weights, _provenance(run, state), lambda new: _set_aside(run, new))
    log.info(f"Exported step {state.step} to {run.export}.")


def _set_aside(run: RunDir, new: ExportDir) -> None:
    old = run.export
    files = [file for file in (old.provenance, old.config, old.weights) if file.exists()]
    if not files:
        return
    if not is_intact(old):
        aside, what = unused_name(old.path.with_suffix(".damaged")), "is damaged or incomplete"
    elif all(filecmp.cmp(*pair, shallow=False) for pair in [(old.config, new.config), (old.weights, new.weights)]):
        return
    else:
        aside, what = _room_for_previous(run), "is replaced"
    aside.mkdir()
    for file in [run.evaluation, *files] if run.evaluation.exists() else files:
        file.rename(aside / file.name)
    log.warning(f"The export in {old} {what}. It is kept in {aside}, with any evaluation of it.")


def _room_for_previous(run: RunDir) -> Path:
    """A folder that does not exist yet. The one from last time is removed, unless the user has put anything in it."""
    previous = run.previous_export
    ours = {previous.weights, previous.config, previous.provenance, RunDir(previous.path).evaluation}
    is_plain_folder = previous.path.is_dir() and not previous.path.is_symlink()
    if is_plain_folder and set(previous.path.iterdir()) <= ours and is_intact(previous):
        log.warning(f"Removing {previous}: only the export that was replaced last is kept.")
        for file in ours:
            file.unlink(missing_ok=True)
        previous.path.rmdir()
    return unused_name(previous.path)
