"""Settings are layers over the defaults. Merging them reads no file and changes nothing."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import check_ranges, walk
from dflash_ddp.core.errors import UserError

DEFAULTS = {name: value for name, value, _ in walk(Settings())}
_SCHEMA = OmegaConf.structured(Settings)
SECTIONS = {name.partition(".")[0] for name in DEFAULTS if "." in name}
LIST_KEYS = {"data.path", "evaluate.path", "features.url", "regenerate.url", "report.compare"}
# Paths, names and addresses: text, whatever it looks like.
TEXT_KEYS = LIST_KEYS | {
    *("output_dir", "target.name", "target.revision", "data.subset", "data.split", "data.cache_dir"),
    *("drafter.init", "drafter.path", "compile.cache_dir", "prepare.out", "regenerate.out", "regenerate.model"),
    *("evaluate.url", "export.checkpoint", "features.path", "target.merged_dir"),
    *("evaluate.baseline_url", "evaluate.name", "evaluate.suite_dir", "evaluate.group_by", "evaluate.variant"),
}


@dataclass(frozen=True)
class Layer:
    """Values from one place, by dotted key. Text may hold OmegaConf's interpolations."""

    origin: str
    values: Mapping[str, Any]
    derived: bool = False  # whether recipe=auto's choices lie under these

    @classmethod
    def of_sections(cls, origin: str, sections: Mapping[str, Any]) -> "Layer":
        """From YAML's nested form. Refuses what is not a key."""
        values = dict(_dotted(sections))
        for name, value in values.items():
            if mistake := _mistake(name, value):
                raise UserError(f"{mistake} (from {origin})")
        return cls(origin, values)


def merge(*layers: Layer) -> Settings:
    """Later layers override earlier ones. Mappings, such as data.template_kwargs, merge entry by entry."""
    values = dict(DEFAULTS)
    try:
        for layer in layers:
            below, values = values, _overlay(values, layer.values)
            values |= {name: value for name, value in _implied(layer, below, values) if name not in layer.values}
        changed = {name: value for name, value in values.items() if value is not DEFAULTS[name]}
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(_SCHEMA, _nested(changed))))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}.") from error
    except TypeError as error:  # OmegaConf does not say which.
        raise UserError(f"A key that takes a list was given a mapping, or the other way round: {error}.") from error
    check_ranges(settings)
    return settings


def _overlay(below: Any, above: Any) -> Any:
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return above
    return {**below, **{name: _overlay(below.get(name), value) for name, value in above.items()}}


def _implied(layer: Layer, below: dict[str, Any], merged: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a layer's choices bring with them, since a value from below would silently undo them."""
    if "train.epochs" in layer.values:
        yield "train.steps", None
        yield "train.min_steps", 0
    if layer.values.get("regenerate.share") is not None:
        yield "regenerate.in_train", True
    if layer.values.get("features.url") is not None:
        yield "features.path", None
    if layer.values.get("features.path") is not None:
        yield "features.url", None
    if _resolved(merged, "drafter.kind") == "dspark" != _resolved(below, "drafter.kind"):
        yield "train.loss", "dspark"
    if _resolved(merged, "target.name") != _resolved(below, "target.name"):
        yield "target.revision", None


def _resolved(values: dict[str, Any], name: str) -> Any:
    return OmegaConf.select(OmegaConf.create(_nested(values)), name) if "${" in str(values[name]) else values[name]


def _dotted(sections: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in sections.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
        elif not (name in SECTIONS and value is None):
            yield str(name), value


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for name, value in values.items():
        section, _, key = name.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[key] = value
    return sections


def not_a_key(name: str) -> str:
    if name.partition(".")[2] in {*SECTIONS, *DEFAULTS}:
        return f"{name} is not a key. A group's file that sets other sections must begin with # @package _global_"
    close = difflib.get_close_matches(name, DEFAULTS, n=1)
    return f"{name} is not a key. " + (f"Did you mean {close[0]}?" if close else "--help lists them.")


def _mistake(name: str, value: Any) -> str | None:
    if name not in DEFAULTS:
        return not_a_key(name)
    if value == MISSING:
        return f"{name} is {MISSING}, so it must be given."
    if name in TEXT_KEYS and any(
        isinstance(each, float | bool) for each in (value if type(value) is list else [value])
    ):
        return f"{name} was read as {value}, which is not text; put it in quotes."
    return None
