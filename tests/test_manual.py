"""The manual against the product: its commands, keys, links and files, and help and completion."""

import json
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest
from tiny import ROOT, environment, run

from dflash_ddp.config import Settings
from dflash_ddp.config.compose import from_command_line
from dflash_ddp.config.keys import walk

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "dflash_ddp/embedded/README.md"]
COMMANDS = ["train", "regenerate", "prepare", "plan", "warmup", "evaluate", "export", "report", "bench"]
KEYS = {name: (value, declared.metadata) for name, value, declared in walk(Settings())}
SECTIONS = "|".join({name.split(".")[0] for name in KEYS if "." in name})
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def check_commands(text):
    """Give every command's overrides to the real parser. Returns how many commands there were."""
    text = text.replace("\\\n", " ")
    found = re.findall(r"(?:-m dflash_ddp\.(\w+)|(launch/\w+\.sh))( [^\n`]*)?", text)
    for command, script, rest in found:
        assert command in (*COMMANDS, "NAME") if command else (ROOT / script).exists()
        if command != "NAME" and " -sc " not in rest:
            words = shlex.split(rest.partition("&&")[0], comments=True)
            # Naming another target would send for its config.json, unless a recipe is named too.
            with mock.patch.object(sys, "argv", ["dflash_ddp", "recipe=qwen3_8b", *words]):
                assert from_command_line()
    return len(found)


@each_page
def test_commands_and_keys_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    check_commands(text)
    named = set(re.findall(rf"(?<![\w./-])((?:{SECTIONS})\.[a-z_]+)", text))
    assert {name for name in named if not name.endswith((".md", ".py", ".log", ".html"))} <= set(KEYS)
    targets = set(re.findall(r"(?:^|`)make ([\w.-]+)", text, re.MULTILINE))
    assert targets <= set(re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@each_page
def test_links_and_source_files_exist(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        headings = re.findall("^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
        assert not heading or heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    for path in re.findall(r"`(\w+/\w+\.py)`", page.read_text()):
        assert (ROOT / "dflash_ddp" / path).exists()


def test_the_reference_has_every_key_as_it_is_declared():
    declared = []
    for name, (value, about) in KEYS.items():
        shown = value if isinstance(value, str) else json.dumps(value)
        among = f" One of {', '.join(about['among'])}." if about["among"] else ""
        declared.append(f"| `{name}`{' †' * about['fixed']} | `{shown}` | {about['meaning']}{among} |")
    assert (ROOT / "docs/reference.md").read_text().rpartition("| --- |\n")[2].splitlines() == declared


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check_commands(run(command, "--help").partition("\nKeys")[0]) >= 2


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("python -m dflash_ddp.train train.anch", ["train.anchors_per_row="]),
        ("torchrun --nproc_per_node 8 -m dflash_ddp.train seed=1 drafter.kind=df", ["dflash", "dflash2"]),
        ("python -m dflash_ddp.plan recipe=qwen3_4", ["qwen3_4b"]),
        ("python -m dflash_ddp.train data.path=ch", []),
        ("python other.py train.anch", []),
    ],
)
def test_bash_completes_keys_and_values(line, offered):
    script = f"""eval "$({shlex.quote(sys.executable)} -m dflash_ddp.train -sc install=bash)"
        COMP_LINE=$1 COMP_POINT=${{#1}}
        $(complete -p "${{1%% *}}" | sed -E 's/.*-F (\\w+).*/\\1/')
        echo "${{COMPREPLY[@]}}" """
    done = subprocess.run(["bash", "-c", script, "bash", line], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, offered)
