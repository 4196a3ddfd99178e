"""The target that a run's export was trained for. The export knows it by content, and the run's folder by place."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import canonical_name, is_adapter
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.drafter.exporting import (
    FORMAT_VERSION,
    Provenance,
    is_hub_name,
    read_provenance,
    write_provenance,
)
from dflash_ddp.target.identity import TargetIdentity, difference, identify
from dflash_ddp.target.merging import merged

PLACEHOLDER = "TARGET"


class TargetToServe(NamedTuple):
    name: str  # a hub name, a folder, or the placeholder
    warning: str | None = None  # why it is the placeholder


def with_target(made: Provenance, name: str, identity: TargetIdentity | None) -> Provenance:
    """With all that an export says of its target. `name` is a hub name or a folder's path."""
    on_hub = bool(identity.commit) if identity else is_hub_name(name, made.revision)
    return replace(
        made,
        target=name if on_hub else Path(name).name,
        revision=identity.commit if identity else made.revision if on_hub else None,
        target_fingerprint=identity.fingerprint if identity else None,
        model_type=identity.config.get("model_type") if identity else None,
        hybrid=identity.is_hybrid if identity else made.hybrid,
        adapter=is_adapter(name) or (made.adapter and not Path(name).is_dir()),
    )


def own_provenance(run: RunDir, export: ExportDir | None = None) -> Provenance | None:
    """That of the run's export, in today's form. Format 1 named its target by path, and the checkpoint has the rest."""
    export = export or run.export
    made = read_provenance(export)
    if made and read_json(export.provenance).get("format_version", 1) < FORMAT_VERSION:
        return with_target(made, made.target, recorded_identity(run))
    return made


def upgrade_exports(run: RunDir) -> None:
    """Take the target's path out of exports of format 1."""
    for export in (run.export, run.previous_export):
        try:
            made = own_provenance(run, export)
        except Damaged:
            continue
        if made and read_json(export.provenance).get("format_version", 1) < FORMAT_VERSION:
            write_provenance(export, made)


def recorded_identity(run: RunDir) -> TargetIdentity | None:
    """None where the checkpoints are gone, or are of format 1."""
    fields = newest_state(run).get("target")
    return TargetIdentity(**fields) if fields else None


def target_places(run: RunDir) -> list[str]:
    """The names that the run has recorded for its target, the most reliable first.

    The saved settings have the latest name, but as it was typed: a relative one depends on the working directory.
    """
    typed = read_config(run).get("target", {}).get("name")
    absolute = typed if typed and os.path.isabs(os.path.expanduser(typed)) else None
    in_checkpoint = newest_state(run).get("settings", {}).get("target.name")
    return list(dict.fromkeys(canonical_name(name) for name in (absolute, in_checkpoint, typed) if name))


def target_to_serve(settings: Settings, made: Provenance) -> TargetToServe:
    """Only a folder that still holds the drafter's own target is named. An adapter is served as its merged copy."""
    if made.on_hub:
        return TargetToServe(made.target)
    run = settings.run_dir
    known, places = recorded_identity(run), target_places(run)
    if made.target_fingerprint:  # The user may have said where it is now.
        places.append(canonical_name(settings.target.name))
    reasons = []
    for place in dict.fromkeys(filter(os.path.isdir, places)):
        target = replace(settings.target, name=place, revision=None)
        try:
            now = identify(target, known) if made.target_fingerprint else None
            if now is None or now.fingerprint == made.target_fingerprint:
                return TargetToServe(merged(target).name)
            if not (change := difference(known, now, target) if known else "it has changed"):
                return TargetToServe(merged(target).name)
            reasons.append(f"{place} is not the target that the drafter was trained for: {change}.")
        except UserError as error:
            reasons.append(str(error))
    reason = reasons[0] if reasons else f"The drafter's target, {made.target}, is no longer in its folder."
    remedy = (
        f"Replace {PLACEHOLDER} with a folder that holds the model as it was, or give that as target.name. For a "
        "changed model, evaluate the drafter first, or train it further with drafter.init and a new output_dir."
    )
    return TargetToServe(PLACEHOLDER, f"{reason} {remedy}")


def newest_state(run: RunDir) -> dict[str, Any]:
    """All checkpoints of a run have one target, so any that can be read will do."""
    for checkpoint in reversed(run.saved_checkpoints()):
        try:
            if fields := read_json(checkpoint.state):
                return fields
        except Damaged:
            continue
    return {}
