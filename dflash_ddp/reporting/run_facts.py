"""What a run's folder says of the run, for the commands that read its results and do not resume it."""

from contextlib import suppress
from typing import Any

from dflash_ddp.core.errors import Damaged
from dflash_ddp.core.files import read_json
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.target.identity import TargetIdentity


def newest_state(run: RunDir) -> dict[str, Any]:
    """The newest state.json that can be read. Empty where the folder has no checkpoint."""
    for checkpoint in reversed(run.saved_checkpoints()):
        with suppress(Damaged):
            if state := read_json(checkpoint.state):
                return state
    return {}


def recorded_target(run: RunDir) -> TargetIdentity | None:
    """None without a checkpoint, and for one of format 1."""
    target = newest_state(run).get("target")
    return TargetIdentity(**target) if target else None
