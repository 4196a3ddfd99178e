"""From a checkpoint to the export."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from dflash_ddp.console import log
from dflash_ddp.drafter.exporting import write_export
from dflash_ddp.files import writing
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
