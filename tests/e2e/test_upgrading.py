"""Runs that an earlier release stops and this one resumes. The earlier one comes from the repository's history."""

import io
import re
import subprocess
import sys
import tarfile

import pytest
from harness import assert_same_run, change_the_reader, train_here
from tiny import ROOT, environment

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


def test_every_command_key_default_and_file_of_its_reference_is_still_offered(earlier):
    def offered(root):
        page = (root / "docs/reference.md").read_text()
        return {
            *re.findall(r"^\| `[^|]*(?=\|)", page, re.MULTILINE),
            *re.findall(r"^\| `[^|]*\| `[^|]*` \|", page, re.MULTILINE),
        }

    assert len(offered(earlier)) > 150
    # This default follows the GPU's memory, and on a CPU is still 32. It decides the speed, and a seed's draws.
    assert offered(earlier) - offered(ROOT) == {"| `regenerate.batch_size` | `32` |"}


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
