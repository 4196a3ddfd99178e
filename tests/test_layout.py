"""The rules of the layout that import-linter cannot state."""

import ast
import re

from manual import COMMANDS
from tiny import ROOT

from dflash_ddp.core.run_dir import RunDir

PACKAGE = ROOT / "dflash_ddp"
SOURCES = sorted(PACKAGE.rglob("*.py"))


def test_the_only_loose_modules_are_the_commands_and_the_api():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {*COMMANDS, "api", "__init__", "__main__"}


def test_each_path_in_a_runs_folder_is_spelled_in_one_place():
    run = RunDir(ROOT)
    files = {each.name for each in vars(RunDir).values() if "." in getattr(each, "name", "")[1:]} | {
        run.export.provenance.name
    }
    folders = {run.corpora.name, run.checkpoints.name, run.export.path.name}
    assert {"metrics.jsonl", "config.yaml"} <= files
    spelled = []
    for path in set(SOURCES) - {PACKAGE / "core/run_dir.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            joined = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
            if getattr(node, "value", 0) in tuple(files) or (
                joined and getattr(node.right, "value", 0) in tuple(folders)
            ):
                spelled.append(f"{path.name}:{node.lineno}")
    assert spelled == []


def test_tests_mirror_the_packages_and_only_those_in_e2e_start_processes():
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert folders - {"e2e"} == {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"embedded", "config"}
    quick = [path for path in ROOT.glob("tests/*/test_*.py") if path.parent.name != "e2e"]
    starts = re.compile(r"\b(subprocess|multiprocessing|Launched|command_line)\b|from tiny import .*\brun\b")
    assert [path.name for path in quick if starts.search(path.read_text())] == []
