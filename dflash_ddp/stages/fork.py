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
from dflash_ddp.generation.selection import answers_file
from dflash_ddp.planning.auto import FINE_TUNING
from dflash_ddp.planning.sizes import rounded_rate
from dflash_ddp.runs.checkpoints import RunState
from dflash_ddp.stages.answer_checks import only_data

# The weights fit under other values of these keys of the drafter.
_KEEP_WEIGHTS = ("drafter.block_size", "drafter.yarn_factor", "drafter.yarn_length", "drafter.init", "drafter.path")
# Other values of these keys ask for other answers.
_DECIDE_ANSWERS = (
    "target.name",
    "data.path",
    "data.synthesize",
    "data.thinking",
    "data.template_kwargs",
    "data.max_pixels",
    "regenerate.out",
    "regenerate.share",
    "regenerate.max_new_tokens",
    "regenerate.temperature",
    "regenerate.top_p",
    "regenerate.top_k",
)
_DECIDE_SEGMENTS = ("data.limit", "data.holdout", "data.weights", "train.gpu_hours", "seed")


def how_to_fork(settings: Settings, checkpoint: CheckpointDir, saved: RunState) -> str:
    """Return a sentence and the command, for the end of a refusal. `settings` has the user's new values."""
    run = settings.run_dir
    if not (sections := read_config(run)):
        return ""
    stored = with_later_keys(dotted(sections))
    values = {name: value for name, value in dotted(shareable(settings)).items() if value != stored.get(name, value)}
    kept = []
    of_answers = _keeping_answers(settings, saved, values)
    if of_answers:
        kept.append("the answers")
    of_weights = _keeping_weights(settings, checkpoint, values)
    if of_weights:
        kept.append("the weights")
    elif settings.drafter.init:
        of_weights = {"drafter.init": None}
    if not of_answers and settings.regenerate.out:
        of_answers = {"regenerate.out": None}
    values = (
        of_answers | of_weights | values | {"output_dir": str(unused_name(run.path.with_name(f"{run.path.name}-fork")))}
    )
    command = command_line("train", values, config_path=run.path.absolute())
    keeps = f", which keeps {' and '.join(kept)}" if kept else ""
    return f" This command starts such a run{keeps}:\n  {command}"


def _keeping_answers(settings: Settings, saved: RunState, changed: Collection[str]) -> dict[str, Any]:
    if not saved.generated or any(name in changed for name in _DECIDE_ANSWERS):
        return {}
    answers = str(answers_file(settings))
    if not saved.lacks_segments and not settings.data.weights:
        return only_data(answers) | {"regenerate.out": None, "regenerate.share": None, "regenerate.in_train": None}
    if saved.lacks_segments and any(name in changed for name in _DECIDE_SEGMENTS):
        return {}
    return {"regenerate.out": answers}  # The new run goes on with that file.


def _keeping_weights(settings: Settings, checkpoint: CheckpointDir, changed: Collection[str]) -> dict[str, Any]:
    if "target.name" in changed or any(name.startswith("drafter.") and name not in _KEEP_WEIGHTS for name in changed):
        return {}
    values: dict[str, Any] = {"drafter.init": str(checkpoint)}
    # A key that the run left unset must now be given as the weights have it.
    architecture = architecture_of_init(
        replace(settings.drafter, init=str(checkpoint)), (), load_facts(settings.target)
    )
    now = dotted(shareable(settings))
    values |= {name: value for name, value in architecture.items() if value != now[name]}
    train = settings.train
    if train.feature_loss:  # Its readouts are not passed on.
        values["train.feature_loss"] = 0
    if train.lr_steps and not settings.drafter.init:  # recipe=auto chose that rate for a new drafter.
        values["train.lr"] = rounded_rate(FINE_TUNING * train.lr)
    return values
