"""How a key is declared, with its default, its description and its legal values in one place."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, field, fields, is_dataclass
from typing import Any

from dflash_ddp.core.errors import UserError


def key(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    among: tuple[Any, ...] | None = None,
    fixed: bool = False,
    auto: bool = False,
) -> Any:
    """Declare a key as a dataclass field.

    `meaning` is shown alone by --help and in the reference, so it must not lean on its neighbours. `fixed` marks a key
    that decides what a run computes, and so may not change when the run resumes. `auto` marks a key whose value
    the default recipe chooses, so that help does not offer its default as what a run would get.
    """
    metadata = {"meaning": meaning, "least": least, "above": above, "most": most, "among": among}
    metadata |= {"fixed": fixed, "auto": auto}
    if isinstance(default, dict | list):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field]]:
    """Yield the dotted name, the value and the declaration of every key in a section, or in all the settings."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{declared.name}.")
        else:
            yield prefix + declared.name, value, declared


def check_ranges(section: Any) -> None:
    """Refuse the first value that its key's declaration does not allow. An unset key is always allowed."""
    for name, value, declared in walk(section):
        if value is None:
            continue
        if rule := _broken_rule(value, declared.metadata):
            raise UserError(f"{name}={value} is not possible: it must be {rule}.")


def _broken_rule(value: Any, rules: Mapping[str, Any]) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if rules["least"] is not None and value < rules["least"]:
        return f"at least {rules['least']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["most"] is not None and value > rules["most"]:
        return f"at most {rules['most']}"
    if rules["among"] is not None and value not in rules["among"]:
        return " or ".join(map(str, rules["among"]))
    return None
