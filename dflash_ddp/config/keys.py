"""How a key is declared: its default, meaning and legal values stand in one place."""

import copy
import math
from collections.abc import Iterator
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
) -> Any:
    """`fixed` marks a key that decides what a run computes, and so may not change when it resumes."""
    metadata = {"meaning": meaning, "least": least, "above": above, "most": most, "among": among, "fixed": fixed}
    if isinstance(default, dict | list):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field]]:
    """Every key below a section: its dotted name, its value and its declaration."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{declared.name}.")
        else:
            yield prefix + declared.name, value, declared


def check_ranges(section: Any) -> None:
    for name, value, declared in walk(section):
        if value is not None and (rule := _broken_rule(value, **declared.metadata)):
            raise UserError(f"{name}={value} is not possible: it must be {rule}.")


def _broken_rule(value: Any, least: Any, above: Any, most: Any, among: Any, **_: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if least is not None and value < least:
        return f"at least {least}"
    if above is not None and value <= above:
        return f"above {above}"
    if most is not None and value > most:
        return f"at most {most}"
    if among is not None and value not in among:
        return " or ".join(map(str, among))
    return None
