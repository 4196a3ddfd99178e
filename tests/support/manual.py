"""Checking the commands that a page or a help text shows."""

import re
import shlex
from unittest import mock

from tiny import ROOT
from transformers import Qwen3Config

from dflash_ddp.__main__ import COMMANDS
from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.composer import Composer
from dflash_ddp.cli.loader import load_runs


def check_commands(text):
    """Give the arguments of every command in the text to the real parser, and return how many commands there were."""
    text = text.replace("\\\n", " ")
    found = re.findall(r"(?:-m dflash_ddp\.(\w+)|(launch/\w+\.sh))( [^\n`]*)?", text)
    for command, script, rest in found:
        if command == "NAME":
            continue
        if command:
            assert command in COMMANDS
        else:
            assert (ROOT / script).exists()
        if " -sc " in rest or " --help" in rest:
            continue
        arguments = shlex.split(rest.partition("&&")[0], comments=True)
        # recipe=auto would download the target's config.json.
        with mock.patch("dflash_ddp.core.pretrained.from_pretrained", return_value=Qwen3Config()):
            assert load_runs(Composer(["recipe=qwen3_8b", *arguments]), Reads())
    return len(found)
