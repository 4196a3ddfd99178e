"""Runs that an earlier release stops and this one resumes. The earlier one comes from the repository's history."""

import io
import subprocess
import sys
import tarfile

import pytest
from harness import assert_same_run, change_the_reader, train_here
from tiny import ROOT, environment

RELEASE = "e73715a"
STOPPING = """
import runpy
from dflash_ddp.pipeline.ledger import Ledger

record = Ledger.record
Ledger.record = lambda ledger, step: exit() if ledger.state.step == 9 else record(ledger, step)
runpy.run_module("dflash_ddp.train", run_name="__main__")
"""
RECIPES = {"paper": (), "dflash2": ("drafter.kind=dflash2", "train.loss=kl", "train.optimizer=muon")}


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
def test_it_ends_with_the_very_weights_that_the_earlier_release_reaches(keys, compiled, small, tmp_path, monkeypatch):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    keys = (*small, *keys, "checkpoint.every=4", f"compile.enabled={compiled}", f"compile.cache_dir={tmp_path}/cache")
    for name, program in {"unbroken": ["-m", "dflash_ddp.train"], "run": ["-c", STOPPING]}.items():
        line = [sys.executable, *program, *keys, f"output_dir={tmp_path / name}"]
        subprocess.run(line, cwd=tmp_path / "old", env=environment(PYTHONPATH=str(tmp_path / "old")), check=True)
    change_the_reader(monkeypatch)
    train_here(tmp_path / "run")
    assert "Resuming from step 8" in (tmp_path / "run/train.log").read_text()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 20)
