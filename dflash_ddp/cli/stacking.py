"""Which layers a command's settings have: the recipe or the saved run, a drafter's own values, and what was given."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.compose import NO_RECIPE, Composer, Given
from dflash_ddp.cli.export_layer import export_layers
from dflash_ddp.cli.layers import DEFAULTS, Layer, merge
from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.saving import read_config
from dflash_ddp.config.stored import with_later_keys
from dflash_ddp.config.target_keys import DEFAULT_TARGET
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.overrides import escaped, overrides, without_credentials
from dflash_ddp.core.pretrained import load_config, load_facts
from dflash_ddp.core.redaction import redacted
from dflash_ddp.core.run_dir import RunDir

# They say what one command is to work on.
NEVER_INHERITED = (
    *("output_dir", "drafter.path"),
    *("evaluate.name", "evaluate.url", "evaluate.variant", "evaluate.baseline_url"),
)
_OF_OUR_OWN_SERVER = re.compile(r"/dflash-\w+/vllm\.sock")  # as engines/vllm_process.py names its socket


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    notes: list[str]  # for start-up to say


def load_runs(composer: Composer, reads: Reads) -> list[Loaded]:
    """Runs of a sweep that would share a folder get one each inside it."""
    runs = composer.runs()
    folders = [_first_look(composer, given, reads)[0].run_dir for given in runs if given.swept]
    if len(set(folders)) == len(folders):
        return [_load(composer, given, reads) for given in runs]
    loaded = []
    for given, shared in zip(runs, folders, strict=True):
        own = str(shared.path / _folder_name(given.swept))
        if reads.export:  # All evaluate the one drafter in the shared folder.
            found = _load(composer, given, reads)
            drafter = replace(found.settings.drafter, path=found.settings.drafter.path or str(shared.export))
            loaded.append(Loaded(replace(found.settings, output_dir=own, drafter=drafter), found.notes))
        else:
            layer = replace(given.layer, values={**given.layer.values, "output_dir": escaped(own)})
            loaded.append(_load(composer, replace(given, layer=layer), reads))
    return loaded


def _load(composer: Composer, given: Given, reads: Reads) -> Loaded:
    first, exported = _first_look(composer, given, reads)
    run, notes = first.run_dir, given.notes
    own = [given.layer, Layer("the run", {"output_dir": escaped(str(run))})]
    saved = _saved_layer(run, reads) if first.output_dir or reads.unnamed_run else None
    with given.resolving():
        if saved and (run.saved_checkpoints() or run.export.path.is_dir()):
            # The saved run takes the recipe's place whole, so a later release's recipe cannot change it.
            same_recipe = given.recipe in (None, saved.values.get("recipe"))
            below = [saved]
            if not same_recipe:
                recipe = composer.recipe(str(given.recipe))
                below += [*_auto_layers([saved], recipe, *exported, *own), recipe]
            notes += _inherited(composer, given, saved, [*below[1:], *exported, *own])
        else:
            below = [composer.recipe(_default_recipe(first, given, reads) if given.recipe is None else given.recipe)]
            if reads.init and first.drafter.init:
                below.append(_init_layer(merge(*below, *exported, *own), given.layer))
            below[:0] = _auto_layers([], *below, *exported, *own)
            if reads.init and saved:
                notes += _unused_trial(saved, merge(*below, *exported, *own))
        settings = merge(*below, *exported, *own)
        if exported and (taken := _differences(settings, merge(*below, *own))):
            notes.append(f"Taken from {exported[0].origin}: {_listed(taken)}")
    settings.check()
    return Loaded(settings, notes)


def _first_look(composer: Composer, given: Given, reads: Reads) -> tuple[Settings, list[Layer]]:
    """Enough to know the target and the folder; and the export's layer, where the command has one."""
    recipe = composer.recipe(DEFAULTS["recipe"] if given.recipe is None else given.recipe)
    with given.resolving():
        exported = export_layers(merge(recipe, given.layer), given.layer.values) if reads.export else []
        return merge(recipe, *exported, given.layer), exported


def _saved_layer(run: RunDir, reads: Reads) -> Layer | None:
    if not (sections := read_config(run)):
        return None
    values = with_later_keys(Layer.of_sections(str(run.config), sections).values)
    dropped, drafters = set(NEVER_INHERITED), values.get("topology.drafters")
    if isinstance(drafters, int) and drafters >= int(os.environ.get("WORLD_SIZE", 1)):
        dropped.add("topology.drafters")  # That split belonged to a larger launch.
    only_evaluates = reads.export and not reads.init
    if only_evaluates or _OF_OUR_OWN_SERVER.search(str(values.get("features.url"))):
        dropped.add("features.url")  # Those servers were there for the training, and ours ended with it.
    return Layer(str(run.config), {name: value for name, value in values.items() if name not in dropped})


def _init_layer(settings: Settings, given: Layer) -> Layer:
    from dflash_ddp.drafter.importing import architecture_of_init

    return Layer("drafter.init", architecture_of_init(settings.drafter, given.values, load_facts(settings.target)))


def _auto_layers(below: list[Layer], recipe: Layer, *above: Layer) -> list[Layer]:
    """What is to lie between `below` and the recipe, if that asks for it."""
    if not recipe.derived:
        return []
    from dflash_ddp.core.devices import first_gpu
    from dflash_ddp.planning.auto import auto_values

    settings, stated = merge(*below, recipe, *above), {name for each in (recipe, *above) for name in each.values}
    load_facts(settings.target)  # It explains a model that cannot be a target.
    gpu = None if settings.device == "cpu" else first_gpu()
    world = int(os.environ.get("WORLD_SIZE", 1))
    return [Layer("recipe auto", auto_values(settings, stated, load_config(settings.target), gpu, world))]


def _default_recipe(settings: Settings, given: Given, reads: Reads) -> str:
    if "target.name" in given.layer.values or settings.target.name != DEFAULT_TARGET:
        return DEFAULTS["recipe"]
    if settings.data.path is None:
        return "demo"
    if settings.regenerate.url is not None and not reads.init:  # A server answers, so no target is ever looked up.
        return NO_RECIPE
    return DEFAULTS["recipe"]


def _inherited(composer: Composer, given: Given, saved: Layer, above: list[Layer]) -> list[str]:
    """The saved run's recipe, and the values that it would not give by itself."""
    settings, recipe = merge(saved, *above), []
    with suppress(UserError):  # Its file may be gone, and is needed only to shorten this list.
        recipe = [composer.recipe(settings.recipe)]
    values = _differences(settings, merge(*recipe, *above)) | ({} if given.recipe else {"recipe": settings.recipe})
    return [f"Inherited from {saved.origin}: {_listed(values)}"] if values else []


def _unused_trial(saved: Layer, settings: Settings) -> list[str]:
    unused = _differences(merge(saved), settings)
    chosen_again = [*settings.train.fit_to_data, "train.fit_to_data", "target.revision"]
    if settings.train.lr_steps and saved.values["train.lr_steps"]:  # The rate is recipe=auto's own, in both.
        chosen_again.append("train.lr")
    for name in (*NEVER_INHERITED, *chosen_again):
        unused.pop(name, None)
    note = f"{saved.origin} is from a start that saved no checkpoint, so these values are not used: {_listed(unused)}"
    return [note] if unused else []


def _differences(settings: Settings, other: Settings) -> dict[str, Any]:
    pairs = zip(walk(settings), walk(other), strict=True)
    return {name: value for (name, value, _), (_, theirs, _) in pairs if value != theirs}


def _listed(values: dict[str, Any]) -> str:
    shown = {name: without_credentials(value) if name.endswith("url") else value for name, value in values.items()}
    return shlex.join(overrides(shown))


def _folder_name(swept: tuple[str, ...]) -> str:
    """It follows from the swept values alone, so the same command resumes each run."""
    name = "_".join(each.lstrip("+") for each in swept)
    if re.fullmatch(r"[\w.=+-]{1,120}", name) and "url=" not in name and redacted(name) == name:
        return name
    plain = re.sub(r"[^\w.=+-]+", "-", re.sub(r"(url)=.*", r"\1", redacted(name)))
    return f"{plain[:100]}-{digest(name)[:8]}"
