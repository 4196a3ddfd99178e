"""Runs that an earlier release stops and this one resumes. The earlier one comes from the repository's history."""

import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness import assert_same_run, change_the_reader, column, contents, crash_after, train_here
from tiny import ROOT, environment, make_chats, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.generation.regeneration import regenerate

FIRST, SECOND = "e73715a", "6558c5f"
STOPPING = """
import runpy
from dflash_ddp.monitor.metrics import Metrics

record = Metrics.record
Metrics.record = lambda metrics, line: exit() if line["step"] == 10 else record(metrics, line)
runpy.run_module("dflash_ddp.train", run_name="__main__")
"""
RECIPES = {"paper": (), "dflash2": ("drafter.kind=dflash2", "train.loss=kl", "train.optimizer=muon")}


# What a user of the second release leaves behind, with no recipe named. Step 6 ends one run, as a kill would.
WORKING = """
import json, sys
from dflash_ddp import api
from dflash_ddp.generation.regeneration import regenerate
from dflash_ddp.training.step_logger import StepLogger

def settings(*more):
    return api.load_settings(*json.loads(sys.argv[1]), *more)

api.train(settings("output_dir=unbroken"))
regenerate(settings("regenerate.out=answers.jsonl"))
api.capture(settings("data.path=answers.jsonl", "features.path=states", "output_dir=captured"))
record = StepLogger.record
StepLogger.record = lambda logger, step: exit() if logger.state.step == 5 else record(logger, step)
api.train(settings("output_dir=stopped"))
"""


def checkout(release, folder):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {release}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def earlier(tmp_path):
    return checkout(FIRST, tmp_path / "old")


@pytest.fixture
def small(small):
    return tuple(key for key in small if not key.startswith("recipe="))


@pytest.fixture(scope="module")
def left_behind(tiny_target, tmp_path_factory):
    """The folder, and the keys of all commands that were given in it."""
    folder = tmp_path_factory.mktemp("second release")
    write_jsonl(folder / "prompts.jsonl", [{"prompt": f"Question {number}?"} for number in range(30)])
    keys = [f"target.name={tiny_target}", "data.path=prompts.jsonl", "device=cpu", "compile.enabled=false"]
    keys += ["train.steps=8", "checkpoint.every=2", "regenerate.max_new_tokens=12", "evaluate.max_new_tokens=8"]
    keys += ["train.rows_per_step=1", "evaluate.decoded=1"]
    code = environment(PYTHONPATH=str(checkout(SECOND, folder / "old")))
    subprocess.run([sys.executable, "-c", WORKING, json.dumps(keys)], cwd=folder, env=code, check=True)
    return folder, keys


@pytest.fixture
def same_keys(left_behind, monkeypatch):
    """In that folder, where any generation now fails."""
    monkeypatch.chdir(left_behind[0])
    monkeypatch.setattr("dflash_ddp.generation.replicas.answer_locally", lambda *_: pytest.fail("it generates again"))
    return left_behind[1]


def test_a_run_that_the_second_release_stopped_with_no_recipe_resumes_bit_for_bit(same_keys, capsys):
    train_here("stopped", *same_keys)
    assert "Resuming from step 4" in capsys.readouterr().out
    assert_same_run("stopped", "unbroken", 8)
    assert "recipe: smollm2" in Path("stopped/config.yaml").read_text()


def test_its_finished_run_keeps_its_export_and_its_evaluation(same_keys):
    weights, (then,) = (
        Path("unbroken/drafter/model.safetensors").read_bytes(),
        Path().glob("unbroken/evaluations/*.json"),
    )
    result = json.loads(then.read_text())
    assert api.train(api.load_settings(*same_keys, "output_dir=unbroken")).evaluation.rounds == result["rounds"]
    again = api.evaluate(api.load_settings("output_dir=unbroken"))
    assert (again.acceptance_length, again.trained_on) == (result["acceptance_length"], 0)
    assert Path("unbroken/drafter/model.safetensors").read_bytes() == weights
    kept = [json.loads(path.read_text()) for path in Path().glob("unbroken/evaluations/*.json")]
    assert result["written"] in [each["written"] for each in kept]


def test_its_answers_are_adopted_and_its_stored_states_train_a_drafter(same_keys):
    answers = Path("answers.jsonl").read_bytes()
    regenerate(api.load_settings(*same_keys, "regenerate.out=answers.jsonl"))
    assert Path("answers.jsonl").read_bytes() == answers
    keys = *same_keys, "data.path=answers.jsonl", "features.path=states", "evaluate.prompts=0"
    train_here("by auto", *keys, "train.steps=1")
    assert json.loads(Path("by auto/drafter/config.json").read_text())["target_layer_ids"] == [1, 3]
    train_here("from states", *keys, "recipe=smollm2")
    assert column("from states", "loss") == pytest.approx(column("unbroken", "loss"), rel=0.02)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_every_command_key_and_file_of_its_reference_is_still_offered(release, tmp_path):
    def offered(root):
        first_cells = re.findall(r"^\| (`[^|]*) \|", (root / "docs/reference.md").read_text(), re.MULTILINE)
        return {name for cell in first_cells for name in cell.split(", ")}

    earlier = checkout(release, tmp_path)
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
