import json
import runpy
import sys

import pytest
import torch
from drafters import export_to
from families import CPU, build, save, saved
from tiny import TEMPLATE, chat, make_tokenizer, write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.config.training_keys import DrafterSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation import acceptance as evaluation
from dflash_ddp.evaluation.acceptance import evaluate_share
from dflash_ddp.evaluation.prompts import evaluation_prompts
from dflash_ddp.evaluation.results import PromptResult, write_evaluation

QUESTIONS = ["One?", "And two?", "Three, then?"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A target whose template shows its variables, an export that records them, and a file of prompts."""
    folder = tmp_path_factory.mktemp("trained")
    target = save(build("qwen3"), folder / "my-target")
    make_tokenizer(TEMPLATE + "{{ enable_thinking }} {{ mood }}").save_pretrained(target.name)
    spec = DrafterSpec.for_target(DrafterSettings(layers=1, block_size=4), load_facts(target), 271)
    recorded = {"target": target.name, "revision": None, "thinking": False, "template_kwargs": {"mood": "calm"}}
    torch.manual_seed(0)
    export_to(folder / "drafter", spec, Drafter(spec).state_dict(), **recorded)
    write_jsonl(folder / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS])
    return folder


@pytest.fixture
def settings(trained, tmp_path):
    settings = Settings(output_dir=str(tmp_path), device="cpu")
    settings.target.name, settings.drafter.path = str(trained / "my-target"), str(trained / "drafter")
    settings.evaluate.path, settings.evaluate.max_new_tokens = str(trained / "prompts.jsonl"), 12
    return settings


@pytest.fixture
def command(trained, tmp_path, monkeypatch):
    """Runs the command in this process, and returns the prompts that it decoded, as text."""
    prompts = []

    def watched(settings, drafter, device, given, *split):
        prompts.extend(make_tokenizer().batch_decode(given))
        return evaluate_share(settings, drafter, device, given, *split)

    def start(*overrides):
        usual = [f"drafter.path={trained / 'drafter'}", "device=cpu", "evaluate.max_new_tokens=6"]
        monkeypatch.setattr(sys, "argv", ["evaluate", *usual, *overrides])
        runpy.run_module("dflash_ddp.evaluate", run_name="__main__")
        return prompts

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "evaluate_share", watched)
    return start


def test_the_command_takes_the_target_and_the_mode_from_the_export(command, trained, tmp_path, capsys):
    prompts = command(f"evaluate.path={trained / 'prompts.jsonl'}", "evaluate.prompts=2")
    assert prompts == [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\nFalse calm" for q in QUESTIONS[:2]]
    report = json.loads((tmp_path / "runs" / "my-target" / "evaluation.json").read_text())
    assert report["identical"] == 1 and report["prompts"] == 2
    assert f"Acceptance length {report['acceptance_length']:.2f}" in capsys.readouterr().out


def test_what_the_user_gives_overrides_the_export(command, trained):
    given = ["data.thinking=true", "+data.template_kwargs.mood=brisk", "evaluate.prompts=1"]
    assert command(f"evaluate.path={trained / 'prompts.jsonl'}", *given)[0].endswith("True brisk")


def test_a_drafter_that_does_not_fit_the_target_is_refused_by_name(command, tmp_path):
    other = save(build("qwen3", hidden_size=32), tmp_path / "other").name
    with pytest.raises(SystemExit, match=r"does not fit target.name: it needs a hidden size of 64, not 32"):
        command(f"target.name={other}")


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ([], "set evaluate.path"),
        (["evaluate.path=nowhere.jsonl"], "evaluate.path.*nowhere.jsonl"),
        (["drafter.path=nowhere"], "nowhere does not hold a drafter"),
        (["target.gpus=2"], "target.gpus=2 needs torchrun"),
    ],
)
def test_a_mistake_names_its_key(command, overrides, named):
    with pytest.raises(SystemExit, match=named):
        command(*overrides)


def test_a_prompt_is_the_conversation_through_its_last_question(settings, tmp_path):
    two_turns = {"messages": chat("a", "b")["messages"] + chat("c", "d")["messages"]}
    settings.evaluate.path = str(write_jsonl(tmp_path / "prompts.jsonl", [two_turns, {"turns": ["e", "f"]}]))
    settings.target = saved("qwen3")
    asked = [two_turns["messages"][:3], chat("e", "")["messages"][:1]]
    expected = make_tokenizer().apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    assert evaluation_prompts(settings) == expected


def test_without_a_file_the_held_out_conversations_are_used(settings, tiny_chats):
    settings.target, settings.evaluate.path, settings.data.path = saved("qwen3"), None, str(tiny_chats)
    settings.data.holdout, settings.evaluate.prompts = 4, 3
    prompts = make_tokenizer().batch_decode(evaluation_prompts(settings))
    assert len(prompts) == 3 and all(prompt.endswith(".<|im_end|>\n<|im_start|>assistant\n") for prompt in prompts)
    settings.data.holdout = 0
    assert evaluation_prompts(settings) == []


def test_a_prompt_that_does_not_fit_the_target_is_skipped_at_once(settings, tmp_path, tokenized):
    rows = [{"prompt": "x" * 40_000}, {"prompt": "word " * 4_000_000}, {"prompt": "Hi"}]
    settings.target, settings.evaluate.path = saved("qwen3"), str(write_jsonl(tmp_path / "prompts.jsonl", rows))
    [prompt] = make_tokenizer().batch_decode(evaluation_prompts(settings))
    assert "Hi" in prompt and max(tokenized) < 20_000
    write_jsonl(tmp_path / "prompts.jsonl", rows[:2])
    with pytest.raises(UserError, match="fits the target"):
        evaluation_prompts(settings)


def test_an_empty_file_of_prompts_is_refused(settings, tmp_path):
    settings.evaluate.path = str(write_jsonl(tmp_path / "empty.jsonl", []))
    with pytest.raises(UserError, match=r"evaluate\.path"):
        evaluation_prompts(settings)


def test_sampled_results_depend_on_the_seed_and_not_on_the_split(settings):
    settings.evaluate.temperature, prompts = 1.0, evaluation_prompts(settings)

    def rounds(*split):
        return {
            each.prompt: each.rounds for each in evaluate_share(settings, settings.drafter.path, CPU, prompts, *split)
        }

    whole = rounds()
    assert whole == rounds(0, 2) | rounds(1, 2) and rounds(3, 4) == {}
    settings.seed = 1
    assert whole != rounds()


def result(rounds, identical=True):
    times = {"seconds": 2.0, "plain_tokens": sum(rounds), "plain_seconds": 5.0}
    return PromptResult(0, "cuda", drafts=3, rounds=rounds, identical=identical, sample=None, **times)


def written(settings, results):
    write_evaluation(settings, settings.drafter.path, [], results)
    return json.loads(settings.run_dir.evaluation.read_text())


def test_the_report_pools_all_rounds(settings):
    report = written(settings, [result([4]), result([1, 2, 1], identical=False)])
    expected = dict(acceptance_length=2, by_position=[0.5, 0.25, 0.25], identical=0.5)
    assert report.items() >= (expected | dict(tokens_per_second=2, plain_tokens_per_second=0.8)).items()


def test_answers_of_one_token_give_no_results(settings):
    assert written(settings, [result([])])["acceptance_length"] is None
