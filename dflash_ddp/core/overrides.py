"""Writing a setting so that a shell, and then Hydra, read back the same value."""

import json
import re
import shlex
from typing import Any

_PLAIN = re.compile(r"(?!null\Z|true\Z|false\Z|inf\Z|nan\Z)[a-z/][\w./@:+-]*|\.+/[\w./@+-]*", re.ASCII | re.IGNORECASE)


def command_line(command: str, values: dict[str, Any]) -> str:
    return shlex.join(["python", "-m", f"dflash_ddp.{command}", *overrides(values)])


def overrides(values: dict[str, Any]) -> list[str]:
    return [f"{name}={_spelled(escaped(value))}" for name, value in values.items()]


def quoted(text: str) -> str:
    """In Hydra's grammar a backslash is special only before a quote, the closing one included."""
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + (found[2] and '\\"'), text) + '"'


def escaped(value: Any) -> Any:
    """So that OmegaConf takes no text in it for an interpolation."""
    if isinstance(value, dict):
        return {name: escaped(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def without_credentials(url: Any) -> Any:
    """A URL, or a list of them, less the two places where people put a secret: before an @, and in the query."""
    if isinstance(url, list):
        return list(map(without_credentials, url))
    return re.sub(r"^(.*?://)?.*@|\?.*", r"\1", url, flags=re.DOTALL) if isinstance(url, str) else url


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_spelled(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else quoted(value)
    return json.dumps(value)
