"""Quoting paths, names and URLs on the user's behalf, so that they need only the shell's quoting.

Hydra's grammar knows nothing of a key's type, and has no hook for one. It refuses `output_dir=~/données` and
`'output_dir=set (1)'`, and it reads `output_dir=2024.10` as the number 2024.1. So the values of the keys that take text
are quoted before Hydra parses them. Hydra's own parser decides which values need that.
"""

import re
import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from dflash_ddp.cli.layers import LIST_KEYS, TEXT_KEYS
from dflash_ddp.core.command_lines import quoted
from dflash_ddp.core.errors import UserError

# This matches one item between commas. It is a quoted string or a list, or else bare text, in which a comma may still
# stand behind a backslash or inside an interpolation.
_ITEM = re.compile(
    r"""
    \s* ( "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \[.*?\] ) \s* (?=,|\Z)
    | ( (?: \\. | \$\{[^}]*\} | [^,] )+ )
    """,
    re.DOTALL | re.VERBOSE,
)


def quote_text_values(override: str, sweeping: bool) -> str:
    """Return the override with the quotes that Hydra needs to read its value as text, if its key takes text.

    Valid Hydra syntax for text, null, a list or a sweep keeps its meaning.
    """
    name, equals, value = override.partition("=")
    if not equals or name.lstrip("+") not in TEXT_KEYS:
        return override
    if re.match(r"\w+\(", value) and _parse(value):  # The value calls one of Hydra's functions, such as choice(a,b).
        return override
    takes_list = name.lstrip("+") in LIST_KEYS
    items = [value] if _is_list(value) and not sweeping else _split_at_commas(value)
    if not sweeping and "," in value and items != [value.strip()]:
        raise _ambiguous_comma(name, value, takes_list)
    return f"{name}={','.join(_quote(item, takes_list) for item in items)}"


def _ambiguous_comma(name: str, value: str, takes_list: bool) -> UserError:
    ways = f"one value as {shlex.quote(f'{name}={quoted(value)}')}"
    if takes_list:
        ways += f", a list as {shlex.quote(f'{name}=[{value}]')}"
    return UserError(f"The comma in {name} is ambiguous. Write {ways}, or add --multirun for a run with each.")


def _split_at_commas(text: str) -> list[str]:
    items = [enclosed or bare.strip() for enclosed, bare in _ITEM.findall(text)]
    return [item for item in items if item]


def _is_list(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def _quote(item: str, takes_list: bool = False) -> str:
    """Quote one item, unless Hydra reads it as text or as null already."""
    if takes_list and _is_list(item):
        entries = [_quote(entry) for entry in _split_at_commas(item[1:-1])]
        return f"[{','.join(entries)}]"
    parsed = _parse(item)
    if parsed and not parsed.is_sweep_override() and isinstance(parsed.value(), str | None):
        return item
    return quoted(item)


def _parse(value: str) -> Override | None:
    """Return what Hydra makes of a value, or None if Hydra refuses it."""
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except HydraException:
        return None
