"""A newcomer's first contact: the list of commands, --help, and the suggestions for an unknown name."""

import re
import runpy
import sys

import pytest
from harness import settings_from
from manual import COMMANDS, check_commands
from tiny import ROOT

from dflash_ddp.cli.help import _NAMES_ELSEWHERE
from dflash_ddp.config import DEFAULTS
from dflash_ddp.core.errors import UserError

# runpy warns that a module which it runs has been imported already.
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


@pytest.fixture
def output_of(tmp_path, monkeypatch, capsys):
    """Return a function that runs a module as `python -m` does, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run_module(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    return run_module


def keys_in(help_text):
    return re.findall(r"^  ([\w.]+)=", help_text.partition("\nKeys")[2], re.MULTILINE)


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_the_package_lists_every_command_on_a_line(output_of, arguments):
    listed = re.findall(r"^  (\w+) +\S", output_of("dflash_ddp", *arguments), re.MULTILINE)
    modules = {path.stem for path in ROOT.glob("dflash_ddp/*.py")}
    assert sorted(listed) == sorted(modules - {"api", "__init__", "__main__"})


@pytest.mark.parametrize(("argument", "said"), [("train", r"-m dflash_ddp\.train"), ("seed=1", "takes no arguments")])
def test_the_package_refuses_to_run_a_command_and_says_how_to(output_of, argument, said):
    with pytest.raises(SystemExit, match=said):
        output_of("dflash_ddp", argument)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse_and_leads_to_all_the_keys(output_of, command):
    short = output_of(f"dflash_ddp.{command}", "--help")
    full = output_of(f"dflash_ddp.{command}", "--help", "all")
    assert check_commands(short.partition("\nKeys")[0]) >= 2
    assert set() < set(keys_in(short)) <= set(keys_in(full))
    assert ("--help all" in short) == (short != full)


def test_the_help_of_train_shows_a_few_keys_with_their_defaults_and_choices(output_of):
    short = output_of("dflash_ddp.train", "--help")
    assert {"target.name", "data.path", "train.lr"} <= set(keys_in(short))
    assert len(keys_in(short)) <= 12
    unwrapped = " ".join(short.split())
    assert "train.lr=<chosen by recipe=auto> The peak learning rate." in unwrapped
    assert "monitor.trackers=[] The" in unwrapped
    assert "One of auto, demo, long_context," in unwrapped
    assert "train.replay_lag" in keys_in(output_of("dflash_ddp.train", "--help", "all"))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.learning_rate=1e-4", "train.lr"),
        ("learning_rate=1e-4", "train.lr"),
        ("lr=1e-4", "train.lr"),
        ("--learning-rate=1e-4", "train.lr"),
        ("--num_train_epochs 3", "train.epochs"),
        ("epochs=3", "train.epochs"),
        ("train.max_steps=3", "train.steps"),
        ("batch_size=8", "train.rows_per_step"),
        ("train.per_device_train_batch_size=8", "train.rows_per_step"),
        ("model=Qwen/Qwen3-8B", "target.name"),
        ("model.name=Qwen/Qwen3-8B", "target.name"),
        ("--model_name_or_path Qwen/Qwen3-8B", "target.name"),
        ("dataset=chats.jsonl", "data.path"),
        ("data=chats.jsonl", "data.path"),
        ("dataset.name=chats", "data.path"),
        ("train.warmup_ratio=0.1", "train.warmup_share"),
        ("train.max_length=512", "data.max_length"),
        ("train.output_dir=run", "output_dir"),
        ("temperature=1", "regenerate.temperature or evaluate.temperature"),
        ("evaluat.temperature=1", "evaluate.temperature"),
        ("regenerate.batch_sise=8", "regenerate.batch_size"),
    ],
)
def test_a_name_from_another_trainer_suggests_ours(typed, meant):
    with pytest.raises(UserError, match=re.escape(f"Did you mean {meant}?")):
        settings_from(*typed.split())


def test_a_suggestion_explains_the_key_since_its_unit_may_differ():
    with pytest.raises(UserError, match=r"train\.warmup_share\? The share of the steps"):
        settings_from("train.warmup_steps=100")


def test_a_name_that_resembles_no_key_points_to_the_help():
    with pytest.raises(UserError, match=r"xyzzy is not a key\. To see the keys, give --help all"):
        settings_from("xyzzy=1")


def test_only_real_keys_are_suggested():
    assert set(_NAMES_ELSEWHERE) <= set(DEFAULTS)
