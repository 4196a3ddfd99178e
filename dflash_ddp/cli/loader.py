"""Loading a command's settings, by stacking the layers that apply to it. docs/settings.md describes them for users.

From the lowest up, the layers are the recipe or the saved run, a drafter's own values, and what the user gave. Modules
that import torch are imported late, so that a command which needs none of them stays quick.
"""

import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.composer import NO_RECIPE, Composer, Given
from dflash_ddp.cli.layers import Layer, merge
from dflash_ddp.cli.sweeps import sharing_answers, subfolder_name
from dflash_ddp.config import DEFAULTS, Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import DEFAULT_TARGET
from dflash_ddp.config.stored import read_config, with_later_keys
from dflash_ddp.core.command_lines import escaped, overrides, without_credentials
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import load_config, load_facts
from dflash_ddp.core.run_dir import ExportDir, RunDir

# These keys say what a single command works on, so a later command does not take them from the saved run.
NEVER_INHERITED = (
    "output_dir",
    "drafter.path",
    "topology.generators",
    "evaluate.name",
    "evaluate.url",
    "evaluate.variant",
    "evaluate.baseline_url",
)
# A run of launch/vllm.sh saves the sockets of its own servers as features.url, and those servers end with the job.
_OWN_SERVER_SOCKET = re.compile(r"/dflash-\w+/vllm\.sock")


@dataclass(frozen=True)
class Loaded:
    """The settings of one run, and the notes on their origin that start-up prints."""

    settings: Settings
    notes: list[str]


def load_runs(composer: Composer, reads: Reads) -> list[Loaded]:
    """Load and check the settings of every run. Runs of a sweep that would share a folder get one each inside it."""
    runs = composer.runs()
    asked = [_preliminary_settings(composer, given, reads)[0] for given in runs if given.swept]
    folders = [settings.run_dir for settings in asked]
    if len(set(folders)) == len(folders):
        loaded = [_load(composer, given, reads) for given in runs]
    else:
        loaded = [
            _load_into_subfolder(composer, each, reads, shared) for each, shared in zip(runs, folders, strict=True)
        ]
    if not (reads.answers and asked):
        return loaded
    sharing = sharing_answers([each.settings for each in loaded], asked)
    return [replace(each, settings=settings) for each, settings in zip(loaded, sharing, strict=True)]


def _load(composer: Composer, given: Given, reads: Reads) -> Loaded:
    preliminary, exported = _preliminary_settings(composer, given, reads)
    run = preliminary.run_dir
    notes = given.notes()
    own = [given.layer, Layer("the run", {"output_dir": escaped(str(run))})]
    above = [*exported, *own]
    saved = _saved_layer(run, reads) if preliminary.output_dir or reads.unnamed_run else None
    with given.resolving():
        if saved and (run.saved_checkpoints() or run.export.path.is_dir()):
            # The saved run replaces the recipe entirely, so that a later release's recipe cannot change the run.
            other_recipe = _other_recipe_layers(composer, given, saved, above)
            below = [saved, *other_recipe]
            notes += _inheritance_notes(composer, given, saved, [*other_recipe, *above])
        else:
            below = _new_run_layers(composer, given, reads, preliminary, above)
            if reads.init and saved:
                notes += _unused_start_notes(saved, merge(*below, *above))
        settings = merge(*below, *above)
        if exported and (taken := _differences(settings, merge(*below, *own))):
            notes.append(f"Taken from {exported[0].origin}: {_as_arguments(taken)}")
    settings.check()
    return Loaded(settings, notes)


def _preliminary_settings(composer: Composer, given: Given, reads: Reads) -> tuple[Settings, list[Layer]]:
    """Return settings that suffice to know the target and the run's folder, and the export's layer if it applies."""
    recipe = composer.recipe(DEFAULTS["recipe"] if given.recipe is None else given.recipe)
    with given.resolving():
        settings = merge(recipe, given.layer)
        exported = _export_layers(settings, given.layer.values) if reads.export else []
        if reads.init and not exported:
            exported = _target_of_init(settings, given.layer.values)
        return merge(recipe, *exported, given.layer), exported


def _names_target(settings: Settings, given_keys: Collection[str]) -> bool:
    return "target.name" in given_keys or settings.target.name != DEFAULT_TARGET


# The layers of a new run


def _new_run_layers(
    composer: Composer, given: Given, reads: Reads, preliminary: Settings, above: list[Layer]
) -> list[Layer]:
    """Return the layers under `above`: the choices of recipe=auto, the recipe, and the architecture of drafter.init."""
    recipe = composer.recipe(_recipe_name(preliminary, given, reads))
    init = []
    if reads.init and preliminary.drafter.init:
        init = [_init_layer(merge(recipe, *above), given.layer)]
    own_prompts = []
    if preliminary.train.budget and preliminary.data.path is None:
        own_prompts = [Layer("the budget", {"data.synthesize": "auto"})]
    return [*own_prompts, *_auto_layers([], recipe, [*init, *above]), recipe, *init]


def _recipe_name(settings: Settings, given: Given, reads: Reads) -> str:
    if given.recipe is not None:
        return given.recipe
    if _names_target(settings, given.layer.values):
        return DEFAULTS["recipe"]
    if settings.data.path is None:
        return "demo"
    if settings.regenerate.url is not None and not reads.init:
        return NO_RECIPE  # A server writes the answers, so there is no target for recipe=auto to look up.
    return DEFAULTS["recipe"]


def _init_layer(settings: Settings, given: Layer) -> Layer:
    from dflash_ddp.drafter.importing import architecture_of_init

    return Layer("drafter.init", architecture_of_init(settings.drafter, given.values, load_facts(settings.target)))


def _auto_layers(below: list[Layer], recipe: Layer, above: list[Layer]) -> list[Layer]:
    """Return the choices of recipe=auto, which lie between `below` and the recipe, if the recipe asks for them."""
    if not recipe.derived:
        return []
    from dflash_ddp.core.devices import first_gpu
    from dflash_ddp.planning.auto import auto_values

    settings = merge(*below, recipe, *above)
    stated = {name for layer in (recipe, *above) for name in layer.values}
    load_facts(settings.target)  # This refuses a model that cannot be a target, and says why.
    gpu = None if settings.device == "cpu" else first_gpu()
    return [Layer("recipe auto", auto_values(settings, stated, load_config(settings.target), gpu, _world_size()))]


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


# The layers of a saved run


def _saved_layer(run: RunDir, reads: Reads) -> Layer | None:
    sections = read_config(run)
    if not sections:
        return None
    values = with_later_keys(Layer.of_sections(str(run.config), sections).values)
    dropped = set(NEVER_INHERITED)
    drafters = values.get("topology.drafters")
    if isinstance(drafters, int) and drafters >= _world_size():
        dropped.add("topology.drafters")  # That split belonged to a launch with more ranks.
    only_evaluates = reads.export and not reads.init
    if only_evaluates or _OWN_SERVER_SOCKET.search(str(values.get("features.url"))):
        dropped.add("features.url")  # Those servers were there for the training, and may be gone.
    return Layer(str(run.config), {name: value for name, value in values.items() if name not in dropped})


def _other_recipe_layers(composer: Composer, given: Given, saved: Layer, above: list[Layer]) -> list[Layer]:
    """Return the layers of a recipe that the user names in place of the saved run's. They lie over the saved run."""
    if given.recipe is None or given.recipe == saved.values.get("recipe"):
        return []
    recipe = composer.recipe(given.recipe)
    return [*_auto_layers([saved], recipe, above), recipe]


def _inheritance_notes(composer: Composer, given: Given, saved: Layer, above: list[Layer]) -> list[str]:
    """List the saved run's recipe, and the inherited values that this recipe would not give by itself."""
    settings = merge(saved, *above)
    try:
        recipe = [composer.recipe(settings.recipe)]
    except UserError:  # The recipe's file may be gone. It only serves to shorten this list.
        recipe = []
    inherited = _differences(settings, merge(*recipe, *above))
    if not given.recipe:
        inherited["recipe"] = settings.recipe
    return [f"Inherited from {saved.origin}: {_as_arguments(inherited)}"] if inherited else []


def _unused_start_notes(saved: Layer, settings: Settings) -> list[str]:
    """List the values of an earlier start that no longer apply, because that start saved no checkpoint."""
    unused = _differences(merge(saved), settings)
    chosen_again = [*settings.train.fit_to_data, "train.fit_to_data", "target.revision"]
    if settings.train.lr_steps and saved.values["train.lr_steps"]:
        chosen_again.append("train.lr")  # recipe=auto chose the rate in both starts.
    for name in (*NEVER_INHERITED, *chosen_again):
        unused.pop(name, None)
    if not unused:
        return []
    listed = _as_arguments(unused)
    return [f"{saved.origin} is from a start that saved no checkpoint, so these values are not used: {listed}"]


def _differences(settings: Settings, other: Settings) -> dict[str, Any]:
    """Return the values of `settings` that differ from those of `other`, by dotted key."""
    others = {name: value for name, value, _ in walk(other)}
    return {name: value for name, value, _ in walk(settings) if value != others[name]}


def _as_arguments(values: dict[str, Any]) -> str:
    shown = {name: without_credentials(value) if name.endswith("url") else value for name, value in values.items()}
    return shlex.join(overrides(shown))


# The layer of an exported drafter


def _export_layers(settings: Settings, given_keys: Collection[str]) -> list[Layer]:
    """Return the target and the chat template's variables that a drafter is to be evaluated with.

    They are those of the run in output_dir, so that all results in that folder can be compared. Without a run, they
    are those that the drafter in drafter.path was trained for.
    """
    run = settings.run_dir
    drafter = settings.drafter.path
    target_is_named = _names_target(settings, given_keys)
    if settings.output_dir or not drafter:
        if run.export.provenance.is_file():
            return _provenance_layers(run.export, target_is_named)
        if drafter and run.saved_checkpoints():
            return _unfinished_run_layers(run)
    if not drafter:
        return []
    from dflash_ddp.drafter.importing import locate

    return _provenance_layers(locate(drafter, weights=False), target_is_named)


def _target_of_init(settings: Settings, given_keys: Collection[str]) -> list[Layer]:
    """A new run that names no target gets the one that drafter.init was trained for, with its template's variables."""
    resumes = settings.output_dir and settings.run_dir.saved_checkpoints()
    if not settings.drafter.init or resumes or _names_target(settings, given_keys):
        return []
    from dflash_ddp.drafter.importing import checkpoint_of, locate

    if checkpoint := checkpoint_of(settings.drafter.init):
        fixed = read_json(checkpoint.state).get("settings", {})
        names = ("target.name", "target.revision", "data.thinking", "data.template_kwargs")
        return [Layer(str(checkpoint), escaped({name: fixed[name] for name in names if name in fixed}))]
    return _provenance_layers(locate(settings.drafter.init, weights=False), target_is_named=False)


def _provenance_layers(export: ExportDir, target_is_named: bool) -> list[Layer]:
    from dflash_ddp.drafter.exporting import read_provenance

    try:
        provenance = read_provenance(export)
    except Damaged:  # The train command writes a damaged export again, and the evaluate command refuses it.
        return []
    if not provenance:
        return []
    values: dict[str, Any] = {"data.thinking": provenance.thinking, "data.template_kwargs": provenance.template_kwargs}
    if provenance.on_hub:
        values["target.name"] = provenance.target
        values["target.revision"] = provenance.revision
    elif folder := _target_folder(export, provenance.target):
        values["target.name"] = folder
    elif not target_is_named:
        raise UserError(
            f"The drafter in {export} was trained for a model in a folder named {provenance.target}, and an export "
            "does not say where that folder is. Give it as target.name, or give the run that made the drafter as "
            "output_dir."
        )
    known = {name: value for name, value in values.items() if value not in (None, {})}
    return [Layer(str(export.provenance), escaped(known))]


def _unfinished_run_layers(run: RunDir) -> list[Layer]:
    """Return where the target of a run without an export lies. The run's saved settings supply everything else."""
    from dflash_ddp.reporting.trained_for import target_places

    for folder in target_places(run):
        if os.path.isdir(folder):
            return [Layer(str(run.checkpoints), escaped({"target.name": folder}))]
    return []


def _target_folder(export: ExportDir, name: str) -> str | None:
    """Find the folder of an export's local target, from the records of the run around the export."""
    from dflash_ddp.reporting.trained_for import target_places

    candidates = [name] if os.path.dirname(name) else []  # An export of format 1 recorded the whole path.
    for path in (export.path.absolute(), export.path.resolve()):  # A link may lead into the run, or out of it.
        run = RunDir(path.parent)
        if ExportDir(path) in (run.export, run.previous_export):
            candidates += target_places(run)
    for folder in candidates:
        if os.path.isdir(folder):
            return folder
    return candidates[0] if candidates else None


# The folders of a sweep


def _load_into_subfolder(composer: Composer, given: Given, reads: Reads, shared: RunDir) -> Loaded:
    subfolder = str(shared.path / subfolder_name(given.swept))
    if not reads.export:
        layer = replace(given.layer, values={**given.layer.values, "output_dir": escaped(subfolder)})
        return _load(composer, replace(given, layer=layer), reads)
    # A sweep of evaluations takes its settings and its drafter from the shared folder. Only the results go apart.
    loaded = _load(composer, given, reads)
    drafter = replace(loaded.settings.drafter, path=loaded.settings.drafter.path or str(shared.export))
    return Loaded(replace(loaded.settings, output_dir=subfolder, drafter=drafter), loaded.notes)
