"""Checking the commands that a page or a help text shows."""

import re
import shlex
from unittest import mock

from tiny import ROOT
from transformers import Qwen3Config

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.compose import Composer
from dflash_ddp.cli.stacking import load_runs

COMMANDS = ["train", "regenerate", "prepare", "capture", "plan", "warmup", "evaluate", "export", "report", "bench"]
COMMANDS += ["stop", "check"]


def check_commands(text):
    """Give every command's overrides to the real parser. Returns how many commands there were."""
    text = text.replace("\\\n", " ")
    found = re.findall(r"(?:-m dflash_ddp\.(\w+)|(launch/\w+\.sh))( [^\n`]*)?", text)
    for command, script, rest in found:
        assert command in (*COMMANDS, "NAME") if command else (ROOT / script).exists()
        if command != "NAME" and " -sc " not in rest:
            words = shlex.split(rest.partition("&&")[0], comments=True)
            # recipe=auto would send for the target's config.json.
            with mock.patch("dflash_ddp.core.pretrained.from_pretrained", return_value=Qwen3Config()):
                assert load_runs(Composer(["recipe=qwen3_8b", *words]), Reads())
    return len(found)
