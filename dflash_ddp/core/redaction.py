"""Secrets among the arguments that a user gives vLLM. They reach vLLM, and no file, log or tracker."""

import re
from collections.abc import Sequence

HIDDEN = "HIDDEN"  # It needs no quoting, so a line that holds it still reads as a command.

_SECRET_NAME = r"(?:token|key|secret|password|credentials?)"
_VALUE = r"""[^\s,'"\\\]]+"""
_GAP = r"""[\s,'"\\]+"""  # between two arguments, in a shell's line or in a list
# vLLM takes underscores for hyphens, and the start of an option's name for the whole.
_API_KEY = r"--api[-_]k(?:ey?)?"
_OPTION = rf"--(?:[\w.-]*[-_.])?{_SECRET_NAME}|--hf[-_]t(?:o|ok|oke)?|{_API_KEY}"
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_API_KEY}{_GAP}(?P<secret>(?!-){_VALUE}(?:{_GAP}(?!-){_VALUE})*)",  # It takes several.
        rf"""(?:{_OPTION})(?:=['"\\]*|{_GAP}(?!-))(?P<secret>{_VALUE})""",
        rf"""["'](?:[\w.-]*[-_.]|api|access|auth)?{_SECRET_NAME}\\*["']\s*:\s*\\*["'](?P<secret>[^"'\\]+)""",  # JSON
        r"""\w://(?P<secret>[^\s/'"]+)@""",
        rf"""\w://[^\s'"?]+\?(?P<secret>{_VALUE})""",
        r"\b(?P<secret>hf_[a-z0-9]{30,})",  # The hub's tokens are known by their form.
    )
]


def redacted(text: str) -> str:
    """The same, however the arguments in it are quoted, with a placeholder for each secret."""

    def hide(found: re.Match[str]) -> str:
        start, end = found.span("secret")
        return found.string[found.start() : start] + HIDDEN + found.string[end : found.end()]

    for pattern in _SECRETS:
        text = pattern.sub(hide, text)
    return text


def secrets_in(arguments: Sequence[str]) -> list[str]:
    """The values themselves, to find them in what vLLM prints."""
    found = [each["secret"] for pattern in _SECRETS for each in pattern.finditer(" ".join(arguments))]
    return [word for secret in found for word in secret.split()]


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Each option that holds a secret is left out whole, so that no placeholder is ever read back as a value."""
    options: list[list[str]] = []
    for word in map(str, arguments):
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)
    return [word for option in options if not secrets_in(option) for word in option]
