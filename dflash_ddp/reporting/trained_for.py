"""The target that a run's export was trained for. The export knows it by content, and the run knows where it is."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import canonical_name, is_adapter
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.drafter.exporting import FORMAT_VERSION, Provenance, is_hub_name, read_provenance, write_provenance
from dflash_ddp.target.identity import TargetIdentity, difference, identify
from dflash_ddp.target.loading import merged

PLACEHOLDER = "TARGET"


class TargetToServe(NamedTuple):
    name: str  # a hub name, a folder, or the placeholder
    warning: str | None = None  # why it is the placeholder


def with_target(provenance: Provenance, name: str, identity: TargetIdentity | None) -> Provenance:
    """Fill in all that an export says of its target. `name` is a hub name, or a folder whose path is not recorded."""
    if identity:
        on_hub = bool(identity.commit)
        revision = identity.commit
    else:
        on_hub = is_hub_name(name, provenance.revision)
        revision = provenance.revision if on_hub else None
    return replace(
        provenance,
        target=name if on_hub else Path(name).name,
        revision=revision,
        target_fingerprint=identity.fingerprint if identity else None,
        model_type=identity.config.get("model_type") if identity else None,
        hybrid=identity.is_hybrid if identity else provenance.hybrid,
        adapter=is_adapter(name) or (provenance.adapter and not Path(name).is_dir()),
    )


def own_provenance(run: RunDir, export: ExportDir | None = None) -> Provenance | None:
    """Read the provenance of a run's export, in the current format. A checkpoint supplies what format 1 lacked."""
    export = export or run.export
    provenance = read_provenance(export)
    if provenance and _has_older_format(export):
        return with_target(provenance, provenance.target, recorded_identity(run))
    return provenance


def upgrade_exports(run: RunDir) -> None:
    """Take the target's path out of exports of format 1."""
    for export in (run.export, run.previous_export):
        try:
            provenance = own_provenance(run, export)
        except Damaged:
            continue
        if provenance and _has_older_format(export):
            write_provenance(export, provenance)


def _has_older_format(export: ExportDir) -> bool:
    return read_json(export.provenance).get("format_version", 1) < FORMAT_VERSION


def newest_state(run: RunDir) -> dict[str, Any]:
    """Return the state of the newest checkpoint that can be read. All of a run's checkpoints have the same target."""
    for checkpoint in reversed(run.saved_checkpoints()):
        try:
            if state := read_json(checkpoint.state):
                return state
        except Damaged:
            continue
    return {}


def recorded_identity(run: RunDir) -> TargetIdentity | None:
    """Return the target as the checkpoints describe it, or None if they are gone or of format 1."""
    fields = newest_state(run).get("target")
    return TargetIdentity(**fields) if fields else None


def target_places(run: RunDir) -> list[str]:
    """Return the names that the run has recorded for its target, the most reliable first.

    The saved settings have the latest name, but as it was typed, and a relative name depends on the working directory.
    """
    typed = read_config(run).get("target", {}).get("name")
    absolute = typed if typed and os.path.isabs(os.path.expanduser(typed)) else None
    in_checkpoint = newest_state(run).get("settings", {}).get("target.name")
    return list(dict.fromkeys(canonical_name(name) for name in (absolute, in_checkpoint, typed) if name))


def target_to_serve(settings: Settings, provenance: Provenance) -> TargetToServe:
    """Name the target for a server. A folder must still hold that very model, and an adapter is served merged."""
    if provenance.on_hub:
        return TargetToServe(provenance.target)
    known = recorded_identity(settings.run_dir)
    places = target_places(settings.run_dir)
    if provenance.target_fingerprint:  # The user may have said where the target is now.
        places.append(canonical_name(settings.target.name))
    reasons = []
    for place in dict.fromkeys(filter(os.path.isdir, places)):
        target = replace(settings.target, name=place, revision=None)
        try:
            change = _change_since_training(target, provenance, known)
            if not change:
                return TargetToServe(merged(target).name)
            reasons.append(f"{place} is not the target that the drafter was trained for: {change}.")
        except UserError as error:
            reasons.append(str(error))
    reason = reasons[0] if reasons else f"The drafter's target, {provenance.target}, is no longer in its folder."
    remedy = (
        f"Replace {PLACEHOLDER} with a folder that holds the model as it was, or give that as target.name. For a "
        "changed model, evaluate the drafter first, or train it further with drafter.init and a new output_dir."
    )
    return TargetToServe(PLACEHOLDER, f"{reason} {remedy}")


def _change_since_training(target: TargetSettings, provenance: Provenance, known: TargetIdentity | None) -> str | None:
    """Say how the model differs from the one that the drafter was trained for, as far as the export can tell."""
    if not provenance.target_fingerprint:
        return None
    now = identify(target, known)
    if now.fingerprint == provenance.target_fingerprint:
        return None
    return difference(known, now, target) if known else "it has changed"
