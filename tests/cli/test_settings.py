"""Which values are refused, and which recipe a command gets."""

from pathlib import Path

import pytest
from harness import settings_from
from transformers import Qwen3Config

from dflash_ddp.config.sections import DEFAULT_TARGET
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.learning_rate=1", "train.learning_rate is not a key"),
        ("+train.lrr=1", "Did you mean train.lr?"),
        ("sed=1", "Did you mean seed?"),
        ("+typo=1", "typo is not a key"),
        ("train.lr=fast", "train.lr"),
        ("train.lr=0", "train.lr=0.0 is not possible"),
        ("train.lr=nan", "train.lr=nan is not possible"),
        ("train.steps=0", "train.steps=0"),
        ("drafter.block_size=1", "drafter.block_size=1"),
        ("drafter.kind=eagle", "drafter.kind=eagle"),
        ("drafter.target_layer_ids=3", "drafter.target_layer_ids"),
        ("data.row_tokens=3", "data.row_tokens=3"),
        ("drafter.yarn_length=99", "drafter.yarn_factor"),
        ("recipe=qwen9", "qwen3_8b"),
        ("chats.jsonl", "key=value"),
        ("seed=1,2", "seed was given several values. Add --multirun"),
        ("seed=range(2)", "seed was given several values. Add --multirun"),
    ],
)
def test_an_unknown_key_or_impossible_value_is_refused_by_name(override, named):
    with pytest.raises(UserError) as refusal:
        settings_from(override)
    assert named in str(refusal.value)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [
        ("qwen3_4b", (8192, 512, 6, 4096)),
        ("qwen3_8b", (12288, 2048, 6, 3072)),
        ("qwen3_6_27b", (40000, 2048, 6, 16384)),
    ],
)
def test_recipes_have_their_documented_sizes(recipe, sizes):
    got = settings_from(f"recipe={recipe}")
    assert (got.data.row_tokens, got.train.anchors_per_row, got.train.rows_per_step, got.data.max_length) == sizes
    assert got.recipe == recipe and got.topology.drafters is None


@pytest.mark.parametrize("gpu", [None, Gpu((9, 0), 79 * 2**30)], ids=["cpu", "h100"])
@pytest.mark.parametrize("keys", [["target.name=model", "data.path=chats.jsonl"], ["target.name=model"]])
def test_a_named_target_gets_the_settings_of_auto(keys, gpu, monkeypatch):
    monkeypatch.setattr("dflash_ddp.core.devices.first_gpu", lambda: gpu)
    Qwen3Config(hidden_size=4096, num_hidden_layers=32).save_pretrained("model")
    assert settings_from(*keys) == settings_from("recipe=auto", *keys)
    assert settings_from(*keys).train.loss == "topk_kl"
    assert settings_from(*keys, "recipe=qwen3_4b").train.loss == "ce"


def test_only_a_command_with_neither_target_nor_data_is_the_demo(monkeypatch):
    monkeypatch.setattr("dflash_ddp.core.pretrained.from_pretrained", lambda *_: Qwen3Config())
    assert settings_from().recipe == settings_from("train.steps=3").recipe == "demo"
    assert settings_from("data.path=chats.jsonl").recipe == "auto"
    assert settings_from(f"target.name={DEFAULT_TARGET}").recipe == "auto"


def test_answers_from_a_server_need_no_target_to_look_up(monkeypatch):
    monkeypatch.delattr("dflash_ddp.core.pretrained.from_pretrained")
    keys = "data.path=prompts.jsonl", "regenerate.url=http://localhost:1", "regenerate.model=mine"
    assert settings_from(*keys, unnamed_run=False).recipe == "none"


def test_keys_not_given_come_from_the_run_in_output_dir(unbroken, tiny_target):
    got = settings_from(f"output_dir={unbroken}", "evaluate.prompts=3")
    assert (got.target.name, got.train.steps, got.evaluate.prompts) == (str(tiny_target), 20, 3)
    assert settings_from(f"output_dir={unbroken}", "train.epochs=9").train.steps is None
