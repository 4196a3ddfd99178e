"""From a checkpoint to the export, and what goes with it."""

import shlex
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.drafter.exporting import write_export
from dflash_ddp.files import writing
from dflash_ddp.monitor.report import write_report
from dflash_ddp.monitor.serving import serving_commands, write_card
from dflash_ddp.pipeline.checkpoints import WEIGHTS, RunState


def provenance(state: RunState) -> dict[str, Any]:
    return {
        "target": state.settings["target.name"],
        "revision": state.settings["target.revision"],
        "thinking": state.settings["data.thinking"],
        "template_kwargs": state.settings["data.template_kwargs"],
        "step": state.step,
        "corpus": state.corpus,
    }


def publish(run_dir: Path, checkpoint: Path, state: RunState) -> None:
    with writing(run_dir):
        (run_dir / "evaluation.json").unlink(missing_ok=True)  # It describes the export that is being replaced.
    write_export(run_dir / "drafter", state.spec, load_file(checkpoint / WEIGHTS), provenance(state))
    log.info(f"Exported step {state.step} to {run_dir / 'drafter'}.")


def conclude(settings: Settings, state: RunState) -> None:
    """Write the model card and the report, and say how to serve the export."""
    folder = settings.run_dir
    write_card(settings)
    if (folder / "summary.json").exists():
        log.info(f"Wrote {write_report(folder, [])}")
    if state.best_step not in (0, state.step):
        best = ["python", "-m", "dflash_ddp.export", f"output_dir={folder}", "export.checkpoint=best"]
        log.info(f"Step {state.best_step} did better on held-out data. To export that one:\n  {shlex.join(best)}")
    export = (folder / "drafter").resolve()
    for engine, command in serving_commands(export, state.settings["target.name"], str(export)).items():
        log.info(f"Serve it with {engine}:\n  {command}")
