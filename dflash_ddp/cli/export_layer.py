"""The target and the chat template's variables that a drafter is evaluated with."""

import os
from collections.abc import Collection
from typing import Any

from dflash_ddp.cli.layers import Layer
from dflash_ddp.config import Settings
from dflash_ddp.config.target_keys import DEFAULT_TARGET
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.overrides import escaped
from dflash_ddp.core.run_dir import ExportDir, RunDir


def export_layers(settings: Settings, given: Collection[str] = ()) -> list[Layer]:
    """Those of the run in output_dir, so that its results can be compared. Without a run, the drafter's own.

    `given` has the keys that the user has set.
    """
    run, path = settings.run_dir, settings.drafter.path
    target_is_named = "target.name" in given or settings.target.name != DEFAULT_TARGET
    if settings.output_dir or not path:
        if run.export.provenance.is_file():
            return _of_export(run.export, target_is_named)
        if path and run.saved_checkpoints():
            return _of_unfinished(run)
    if not path:
        return []
    from dflash_ddp.drafter.importing import locate  # Late, since it imports torch.

    return _of_export(locate(path, weights=False), target_is_named)


def _of_export(export: ExportDir, target_is_named: bool) -> list[Layer]:
    from dflash_ddp.drafter.exporting import read_provenance

    try:
        made = read_provenance(export)
    except Damaged:  # train writes it again, and evaluate refuses it.
        return []
    if not made:
        return []
    values: dict[str, Any] = {"data.thinking": made.thinking, "data.template_kwargs": made.template_kwargs}
    if made.on_hub:
        values |= {"target.name": made.target, "target.revision": made.revision}
    elif place := _place_of_target(export, made.target):
        values["target.name"] = place
    elif not target_is_named:
        raise UserError(
            f"The drafter in {export} was trained for a model in a folder named {made.target}, and an export does not "
            "say where that folder is. Give it as target.name, or give the run that made the drafter as output_dir."
        )
    known = {name: value for name, value in values.items() if value not in (None, {})}
    return [Layer(str(export.provenance), escaped(known))]


def _of_unfinished(run: RunDir) -> list[Layer]:
    """Its saved settings have the rest."""
    from dflash_ddp.reporting.trained_for import target_places

    place = next(filter(os.path.isdir, target_places(run)), None)
    return [Layer(str(run.checkpoints), escaped({"target.name": place}))] if place else []


def _place_of_target(export: ExportDir, name: str) -> str | None:
    """From the run around the export. In format 1, `name` is itself a path."""
    from dflash_ddp.reporting.trained_for import target_places

    places = [name] if os.path.dirname(name) else []
    for folder in (export.path.absolute(), export.path.resolve()):  # The export may be a link, in either direction.
        run = RunDir(folder.parent)
        if ExportDir(folder) in (run.export, run.previous_export):
            places += target_places(run)
    return next(filter(os.path.isdir, places), places[0] if places else None)
