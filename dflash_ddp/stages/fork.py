"""The command that forks a run whose fixed keys are to change. It keeps all of the run's work that still applies."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import dotted, read_config, shareable, with_later_keys
from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.files import unused_name
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.drafter.importing import architecture_of_init
from dflash_ddp.generation.journal_header import what_decides_answers
from dflash_ddp.generation.selection import answers_file
from dflash_ddp.planning.auto import FINE_TUNING
from dflash_ddp.planning.sizes import rounded_rate
from dflash_ddp.runs.checkpoints import RunState
from dflash_ddp.stages.answer_checks import only_data

# The weights fit under other values of these keys of the drafter.
_KEEP_WEIGHTS = ("drafter.block_size", "drafter.yarn_factor", "drafter.yarn_length", "drafter.init", "drafter.path")
# Other values of these keys ask for other answers, as do those of `what_decides_answers`.
_DECIDE_ANSWERS = (
    "target.name",
    "data.path",
    "data.subset",
    "data.split",
    "data.columns",
    "data.synthesize",
    "data.thinking",
    "data.template_kwargs",
    "data.max_pixels",
    "regenerate.out",
)
_DECIDE_SEGMENTS = ("data.holdout", "data.weights", "train.gpu_hours", "seed")


def how_to_fork(settings: Settings, checkpoint: CheckpointDir, saved: RunState) -> str:
    """Return a sentence and the command, for the end of a refusal. `settings` has the user's new values."""
    run = settings.run_dir
    if not (sections := read_config(run)):
        return ""
    stored = with_later_keys(dotted(sections))
    now = dotted(shareable(settings))
    changes = {name: value for name, value in now.items() if value != stored.get(name, value)}
    if "train.lr" in changes:  # A rate that is given is the peak, however long the run is.
        changes.setdefault("train.lr_steps", None)
    keeping = {
        "the answers": _keeping_answers(settings, saved, changes, stored),
        "the weights": _keeping_weights(settings, checkpoint, changes),
    }
    values = {"regenerate.out": None, "drafter.init": None} | keeping["the answers"] | keeping["the weights"] | changes
    values = {name: value for name, value in values.items() if value != stored[name]}
    values["output_dir"] = str(unused_name(run.path.absolute().with_name(f"{run.path.absolute().name}-fork")))
    kept = " and ".join(what for what, its_values in keeping.items() if its_values)
    keeps = f", which keeps {kept}" if kept else ""
    return f" This command starts such a run{keeps}:\n  {command_line('train', values, run.path.absolute())}"


def _keeping_answers(
    settings: Settings, saved: RunState, changed: Collection[str], stored: dict[str, Any]
) -> dict[str, Any]:
    may_want_more = "data.limit" in changed and stored["data.limit"] is not None
    deciding = [*_DECIDE_ANSWERS, *what_decides_answers(settings, share=0.0)]
    if not saved.generated or may_want_more or any(name in changed for name in deciding):
        return {}
    answers = str(answers_file(settings))
    if not saved.lacks_segments and not settings.data.weights:
        return only_data(answers) | {"regenerate.share": None, "regenerate.in_train": None}
    if "data.limit" in changed or (saved.lacks_segments and any(name in changed for name in _DECIDE_SEGMENTS)):
        return {}
    return {"regenerate.out": answers}  # The new run goes on with that file.


def _keeping_weights(settings: Settings, checkpoint: CheckpointDir, changed: Collection[str]) -> dict[str, Any]:
    if "target.name" in changed or any(name.startswith("drafter.") and name not in _KEEP_WEIGHTS for name in changed):
        return {}
    # A key that the run left unset must now be given as the weights have it.
    drafter = replace(settings.drafter, init=str(checkpoint))
    values = {"drafter.init": drafter.init, **architecture_of_init(drafter, (), load_facts(settings.target))}
    train = settings.train
    if train.feature_loss:  # Its readouts are not passed on.
        values["train.feature_loss"] = 0
    if train.lr_steps and not settings.drafter.init:  # recipe=auto chose that rate for a new drafter.
        values["train.lr"] = rounded_rate(FINE_TUNING * train.lr)
    return values
