"""An ordinary path needs no quoting: where Hydra would refuse it, or read it as a number, it is quoted for the user."""

import re
import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from dflash_ddp.cli.layers import LIST_KEYS, TEXT_KEYS
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.overrides import quoted

# What stands between commas: a quoted string, a list, or else anything, with its escapes and interpolations.
_ITEM = re.compile(
    r"""\s*("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[.*?\])\s*(?=,|\Z)|((?:\\.|\$\{[^}]*\}|[^,])+)""", re.DOTALL
)


def protect(argument: str, sweeping: bool) -> str:
    """Valid syntax that gives text, null, a list or a sweep keeps its meaning."""
    name, equals, value = argument.partition("=")
    if not equals or name.lstrip("+") not in TEXT_KEYS:
        return argument
    if re.match(r"\w+\(", value) and _parsed(value):  # One of Hydra's functions, such as choice(a,b).
        return argument
    takes_list = name.lstrip("+") in LIST_KEYS
    items = [value] if _is_list(value) and not sweeping else _items(value)
    if not sweeping and "," in value and items != [value.strip()]:
        as_list = f", a list as {shlex.quote(f'{name}=[{value}]')}" if takes_list else ""
        raise UserError(
            f"The comma in {name} is ambiguous. Write one value as {shlex.quote(f'{name}={quoted(value)}')}"
            f"{as_list}, or add --multirun for a run with each."
        )
    return f"{name}={','.join(_as_text(item, takes_list) for item in items)}"


def _items(text: str) -> list[str]:
    return [enclosed or bare.strip() for enclosed, bare in _ITEM.findall(text) if enclosed or bare.strip()]


def _is_list(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def _as_text(item: str, takes_list: bool = False) -> str:
    if takes_list and _is_list(item):
        return f"[{','.join(map(_as_text, _items(item[1:-1])))}]"
    parsed = _parsed(item)
    return (
        item if parsed and not parsed.is_sweep_override() and isinstance(parsed.value(), str | None) else quoted(item)
    )


def _parsed(value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except HydraException:
        return None
