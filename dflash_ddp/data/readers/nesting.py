"""Reaching a field, however a logger has nested it: in objects, in JSON text, or under a dotted name."""

import re
from collections import defaultdict
from typing import Any

from dflash_ddp.data.readers.messages import MAX_NESTING, column_name, decoded_or_none

MISSING = object()
NOTHING: tuple[Any, ...] = (None, "", "{}", "[]", "null", {}, [])  # what loggers write where they have no value
_OPENS_A_STRUCTURE = re.compile(r'\s*"?[\[{]')  # The quote is that of JSON text which was encoded twice.


def parsed(value: Any) -> dict | list | None:
    """The object or list that a value is, or holds as JSON text. None for anything else."""
    if isinstance(value, str) and _OPENS_A_STRUCTURE.match(value):
        value = decoded_or_none(value)
    return value if isinstance(value, dict | list) else None


def as_object(value: Any) -> dict:
    """Likewise, but empty for anything that is not an object."""
    value = parsed(value)
    return value if isinstance(value, dict) else {}


def gathered(flat: dict) -> dict:
    """Dotted names as the objects and lists that they spell: {"a.0.b": 1} is {"a": [{"b": 1}]}."""
    whole, groups = {}, defaultdict[str, dict](dict)
    for name, value in flat.items():
        first, _, rest = name.partition(".")
        if rest and rest.count(".") < MAX_NESTING:
            groups[first][rest] = value
        else:
            whole[name] = value
    nested = {name: _numbered_as_list(gathered(group)) for name, group in groups.items()}
    return nested | whole


def _numbered_as_list(group: dict) -> dict | list:
    if all(re.fullmatch(r"\d{1,9}", name) for name in group):
        return [group[name] for name in sorted(group, key=int)]
    return group


def steps_of(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def reach(record: dict, path: str) -> Any:
    """A column, or else a field inside one, such as response.choices.0.message. MISSING if there is none."""
    value: Any = record
    for step in [path] if column_name(path) in map(column_name, record) else steps_of(path):
        if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
            return None
        value = _field(parsed(value), step)
        if value is MISSING:
            break
    return value


def _field(value: dict | list | None, step: str) -> Any:
    if isinstance(value, dict):
        named = {column_name(name): inner for name, inner in value.items()}
        step = column_name(step)
        return named[step] if step in named else gathered(named).get(step, MISSING)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return MISSING
