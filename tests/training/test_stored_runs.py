"""What users have on disk must open in every later release. The fixtures are never remade: a new format adds one.

run_v1 holds a random target, its data, and a run that stopped at step 2 of 5 and was exported there. losses.json is
from the same run, unbroken.
"""

import json
import shutil
from pathlib import Path

import pytest
from harness import column, settings_from, train_here
from tiny import ROOT

from dflash_ddp import evaluate
from dflash_ddp.core.errors import UserError


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/run_v1", tmp_path / "copy"))


def evaluate_export():
    evaluate.main(settings_from("output_dir=run", "evaluate.prompts=1", "evaluate.max_new_tokens=8", export=True))
    return json.loads(Path("run/evaluation.json").read_text())


def test_a_checkpoint_of_format_1_resumes_under_the_settings_that_it_was_made_with(capsys):
    train_here("run")
    assert "Resuming from step 2" in capsys.readouterr().out
    assert column("run", "loss") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-4)


def test_an_export_of_format_1_decodes_and_can_be_trained_further():
    assert evaluate_export()["identical"] == 1
    keys = "target.name=target", "data.path=chats.jsonl", "compile.enabled=false", "evaluate.prompts=0", "train.steps=1"
    train_here("further", "drafter.init=run/drafter", "device=cpu", *keys)
    assert json.loads(Path("further/drafter/config.json").read_text())["num_hidden_layers"] == 1


@pytest.mark.parametrize(
    ("name", "opens"),
    [("checkpoints/step_2/state.json", lambda: train_here("run")), ("drafter/provenance.json", evaluate_export)],
)
def test_a_newer_format_is_refused_and_left_alone(name, opens):
    Path("run", name).write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="newer dflash_ddp; upgrade"):
        opens()
    assert Path("run", name).read_text() == '{"format_version": 3}'
