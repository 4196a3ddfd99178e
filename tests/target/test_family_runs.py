import json
import re

import pytest
from families import FAMILIES, saved
from harness import SMALL, column, train_here
from tiny import run

SHORT = (*SMALL, "train.steps=4", "train.lr=3e-3", "evaluate.prompts=2", "evaluate.max_new_tokens=10")


def keys(family, chats):
    return *SHORT, f"target.name={saved(family).name}", f"data.path={chats}", "drafter.target_layer_ids=[1,3]"


def assert_trained_and_decoded(folder, output):
    assert not re.search("self-check", output)
    assert column(folder, "loss")[-1] < column(folder, "loss")[0]
    evaluation = json.loads((folder / "evaluation.json").read_text())
    assert evaluation["identical"] == 1 and evaluation["rounds"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_decodes_to_the_plain_text(family, tiny_chats, tmp_path, capsys):
    train_here(tmp_path, *keys(family, tiny_chats))
    assert_trained_and_decoded(tmp_path, capsys.readouterr().out)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_over_two_ranks(family, tiny_chats, tmp_path):
    output = run("train", *keys(family, tiny_chats), f"output_dir={tmp_path}", ranks=2)
    assert_trained_and_decoded(tmp_path, output)


@pytest.mark.long
def test_a_target_over_two_ranks_gives_the_same_losses_as_on_one(tiny_chats, tmp_path):
    hybrid = keys("qwen3_5_moe", tiny_chats)
    one, two = train_here(tmp_path / "one", *hybrid), tmp_path / "two"
    output = run("train", *hybrid, "target.gpus=2", f"output_dir={two}", ranks=3)
    assert_trained_and_decoded(two, output)
    assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=1e-4)
