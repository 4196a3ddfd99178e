"""The `evaluate` command on a drafter that lies in no run."""

import json
import runpy
import sys

import pytest
import torch
from drafters import export_to
from evaluating import kept_turns
from families import build, save
from tiny import TEMPLATE, make_tokenizer, write_jsonl

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec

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
def command(trained, tmp_path, monkeypatch):
    """Runs the command in this process, and returns the prompts that it decoded, as text."""

    def start(*overrides):
        usual = [f"drafter.path={trained / 'drafter'}", "device=cpu", "evaluate.max_new_tokens=6"]
        monkeypatch.setattr(sys, "argv", ["evaluate", *usual, *overrides])
        runpy.run_module("dflash_ddp.evaluate", run_name="__main__")
        return [prompt for ((prompt, _),) in kept_turns(tmp_path / "runs/my-target")]

    monkeypatch.chdir(tmp_path)
    return start


def test_the_command_takes_the_target_and_the_mode_from_the_export(command, trained, tmp_path, capsys):
    prompts = command(f"evaluate.path={trained / 'prompts.jsonl'}", "evaluate.prompts=3")
    assert prompts == [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\nFalse calm" for q in QUESTIONS]
    report = json.loads((tmp_path / "runs" / "my-target" / "evaluation.json").read_text())
    assert report["identical"] == 1 and report["prompts"] == 3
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
        (["evaluate.suites=[aime]"], "aime, which is none of gsm8k"),
        (["evaluate.suites=[mbpp]", "evaluate.suite_dir=nowhere"], "evaluate.suite_dir=nowhere must hold one file"),
        (["evaluate.name=../up"], "evaluate.name=../up cannot name a file"),
        (["evaluate.drafts=[0]"], "evaluate.drafts"),
        (["evaluate.concurrency=[0]"], "evaluate.concurrency"),
        (["evaluate.group_by=topic"], "evaluate.group_by names a column of evaluate.path"),
        (["target.gpus=2"], "target.gpus=2 needs torchrun"),
    ],
)
def test_a_mistake_names_its_key(command, overrides, named):
    with pytest.raises(SystemExit, match=named):
        command(*overrides)
