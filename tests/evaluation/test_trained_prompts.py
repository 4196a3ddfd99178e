"""No evaluation measures a drafter on prompts that it was trained on."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from evaluating import kept_turns, score
from harness import SMALL, contents, train_here
from preparing import sequences_of
from real_templates import agent_trace, tokenizer_for
from tiny import ROOT, chat, make_tokenizer, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.templates.chat_template import Template, prompt_ids, template_of
from dflash_ddp.evaluation.trained_prompts import TrainedPrompts

FIXTURES = ROOT / "tests/fixtures"
QUICK = "train.steps=1", "evaluate.max_new_tokens=3", "evaluate.decoded=0", "evaluate.drafts=[]"
NEW = ["Name a river.", "Name a lake."]


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def prompts_file(path, questions):
    return write_jsonl(path, [{"prompt": question} for question in questions])


def questions_in(texts):
    return {re.findall(r"user\n(.*?)<\|im_end", text)[-1] for text in texts}


def held_out(run):
    (file,) = run.glob("corpus/*/held_out.json")
    return questions_in(map(make_tokenizer().decode, json.loads(file.read_text())))


def asked(run):
    return questions_in(prompt for turns in kept_turns(run) for prompt, _ in turns)


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture(scope="module")
def everything(tiny_chats):
    return [row["messages"][0]["content"] for row in read_jsonl(tiny_chats)]


@pytest.fixture(scope="module")
def seen(everything, unbroken):
    return sorted(set(everything) - held_out(unbroken))


@pytest.fixture(scope="module")
def from_prompts(tiny_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_prompts")
    chats = write_jsonl(folder / "chats.jsonl", [chat(f"Say {n}.", f"It is {n}.") for n in range(10)])
    prompts = prompts_file(folder / "prompts.jsonl", [f"Guess {n}." for n in range(10)])
    keys = f"target.name={tiny_target}", f"data.path=[{chats},{prompts}]", "regenerate.max_new_tokens=4"
    return train_here(folder / "run", *SMALL, *QUICK, *keys)


def test_trained_prompts_are_left_out_before_the_sample_is_drawn_and_are_counted(run, everything, tmp_path, capsys):
    file = prompts_file(tmp_path / "all.jsonl", [*everything, *NEW])
    found = score(run, f"evaluate.path={file}", "evaluate.prompts=6")
    assert asked(run) == held_out(run) | set(NEW)
    assert (found.trained_on, found.prompts, found.training_known) == (36, 6, "all")
    assert "36 prompts that the drafter was trained on" in capsys.readouterr().out


def test_with_none_left_the_command_fails_and_changes_nothing(run, seen, tmp_path):
    before = contents(run)
    with pytest.raises(UserError, match=r"trained on all 36 prompts of seen.jsonl.*evaluate\.path"):
        score(run, f"evaluate.path={prompts_file(tmp_path / 'seen.jsonl', seen)}")
    assert contents(run) == before


def test_a_run_whose_evaluation_has_none_left_says_so_before_it_trains_and_still_ends_well(
    small, seen, tmp_path, capsys
):
    keys = f"evaluate.path={prompts_file(tmp_path / 'seen.jsonl', seen)}", "evaluate.prompts=2"
    result = api.train(api.load_settings(*small, *QUICK, *keys, f"output_dir={tmp_path / 'run'}"))
    assert result.evaluation is None and (result.drafter / "model.safetensors").exists()
    assert "will end without an evaluation" in capsys.readouterr().out.partition("Steps:")[0]


def test_a_standard_suite_loses_its_trained_prompts_and_the_others_are_still_measured(run, seen, tmp_path):
    prompts_file(tmp_path / "mbpp.jsonl", seen[:3])
    write_jsonl(tmp_path / "mt_bench.jsonl", [{"prompt": [seen[0], "Why?"]}, {"prompt": NEW}])
    found = score(run, "evaluate.suites=[mbpp,mt_bench]", f"evaluate.suite_dir={tmp_path}")
    assert [(suite["trained_on"], suite["prompts"]) for suite in found.suites] == [(3, 0), (2, 2)]
    assert asked(run) == set(NEW)


def test_a_conversation_goes_on_behind_its_trained_turns(run, seen, tmp_path):
    messages = [system("Be kind."), *chat(seen[0], "Done.")["messages"], *chat(NEW[0], "Po.")["messages"], user(NEW[1])]
    found = score(run, f"evaluate.path={write_jsonl(tmp_path / 'log.jsonl', [{'messages': messages}])}")
    render = make_tokenizer().apply_chat_template
    expected = [render(each, add_generation_prompt=True, tokenize=False) for each in (messages[:4], messages)]
    assert [prompt for prompt, _ in kept_turns(run)[0]] == expected and found.trained_on == 1


def test_a_copy_of_the_export_meets_the_held_out_prompts_that_the_run_recorded(from_prompts, tmp_path):
    run = shutil.copytree(from_prompts, tmp_path / "run")
    copy, expected = shutil.copytree(run / "drafter", tmp_path / "copy"), held_out(run)
    (copy / "provenance.json").unlink()
    for name in ("corpus", "checkpoints"):
        shutil.rmtree(run / name)
    found = score(run, f"drafter.path={copy}", "evaluate.prompts=99")
    assert asked(run) == expected and (found.trained_on, found.training_known) == (0, "all")


@pytest.mark.parametrize("released", [False, True])
def test_a_moved_run_keeps_its_held_out_prompts_whatever_data_is_given(released, from_prompts, tmp_path):
    run = shutil.copytree(from_prompts, tmp_path / "run")
    if released:
        (run / "run_prompts.json").unlink()
    moved = shutil.copy(from_prompts.parent / "prompts.jsonl", tmp_path / "moved.jsonl")
    score(run, f"data.path={moved}", "evaluate.prompts=99")
    assert asked(run) == held_out(run)


def test_in_another_thinking_mode_the_held_out_prompts_are_the_same_questions(run):
    score(run, "data.thinking=false", "evaluate.prompts=99")
    assert asked(run) == held_out(run)


def test_another_runs_drafter_is_known_by_that_run_and_a_strangers_is_said_to_be_unknown(
    from_prompts, unbroken, seen, tmp_path, capsys
):
    run, keys = shutil.copytree(from_prompts, tmp_path / "run"), ["evaluate.prompts=9"]
    keys.append(f"evaluate.path={prompts_file(tmp_path / 'some.jsonl', [*seen[:2], NEW[0]])}")
    assert score(run, *keys, f"drafter.path={unbroken / 'drafter'}").trained_on == 2
    assert "not known" not in capsys.readouterr().out
    found = score(run, *keys, f"drafter.path={shutil.copytree(unbroken / 'drafter', tmp_path / 'stranger')}")
    assert (found.trained_on, found.training_known, found.prompts) == (None, "none", 3)
    assert "What the drafter was trained on is not known" in capsys.readouterr().out


def test_a_chain_of_fine_tunes_remembers_every_run_after_those_are_gone(small, run, seen, tmp_path):
    def fine_tune(name, init, questions, *keys):
        data = write_jsonl(tmp_path / f"{name}.jsonl", [chat(question, "So be it.") for question in questions])
        folder = train_here(tmp_path / name, *small, *QUICK, f"drafter.init={init}", f"data.path={data}", *keys)
        shutil.rmtree(init.parent)
        return folder

    second = fine_tune("second", run / "drafter", [NEW[0]])
    fresh = [f"Spell {n}." for n in range(20)]
    third = fine_tune("third", second / "drafter", [*seen[:20], *fresh], "data.holdout=8", "evaluate.prompts=8")
    assert asked(third) == held_out(third) - set(seen) != held_out(third)
    assert json.loads((third / "evaluation.json").read_text())["trained_on"] == len(held_out(third) & set(seen))
    found = score(third, f"evaluate.path={prompts_file(tmp_path / 'some.jsonl', [seen[-1], *NEW])}")
    assert (found.trained_on, found.prompts, found.training_known) == (2, 1, "all")


def test_a_fine_tune_of_a_strangers_drafter_does_not_claim_to_know_it_all(small, unbroken, tmp_path, capsys):
    stranger = shutil.copytree(unbroken / "drafter", tmp_path / "stranger")
    run = train_here(tmp_path / "run", *small, *QUICK, f"drafter.init={stranger}", "evaluate.prompts=1")
    assert json.loads((run / "evaluation.json").read_text())["training_known"] == "some"
    assert "Only a part of what the drafter was trained on is known" in capsys.readouterr().out


@pytest.mark.long
def test_a_fine_tune_of_an_earlier_release_is_followed_to_the_run_that_it_started_from(small, run, seen, tmp_path):
    data = write_jsonl(tmp_path / "new.jsonl", [chat(NEW[0], "The Po.")])
    tuned = train_here(tmp_path / "tuned", *small, *QUICK, f"drafter.init={run / 'drafter'}", f"data.path={data}")
    for folder in (run, tuned):
        (folder / "run_prompts.json").unlink()
    found = score(tuned, f"evaluate.path={prompts_file(tmp_path / 'some.jsonl', [seen[0], *NEW])}")
    assert (found.trained_on, found.prompts, found.training_known) == (2, 1, "some")


def test_the_export_holds_neither_the_prompts_nor_their_hashes(unbroken):
    recorded = json.loads((unbroken / "run_prompts.json").read_text())["trained"]
    published = b"".join(contents(unbroken / "drafter").values())
    assert recorded[:32].encode() not in published and b"Count " not in published


def test_another_programs_file_is_not_replaced_by_the_record(small, tmp_path):
    (file := tmp_path / "run_prompts.json").write_text('["Mine"]')
    with pytest.raises(UserError, match=r"run_prompts\.json"):
        train_here(tmp_path, *small)
    assert file.read_text() == '["Mine"]'


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "run_v1", tmp_path / "copy"))
    return Path("run")


@pytest.mark.parametrize(("fixture", "place"), [("run_v1_corpus", "corpus"), ("run_prompts_1", ".")])
def test_a_stored_run_knows_its_prompts_by_its_corpus_or_by_its_record(fixture, place, stored):
    shutil.copytree(FIXTURES / fixture, stored / place, dirs_exist_ok=True)
    held = len(json.loads(next(FIXTURES.glob("run_v1_corpus/*/held_out.json")).read_text()))
    found = score(stored, "evaluate.path=chats.jsonl", "evaluate.prompts=99")
    assert (found.trained_on, found.prompts) == (len(read_jsonl("chats.jsonl")) - held, held)


def test_a_stored_run_without_its_corpus_takes_no_other_datas_held_out_prompts(stored):
    write_jsonl("fewer.jsonl", read_jsonl("chats.jsonl")[1:])
    with pytest.raises(UserError, match=r"is gone, with its held-out prompts.*evaluate\.path"):
        score(stored, "data.path=fewer.jsonl")
    assert score(stored).training_known == "all"


def trained_on(tokenizer, rows, **data):
    sequences = [(np.array(ids), np.array(mask, bool)) for ids, mask in sequences_of(tokenizer, rows, **data)[0]]
    return TrainedPrompts.of_sequences(template_of(tokenizer, DataSettings(**data)), sequences)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen2_5", "llama3", "gptoss", "deepseekv3", "deepseekv3_v5", "glm4moe", "phi3"]
)
def test_a_question_is_the_same_under_another_system_prompt_and_thinking_mode(name):
    tokenizer, messages = tokenizer_for(name), agent_trace(2, 0, thinks=False)["messages"]
    trained = trained_on(tokenizer, [{"messages": messages}], thinking=True)
    template = template_of(tokenizer, DataSettings(thinking=False, template_kwargs={"reasoning_effort": "low"}))

    def holds(*turns):
        return trained.holds(template, prompt_ids(template, list(turns), None))

    assert holds(messages[1]) and holds(system("Other rules."), *messages[1:4]) and holds(messages[3])
    assert not holds(messages[0], user("Question 9?")) and not holds(*messages[:3], user("Question 9?"))


def test_a_question_that_many_system_prompts_share_tells_no_prompt_from_another():
    tokenizer, template = make_tokenizer(), Template(make_tokenizer(), {})
    asking = [[system(f"Report {n}."), user("Summarize it.")] for n in range(12)]
    trained = trained_on(tokenizer, [{"messages": [*each, chat("", "No.")["messages"][1]]} for each in asking[:10]])
    assert [trained.holds(template, prompt_ids(template, each, None)) for each in asking] == [True] * 10 + [False] * 2
