"""The flags of a command, and the sources that it reads settings from.

This module does not import Hydra, so that a command can print its first line at once.
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from dflash_ddp.cli.help import suggestion
from dflash_ddp.core.command_lines import without_credentials
from dflash_ddp.core.errors import UserError

_INFO_TOPICS = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


@dataclass(frozen=True)
class Reads:
    """Where a command takes values from, besides the recipe and what the user gives."""

    init: bool = False  # It takes the architecture of the drafter in drafter.init.
    export: bool = False  # It takes the target and the chat template's variables that the drafter was trained for.
    answers: bool = False  # In a sweep, it takes the answers that an earlier run of the sweep has generated.
    unnamed_run: bool = True  # It takes the settings of the run in runs/ even if no output_dir is given.


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse Hydra's flags, and collect the other arguments as `overrides`. Hydra's own parser is private."""
    parser = _Parser("dflash_ddp", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS)
    for switch in (["--multirun", "-m"], ["--run", "-r"], ["--resolve"], ["--hydra-help"], ["--version"]):
        parser.add_argument(*switch, action="store_true")
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise refusal(f"There is no flag {flag}; settings are written key=value. {suggestion(flag.lstrip('-'))}")
    return flags


class _Parser(argparse.ArgumentParser):
    """A parser that raises its errors, since the Python API must never exit the process."""

    def error(self, message: str) -> NoReturn:
        raise refusal(f"{message}. Settings are written key=value, and --help lists them.")


def refusal(message: str) -> UserError:
    """Return the error for a message that may repeat an argument, with the credentials removed from any URL in it."""
    return UserError(re.sub(r"\w+://\S+", lambda url: without_credentials(url[0]), message))
