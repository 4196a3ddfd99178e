"""A short run for any family of target."""

import json
import re

from families import saved
from harness import SMALL, column

SHORT = (*SMALL, "drafter.layers=1", "train.steps=4", "train.lr=3e-3")
SHORT += ("evaluate.prompts=2", "evaluate.max_new_tokens=10")


def keys(family, chats):
    return *SHORT, f"target.name={saved(family).name}", f"data.path={chats}", "drafter.target_layer_ids=[1,3]"


def assert_trained_and_decoded(folder, output):
    assert re.findall(r"self-check \w+", output) == ["self-check passed"] and "failed the self-check" not in output
    assert column(folder, "loss")[-1] < column(folder, "loss")[0]
    evaluation = json.loads((folder / "evaluation.json").read_text())
    assert evaluation["identical"] == 1 and evaluation["rounds"] > 0
