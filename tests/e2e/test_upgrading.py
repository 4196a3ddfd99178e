"""Runs that an earlier release stops and this one resumes. The earlier one comes from the repository's history."""

import io
import re
import subprocess
import sys
import tarfile

import pytest
from harness import assert_same_run, change_the_reader, column, contents, crash_after, train_here
from tiny import ROOT, environment, make_chats, read_jsonl, write_jsonl

RELEASE = "e73715a"
STOPPING = """
import runpy
from dflash_ddp.monitor.metrics import Metrics

record = Metrics.record
Metrics.record = lambda metrics, line: exit() if line["step"] == 10 else record(metrics, line)
runpy.run_module("dflash_ddp.train", run_name="__main__")
"""
RECIPES = {"paper": (), "dflash2": ("drafter.kind=dflash2", "train.loss=kl", "train.optimizer=muon")}


@pytest.fixture
def earlier(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    return tmp_path / "old"


def test_every_command_key_and_file_of_its_reference_is_still_offered(earlier):
    def offered(root):
        return set(re.findall(r"^\| `[^|]*(?=\|)", (root / "docs/reference.md").read_text(), re.MULTILINE))

    assert len(offered(earlier)) > 100
    assert offered(earlier) - offered(ROOT) == set()


def test_a_run_resumes_on_its_old_tokens_where_we_would_read_other_files_and_other_tokens(earlier, small, tmp_path):
    (folder := tmp_path / "data").mkdir()
    make_chats(folder / "state.2026.jsonl", 10)
    write_jsonl(folder / "chats.jsonl", read_jsonl(make_chats(folder / "chats.jsonl")) * 2)
    keys = (*small, f"data.path={folder}", "data.subset=unused", "checkpoint.every=4", "train.steps=12")
    line = [sys.executable, "-c", STOPPING, *keys, f"output_dir={tmp_path}/run"]
    subprocess.run(line, cwd=earlier, env=environment(PYTHONPATH=str(earlier)), check=True)
    before, corpora = column(tmp_path / "run", "loss"), contents(tmp_path / "run/corpus")
    crash_after(11, tmp_path / "run", "checkpoint.every=1")
    train_here(tmp_path / "run")
    assert column(tmp_path / "run", "loss")[:9] == before and len(column(tmp_path / "run", "loss")) == 12
    assert contents(tmp_path / "run/corpus") == corpora


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
def test_it_ends_with_the_very_weights_that_the_earlier_release_reaches(
    keys, compiled, earlier, small, tmp_path, monkeypatch
):
    keys = (*small, *keys, "checkpoint.every=4", f"compile.enabled={compiled}", f"compile.cache_dir={tmp_path}/cache")
    for name, program in {"unbroken": ["-m", "dflash_ddp.train"], "run": ["-c", STOPPING]}.items():
        line = [sys.executable, *program, *keys, f"output_dir={tmp_path / name}"]
        subprocess.run(line, cwd=earlier, env=environment(PYTHONPATH=str(earlier)), check=True)
    change_the_reader(monkeypatch)
    train_here(tmp_path / "run")
    assert "Resuming from step 8" in (tmp_path / "run/train.log").read_text()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 20)
