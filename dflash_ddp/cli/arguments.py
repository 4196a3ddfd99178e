"""What a command is asked for, and what it reads. This is quick to import, so that start-up can speak at once."""

import argparse
import re
from dataclasses import dataclass
from typing import NoReturn

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.overrides import without_credentials


@dataclass(frozen=True)
class Reads:
    """Where a command takes values from, besides the recipe and the user."""

    init: bool = False  # the architecture of drafter.init
    export: bool = False  # the target and the template's variables that the drafter to evaluate was trained for
    unnamed_run: bool = True  # the run in runs/, when no output_dir is given


class Flags(argparse.ArgumentParser):
    """Hydra's own."""

    def __init__(self) -> None:
        super().__init__("dflash_ddp", add_help=False)
        self.add_argument("overrides", nargs="*")
        self.add_argument("--config-name", "-cn", default="config")
        self.add_argument("--config-path", "-cp")
        self.add_argument("--config-dir", "-cd")
        self.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
        self.add_argument("--package", "-p")
        topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
        self.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
        for switch in (["--multirun", "-m"], ["--run", "-r"], ["--resolve"], ["--hydra-help"], ["--version"]):
            self.add_argument(*switch, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise refusal(f"{message}. Settings are written key=value, and --help lists them.")


def refusal(message: str) -> UserError:
    """Hydra repeats an argument that it cannot read, and that may be a URL."""
    return UserError(re.sub(r"\w+://\S+", lambda found: without_credentials(found[0]), message))
