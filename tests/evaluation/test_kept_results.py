"""What an evaluation keeps: the target's answers, and its result under a name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from evaluating import evaluate, kept_ids, write_stand_ins
from harness import settings_from, train_here
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from tiny import ROOT, make_target, write_jsonl
from transformers import AutoModelForCausalLM

from dflash_ddp import api, report
from dflash_ddp.core.errors import UserError
from dflash_ddp.evaluation.answers import AnswerStore
from dflash_ddp.evaluation.suites import suites_for_drafter
from dflash_ddp.reporting.model_card import write_card

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture(scope="module")
def other(small, tmp_path_factory):
    return (
        train_here(tmp_path_factory.mktemp("other") / "theirs", *small, "train.steps=2", "drafter.kind=dspark")
        / "drafter"
    )


def kept(run):
    return {path.stem: json.loads(path.read_text()) for path in run.glob("evaluations/*.json")}


def test_other_prompts_and_another_drafter_are_each_kept_with_name_data_and_drafter(run, other, tmp_path, capsys):
    prompts = write_jsonl(tmp_path / "two.jsonl", [{"prompt": "One?"}, {"prompt": "Two?"}])
    first, second = evaluate(run), evaluate(run, f"evaluate.path={prompts}", "evaluate.name=my two")
    third = evaluate(run, f"drafter.path={other}")
    results, output = kept(run), capsys.readouterr().out
    assert set(results) == {first.name, "my two", third.name} and third.name.startswith("theirs-step-2-held_out")
    assert results["my two"]["suites"][0]["source"]["path"] == str(prompts)
    assert first.drafter_checksum == second.drafter_checksum != results[third.name]["drafter_checksum"]
    assert json.loads((run / "evaluation.json").read_text()) == results[third.name]
    assert not (run / "evaluation.previous.json").exists()
    header, held_out, two = output.rpartition("evaluated in")[2].splitlines()[1:4]
    assert header.endswith("theirs step 2") and (held_out.count("±"), two.count("±")) == (2, 1)
    card = (train_here(run) / "drafter/README.md").read_text()
    assert all(name in card for name in (first.name, "my two", "two.jsonl", "held_out")) and third.name not in card


def test_a_name_that_is_taken_by_another_question_loses_nothing_and_is_not_inherited(small, tmp_path):
    run = train_here(
        tmp_path / "run", *small, "train.steps=1", "evaluate.prompts=1", "evaluate.max_new_tokens=3", "evaluate.name=a"
    )
    for _ in range(2):
        evaluate(run, "evaluate.name=a")
    unnamed = evaluate(run, "evaluate.prompts=3")
    assert {name: each["prompts"] for name, each in kept(run).items()} == {"a": 2, "a.2": 1, unnamed.name: 3}


def test_answers_are_the_targets_greedy_ones_and_are_generated_once(run, other, tiny_target, capsys):
    first, model = evaluate(run), AutoModelForCausalLM.from_pretrained(tiny_target)
    for ((prompt, answer),) in kept_ids(run):
        assert model.generate(torch.tensor([prompt]), max_new_tokens=6)[0].tolist() == prompt + answer
    assert "Answered 2/2" in capsys.readouterr().out
    assert evaluate(run).by_drafts == first.by_drafts and evaluate(run, f"drafter.path={other}").prompts == 2
    assert "Answered" not in capsys.readouterr().out
    assert first.decoded == first.decoded | {"exact": first.decoded["acceptance_length"], "same_text": True}


def test_answers_are_not_reused_for_a_target_that_has_changed_in_place(run, tmp_path):
    target = make_target(tmp_path / "target")
    evaluate(run, f"target.name={target}")
    make_target(target, initializer_range=0.5)
    assert evaluate(run, f"target.name={target}").decoded["same_text"] and len(kept_ids(run)) == 4


def test_answers_survive_a_drafter_that_fails_to_load(run, tmp_path):
    broken = shutil.copytree(run / "drafter", tmp_path / "broken")
    (broken / "provenance.json").unlink()
    weights = load_file(broken / "model.safetensors")
    del weights["norm.weight"]
    save_file(weights, broken / "model.safetensors")
    with pytest.raises(UserError, match=r"norm\.weight"):
        evaluate(run, f"drafter.path={broken}")
    assert len(kept_ids(run)) == 2


def test_sampled_answers_depend_on_the_seed_and_not_on_the_batch(run, monkeypatch):
    def answers(*keys):
        shutil.rmtree(run / "evaluations", ignore_errors=True)
        found = evaluate(run, "evaluate.temperature=1", "evaluate.prompts=4", "evaluate.max_new_tokens=20", *keys)
        return kept_ids(run), found.by_drafts

    usual = answers()
    assert answers("regenerate.batch_size=1") == usual != answers("seed=1")
    monkeypatch.setattr("dflash_ddp.evaluation.answers.room_to_batch", lambda *_: "the test says so")
    assert answers("regenerate.batch_size=3") == usual


def test_answers_of_one_token_give_no_result(run, tiny_target, tmp_path, capsys):
    target = shutil.copytree(tiny_target, tmp_path / "target")
    (target / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(272))}))
    assert evaluate(run, f"target.name={target}").acceptance_length is None
    assert "nothing was drafted" in capsys.readouterr().out
    report.main(settings_from(f"output_dir={run}"))


def test_the_hubs_own_reader_finds_each_suite_on_the_card(run, tmp_path):
    found = evaluate(run, "evaluate.suites=[gsm8k,mbpp]", f"evaluate.suite_dir={write_stand_ins(tmp_path / 'suites')}")
    results = ModelCard.load(run / "drafter/README.md").data.eval_results
    assert [(each.dataset_type, each.dataset_config, each.dataset_split, each.metric_value) for each in results] == [
        ("openai/gsm8k", "main", "test", round(found.suites[0]["acceptance_length"], 3)),
        ("google-research-datasets/mbpp", "sanitized", "test", round(found.suites[1]["acceptance_length"], 3)),
    ]
    assert str(tmp_path) not in (run / "drafter/README.md").read_text()


@pytest.mark.parametrize(
    "name", ["~/model", "./model", "../a/model", "/a/model", "run/model", "a/b/model", "Qwen/Qwen3-8B"]
)
def test_only_a_hub_name_is_the_base_model(name, run, monkeypatch):
    monkeypatch.chdir(run.parent)
    provenance = run / "drafter/provenance.json"
    provenance.write_text(json.dumps(json.loads(provenance.read_text()) | {"target": name}))
    write_card(settings_from(f"output_dir={run}"))
    assert ModelCard.load(run / "drafter/README.md").data.base_model == (name if name.startswith("Qwen") else None)


def test_a_target_given_under_the_home_folder_is_no_base_model(small, tiny_target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny_target.parent))
    run = train_here(tmp_path / "run", *small, "train.steps=1", f"target.name='~/{tiny_target.name}'")
    assert ModelCard.load(run / "drafter/README.md").data.base_model is None
    assert f"vllm serve {tiny_target} " in (run / "train.log").read_text()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_results_of_every_format_are_reported_and_outlive_later_ones(version, run):
    shutil.copytree(FIXTURES / f"evaluation_{version}", run, dirs_exist_ok=True)
    old = json.loads((run / "evaluation.json").read_text())
    report.main(settings_from(f"output_dir={run}"))
    assert f"<b>{old['acceptance_length']:.2f}" in (run / "report.html").read_text()
    for count in (1, 2, 3):
        evaluate(run, f"evaluate.prompts={count}")
    assert len(kept(run)) == 4 and sum(each.items() >= old.items() for each in kept(run).values()) == 1


@pytest.mark.parametrize("fixture", ["evaluation_2", "evaluation_3"])
def test_answers_of_every_format_open_and_newer_files_are_left_alone(fixture, run):
    (file,) = FIXTURES.glob(f"{fixture}/evaluations/answers/*.json")
    shutil.copytree(FIXTURES / fixture, run, dirs_exist_ok=True)
    shutil.rmtree(run / "evaluations/answers")
    evaluate(run)
    (answers,) = run.glob("evaluations/answers/*.json")
    shutil.copy(file, answers)
    settings = api.load_settings(f"output_dir={run}", "evaluate.prompts=2", "evaluate.max_new_tokens=6")
    (suite,) = suites_for_drafter(settings, run / "drafter")
    assert [case.turns for case in AnswerStore(settings).with_kept(suite).cases] == kept_ids(run)
    for path in (answers, next(run.glob("evaluations/*.json"))):
        newer = json.dumps(json.loads(path.read_text()) | {"format_version": 99})
        path.write_text(newer)
        with pytest.raises(UserError, match=f"{path.name} was written by a newer"):
            evaluate(run)
        assert path.read_text() == newer


@pytest.mark.parametrize("version", [1, 3])
def test_a_result_that_only_the_previous_file_holds_moves_in_with_the_others(version, run):
    previous = Path(shutil.copy(FIXTURES / f"evaluation_{version}/evaluation.json", run / "evaluation.previous.json"))
    old = json.loads(previous.read_text())
    if version == 1:  # That format had no other place for it, so it is shown from there.
        report.main(settings_from(f"output_dir={run}"))
        assert "<h3>earlier-" in (run / "report.html").read_text()
    evaluate(run)
    (name,) = [name for name, result in kept(run).items() if result["inputs"] == old["inputs"]]
    assert kept(run)[name]["acceptance_length"] == old["acceptance_length"]
    assert f"<h3>{name}</h3>" in (run / "report.html").read_text()
    assert not previous.exists()


def test_a_previous_file_that_is_only_a_copy_is_removed(run):
    first = evaluate(run)
    previous = Path(shutil.copy(run / "evaluation.json", run / "evaluation.previous.json"))
    second = evaluate(run, "evaluate.prompts=1")
    assert set(kept(run)) == {first.name, second.name}
    assert not previous.exists()
