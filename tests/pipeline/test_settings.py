import os
from pathlib import Path

import pytest
import torch
from harness import settings_from, the_error
from tiny import ROOT, run
from transformers import Qwen3Config

from dflash_ddp.config.compose import RECIPE_SIZES
from dflash_ddp.errors import UserError
from dflash_ddp.ranks import topology
from dflash_ddp.ranks.topology import Launch, Split, claim_device


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.learning_rate=1", "train.learning_rate is not a key"),
        ("+train.lrr=1", "Did you mean train.lr?"),
        ("+typo=1", "typo is not a key"),
        ("train.lr=fast", "train.lr"),
        ("train.lr=0", "train.lr=0.0 is not possible"),
        ("train.lr=nan", "train.lr=nan is not possible"),
        ("train.steps=0", "train.steps=0"),
        ("drafter.block_size=1", "drafter.block_size=1"),
        ("drafter.kind=eagle", "drafter.kind=eagle"),
        ("drafter.target_layer_ids=3", "drafter.target_layer_ids"),
        ("data.max_length=99999", "data.row_tokens"),
        ("recipe=qwen9", "qwen3_8b"),
        ("chats.jsonl", "key=value"),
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


def test_another_target_gets_the_recipe_nearest_in_size_under_the_users_own_keys():
    Qwen3Config(hidden_size=4096, num_hidden_layers=32).save_pretrained("model")
    got = settings_from("target.name=model", "data.max_length=5000")
    assert (got.recipe, got.target.name, got.data.row_tokens, got.data.max_length) == ("qwen3_8b", "model", 12288, 5000)
    assert settings_from("target.name=model", "recipe=qwen3_4b").data.row_tokens == 8192
    assert all((ROOT / "conf" / "recipe" / f"{name}.yaml").exists() for name in RECIPE_SIZES)


def test_keys_not_given_come_from_the_run_in_output_dir(unbroken, tiny_target):
    got = settings_from(f"output_dir={unbroken}", "evaluate.prompts=3")
    assert (got.target.name, got.train.steps, got.evaluate.prompts) == (str(tiny_target), 20, 3)
    assert settings_from(f"output_dir={unbroken}", "train.epochs=9").train.steps is None


def test_a_mistake_is_reported_once_by_all_ranks_together():
    assert "train.lrr is not a key" in the_error(run("train", "train.lrr=1", ranks=3, fails=True))
    assert "--multirun" in the_error(run("train", "--multirun", "seed=1,2", fails=True))


@pytest.mark.parametrize(
    ("world", "overrides", "drafters", "senders"),
    [
        (8, [], 3, [3, 4, 5, 6, 7]),
        (1, [], 1, [0]),
        (2, [], 1, [1]),
        (8, ["topology.drafters=7"], 7, [7]),
        (8, ["target.gpus=2"], 4, [4, 6]),
    ],
)
def test_drafters_are_the_first_ranks(world, overrides, drafters, senders):
    split = Split.choose(settings_from(*overrides), world)
    assert (split.drafters, list(split.senders)) == (drafters, senders)


@pytest.mark.parametrize(
    ("world", "override"),
    [(8, "topology.drafters=8"), (1, "topology.drafters=2"), (2, "target.gpus=2"), (1, "target.gpus=2")],
)
def test_a_split_with_no_room_for_the_target_is_refused(world, override):
    with pytest.raises(UserError, match=override):
        Split.choose(settings_from(override), world)


@pytest.mark.parametrize("listed", [None, "7,6,5,4,3,2,1,0", ",".join(f"GPU-{letter}" for letter in "abcdefgh")])
def test_each_of_eight_ranks_sees_its_own_card_first_and_its_peers_after(listed, monkeypatch):
    settings, cards = settings_from(), (listed or "0,1,2,3,4,5,6,7").split(",")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    for rank in range(8):
        monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": listed} if listed else {})
        assert claim_device(settings, Launch(8 + rank, 16, 1, rank, 8)) == torch.device("cuda:0")
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert (visible[0], sorted(visible), os.environ["LOCAL_RANK"]) == (cards[rank], sorted(cards), "0")
    with pytest.raises(UserError, match="9 ranks"):
        claim_device(settings, Launch(0, 9, 0, 0, 9))


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(topology, "_machine_has_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match="device=cpu"):
        claim_device(settings_from(), Launch())
    assert claim_device(settings_from("device=cpu"), Launch()).type == "cpu"
