"""The manual against the product: its commands, keys, links and files, and help and completion."""

import json
import re

import pytest
from manual import check_commands
from tiny import ROOT

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "dflash_ddp/embedded/README.md",
]
KEYS = {name: (value, declared.metadata) for name, value, declared in walk(Settings())}
SECTIONS = "|".join({name.split(".")[0] for name in KEYS if "." in name})
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_commands_and_keys_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    check_commands(text)
    named = set(re.findall(rf"(?<![\w./-])((?:{SECTIONS})\.[a-z_]+)\b(?!/)", text))
    assert {name for name in named if not name.endswith((".md", ".py", ".log", ".html", ".json"))} <= set(KEYS)
    targets = set(re.findall(r"(?:^|`)make ([\w.-]+)", text, re.MULTILINE))
    assert targets <= set(re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@each_page
def test_links_and_source_files_exist(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        headings = re.findall("^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
        assert not heading or heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    for path in re.findall(r"`([\w/]+/\w+\.py)`", page.read_text()):
        assert (ROOT / "dflash_ddp" / path).exists()


def test_the_reference_has_every_key_as_it_is_declared():
    declared = []
    for name, (value, about) in KEYS.items():
        shown = value if isinstance(value, str) else json.dumps(value)
        among = f" One of {', '.join(about['among'])}." if about["among"] else ""
        default = f"`{shown}`, or by `auto`" if about["auto"] else f"`{shown}`"
        declared.append(f"| `{name}`{' †' * about['fixed']} | {default} | {about['meaning']}{among} |")
    assert (ROOT / "docs/reference.md").read_text().rpartition("| --- |\n")[2].splitlines() == declared
