"""evaluate under torchrun."""

import json
import shutil

import pytest
from tiny import run

from dflash_ddp import api


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.long)])
def test_two_ranks_give_the_result_of_one(unbroken, tmp_path, gpus):
    keys = "evaluate.prompts=3", "evaluate.temperature=1", "evaluate.max_new_tokens=20"
    one, two = (shutil.copytree(unbroken, tmp_path / name) for name in ("one", "two"))
    alone = api.evaluate(api.load_settings(*keys, f"output_dir={one}"))
    run("evaluate", *keys, f"target.gpus={gpus}", f"output_dir={two}", ranks=2)
    shared = json.loads((two / "evaluation.json").read_text())
    assert (shared["by_position"], shared["rounds"], shared["prompts"]) == (alone.by_position, alone.rounds, 3)
