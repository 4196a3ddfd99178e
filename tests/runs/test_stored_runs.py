"""What users have on disk must open in every later release. The fixtures are never remade: a new format adds one.

run_v1 holds a random target, its data, and a run that stopped at step 2 of 5 and was exported there. losses.json is
from the same run, unbroken. run_v1_corpus is the corpus that release made for it, and run_v2 the same run in format 2.
run_v3 is another run on that target, by recipe=auto, with losses of its own. So is run_v4, with YaRN and chunks,
run_v5, which started from a drafter with attention biases and llama3 RoPE, and run_v6, with the feature loss.
run_v7 was stopped while its generators had yet to announce the second of its two segments.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from harness import assert_same_run, change_the_reader, column, crash_after, settings_from, train_here
from omegaconf import OmegaConf
from tiny import ROOT

from dflash_ddp import evaluate
from dflash_ddp.cli.layers import Layer
from dflash_ddp.config import DEFAULTS, Settings
from dflash_ddp.config.stored import BEFORE_THE_KEY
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
    Path("run", name).write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer dflash_ddp; upgrade"):
        opens()
    assert Path("run", name).read_text() == '{"format_version": 99}'


@pytest.fixture
def with_its_corpus():
    shutil.copytree(ROOT / "tests/fixtures/run_v1_corpus", "run/corpus")


def test_a_run_of_format_1_keeps_its_corpus_when_the_reader_changes(with_its_corpus, monkeypatch):
    unchanged = train_here(shutil.copytree("run", "unchanged"), "train.steps=5")
    change_the_reader(monkeypatch)
    crash_after(3, "run", "checkpoint.every=1", "target.name=./target/")
    assert json.loads(Path("run/checkpoints/step_3/state.json").read_text())["format_version"] == 7
    assert_same_run(train_here("run"), unchanged, 5)


def test_a_run_of_format_1_still_refuses_other_data_and_other_weights(with_its_corpus):
    Path("fewer.jsonl").write_text(Path("chats.jsonl").read_text().partition("\n")[2])
    with pytest.raises(UserError, match="the data, the tokenizer or the chat template has changed"):
        train_here("run", "data.path=fewer.jsonl")
    weights = Path("target/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="weights have changed"):
        train_here("run")


def test_a_run_of_format_1_whose_template_prints_the_date_and_whose_corpus_is_gone_is_told_so():
    template = Path("target/chat_template.jinja")
    template.write_text("{{ strftime_now('%d') }}" + template.read_text())
    with pytest.raises(UserError, match="gone or damaged, and the chat template prints the date"):
        train_here("run")


def test_a_checkpoint_of_format_2_resumes_whatever_the_reader_has_become(monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/fixtures/run_v2", "second")
    change_the_reader(monkeypatch)
    train_here("second")
    assert "Resuming from step 2" in capsys.readouterr().out
    assert column("second", "loss") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-4)


def test_every_key_is_stored_by_the_first_release_or_has_a_value_for_runs_from_before_it():
    first = Layer.of_sections("the fixture", yaml.safe_load(Path("run/config.yaml").read_text())).values
    assert set(DEFAULTS) - set(first) == set(BEFORE_THE_KEY)


def test_a_run_resumes_as_it_began_when_the_defaults_of_later_keys_change(monkeypatch):
    changed = {"train.initialization": "target", "train.momentum": 0.5, "drafter.mlp_size": 48, "train.min_steps": 99}
    for name, value in changed.items():
        monkeypatch.setitem(DEFAULTS, name, value)
    monkeypatch.setattr("dflash_ddp.cli.layers._SCHEMA", OmegaConf.structured(Settings().with_values(changed)))
    assert settings_from().drafter.mlp_size == 48
    train_here("run")
    assert column("run", "loss") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-4)
    assert settings_from("output_dir=run").train.min_steps == 0


def test_a_key_that_came_after_a_run_began_cannot_change_it():
    with pytest.raises(UserError, match=r"train\.initialization=target would change the run"):
        train_here("run", "train.initialization=target")


@pytest.mark.parametrize("fixture", ["run_v3", "run_v4", "run_v5", "run_v6", "run_v7"])
def test_a_later_checkpoint_resumes_with_its_feature_scale_optimizer_state_and_rope(fixture, capsys):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, "third")
    train_here("third")
    assert "Resuming from step 2" in capsys.readouterr().out
    assert column("third", "loss") == pytest.approx(json.loads(Path("third/losses.json").read_text()), rel=1e-4)
