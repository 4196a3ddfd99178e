"""Settings are made by merging layers of values over the defaults. Merging reads no file and changes no layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dflash_ddp.cli.help import not_a_key
from dflash_ddp.config import DEFAULTS, Settings
from dflash_ddp.config.keys import check_ranges
from dflash_ddp.config.sections import OWN_LOSSES
from dflash_ddp.config.stored import dotted
from dflash_ddp.core.errors import UserError

_SCHEMA = OmegaConf.structured(Settings)
# These keys take one path or URL, or a list of them.
LIST_KEYS = {"data.path", "evaluate.path", "features.url", "regenerate.url", "report.compare"}
# These keys take paths, names and URLs, which are text even where they look like numbers.
TEXT_KEYS = LIST_KEYS | {
    "output_dir",
    "target.name",
    "target.revision",
    "target.merged_dir",
    "features.path",
    "data.subset",
    "data.split",
    "data.image_root",
    "data.cache_dir",
    "drafter.init",
    "drafter.path",
    "compile.cache_dir",
    "prepare.out",
    "regenerate.out",
    "regenerate.model",
    "evaluate.name",
    "evaluate.suite_dir",
    "evaluate.group_by",
    "evaluate.url",
    "evaluate.variant",
    "evaluate.baseline_url",
    "export.checkpoint",
}


@dataclass(frozen=True)
class Layer:
    """The values from one source, by dotted key. Text in them may hold OmegaConf's interpolations."""

    origin: str  # Messages name the source in these words.
    values: Mapping[str, Any]
    derived: bool = False  # If true, this is a recipe that has the choices of recipe=auto under its own values.

    @classmethod
    def of_sections(cls, origin: str, sections: Mapping[str, Any]) -> "Layer":
        """Make a layer from the nested form that YAML has, and refuse any unknown key."""
        values = dotted(sections)
        for name, value in values.items():
            if mistake := _mistake_in(name, value):
                raise UserError(f"{mistake} The mistake is in {origin}.")
        return cls(origin, values)


def merge(*layers: Layer) -> Settings:
    """Return the settings that the layers give together.

    A later layer overrides an earlier one. Mappings, such as data.template_kwargs, are merged entry by entry.
    """
    values = dict(DEFAULTS)
    try:
        for layer in layers:
            below = values
            values = _overlay(below, layer.values)
            implied = _implied_values(layer, below, values)
            values |= {name: value for name, value in implied.items() if name not in layer.values}
        changed = {name: value for name, value in values.items() if value is not DEFAULTS[name]}
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(_SCHEMA, _nested(changed))))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{error.full_key}: {reason}.") from error
    except TypeError as error:  # OmegaConf does not say which key it was.
        raise UserError(f"A key that takes a list was given a mapping, or the other way round: {error}.") from error
    check_ranges(settings)
    return settings


def _overlay(below: Any, above: Any) -> Any:
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return above
    merged = dict(below)
    for name, value in above.items():
        merged[name] = _overlay(below.get(name), value)
    return merged


def _implied_values(layer: Layer, below: dict[str, Any], merged: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a layer's choices bring with them, lest a lower layer silently undo those choices."""
    implied: dict[str, Any] = {}
    if "train.epochs" in layer.values:
        implied["train.steps"] = None
        implied["train.min_steps"] = 0
    if layer.values.get("train.gpu_hours") is not None:
        implied["train.steps"] = None
    if layer.values.get("regenerate.share") is not None:
        implied["regenerate.in_train"] = True
    if layer.values.get("features.url") is not None:
        implied["features.path"] = None
    if layer.values.get("features.path") is not None:
        implied["features.url"] = None
    kind = str(_resolved(merged, "drafter.kind"))  # The value is not checked yet, and may be of any type.
    if kind in OWN_LOSSES and kind != _resolved(below, "drafter.kind"):
        implied["train.loss"] = OWN_LOSSES[kind]
    if _resolved(merged, "target.name") != _resolved(below, "target.name"):
        implied["target.revision"] = None
    return implied


def _resolved(values: dict[str, Any], name: str) -> Any:
    """Return a key's value, with any interpolation in it resolved."""
    if "${" not in str(values[name]):
        return values[name]
    return OmegaConf.select(OmegaConf.create(_nested(values)), name)


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for name, value in values.items():
        section, _, key = name.rpartition(".")
        if section:
            sections.setdefault(section, {})[key] = value
        else:
            sections[key] = value
    return sections


def _mistake_in(name: str, value: Any) -> str | None:
    if name not in DEFAULTS:
        return not_a_key(name)
    if value == MISSING:
        return f"{name} is {MISSING}, so it must be given."
    entries = value if isinstance(value, list) else [value]
    if name in TEXT_KEYS and any(isinstance(entry, float | bool) for entry in entries):
        return f"{name} was read as {value}, which is not text; put it in quotes."
    return None
