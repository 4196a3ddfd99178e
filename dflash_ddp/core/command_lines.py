"""Command lines that we print or save. They must read back as the same settings, and they must hold no secrets.

Secrets among a user's arguments for vLLM reach vLLM, but never a file, a log or a tracker.
"""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

# Spelling settings so that a shell, and then Hydra, read back the same values.

# Hydra reads these as text without quotes: a word that is no keyword, or a path.
_PLAIN = re.compile(r"(?!null\Z|true\Z|false\Z|inf\Z|nan\Z)[a-z/][\w./@:+-]*|\.+/[\w./@+-]*", re.ASCII | re.IGNORECASE)


def command_line(command: str, values: dict[str, Any], config_path: object = None) -> str:
    """Return the shell line that runs one of our commands with these settings, over any config.yaml in that folder."""
    flags = ["--config-path", str(config_path)] if config_path else []
    return shlex.join(["python", "-m", f"dflash_ddp.{command}", *flags, *overrides(values)])


def overrides(values: dict[str, Any]) -> list[str]:
    """Return a `key=value` argument for each setting."""
    return [f"{name}={_in_hydra_grammar(escaped(value))}" for name, value in values.items()]


def quoted(text: str) -> str:
    """Quote text for Hydra, where a backslash is special only before a quote, the closing quote included."""
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", text)
    return '"' + doubled.replace('"', '\\"') + '"'


def escaped(value: Any) -> Any:
    """Escape each `${` in a value, so that OmegaConf does not take it for an interpolation."""
    if isinstance(value, dict):
        return {name: escaped(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def _in_hydra_grammar(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_in_hydra_grammar(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_in_hydra_grammar(inner) for inner in value) + "]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else quoted(value)
    return json.dumps(value)


# Finding and removing secrets.

HIDDEN = "HIDDEN"  # This placeholder needs no quoting, so a line that holds it still reads as a command.

_SECRET_NAME = r"(?:token|key|secret|password|credentials?)"
_VALUE = r"""[^\s,'"\\\]]+"""
_GAP = r"""[\s,'"\\]+"""  # This separates two arguments, in a shell line or in a list.
# vLLM accepts underscores for hyphens, and the start of an option's name for the whole name.
_API_KEY = r"--api[-_]k(?:ey?)?"
_OPTION = rf"--(?:[\w.-]*[-_.])?{_SECRET_NAME}|--hf[-_]t(?:o|ok|oke)?|{_API_KEY}"
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # The values of --api-key, which takes several.
        rf"{_API_KEY}{_GAP}(?P<secret>(?!-){_VALUE}(?:{_GAP}(?!-){_VALUE})*)",
        # The value of any other option that is named like a secret.
        rf"""(?:{_OPTION})(?:=['"\\]*|{_GAP}(?!-))(?P<secret>{_VALUE})""",
        # The value of a JSON field that is named like a secret.
        rf"""["'](?:[\w.-]*[-_.]|api|access|auth)?{_SECRET_NAME}\\*["']\s*:\s*\\*["'](?P<secret>[^"'\\]+)""",
        # The user and password in a URL, and then its query.
        r"""\w://(?P<secret>[^\s/'"]+)@""",
        rf"""\w://[^\s'"?]+\?(?P<secret>{_VALUE})""",
        # A Hugging Face token, which is known by its form.
        r"\b(?P<secret>hf_[a-z0-9]{30,})",
    )
]


def redacted(text: str) -> str:
    """Replace each secret in the text with a placeholder, however the arguments in it are quoted."""

    def hide(found: re.Match[str]) -> str:
        start, end = found.span("secret")
        return found.string[found.start() : start] + HIDDEN + found.string[end : found.end()]

    for pattern in _SECRETS:
        text = pattern.sub(hide, text)
    return text


def secrets_in(arguments: Sequence[str]) -> list[str]:
    """Return the secret values themselves, so that they can be found in what vLLM prints."""
    line = " ".join(arguments)
    secrets: list[str] = []
    for pattern in _SECRETS:
        for found in pattern.finditer(line):
            secrets += found["secret"].split()
    return secrets


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Leave out the whole of each option that holds a secret, so that no placeholder is ever read back as a value."""
    options: list[list[str]] = []
    for word in map(str, arguments):
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)
    return [word for option in options if not secrets_in(option) for word in option]


def without_credentials(url: Any) -> Any:
    """Strip a URL, or a list of URLs, of the two places where people put a secret: before an @, and the query."""
    if isinstance(url, list):
        return [without_credentials(each) for each in url]
    if isinstance(url, str):
        return re.sub(r"^(.*?://)?.*@|\?.*", r"\1", url, flags=re.DOTALL)
    return url
