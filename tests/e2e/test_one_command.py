"""From a file of prompts to an evaluated drafter under torchrun, with a kill in each stage."""

import json

import pytest
from families import edit_config
from greedy import data, greedy_rows
from harness import SMALL, Launched, column, lines_in, the_error
from regenerating import words_in
from tiny import make_target

TURNS = [[f"Question {number}?"] for number in range(30)]
STEPS = 12
ON_GPU = ("device=cuda", "distributed.share_gpu=true")


@pytest.mark.parametrize("where", [(), pytest.param(ON_GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_killed_once_in_each_stage_it_ends_with_every_prompt_answered_once(tmp_path, opinionated, where):
    run, keys = tmp_path / "run", [*SMALL, *where, f"target.name={opinionated}", f"data.path={data(tmp_path, TURNS)}"]
    keys += ["regenerate.max_new_tokens=12", "regenerate.batch_size=2", f"train.steps={STEPS}", "checkpoint.every=5"]
    keys += ["drafter.layers=1", "drafter.target_layer_ids=[0]", "evaluate.prompts=4", "evaluate.max_new_tokens=8"]
    answers, evaluation = run / "answers.jsonl", run / "evaluation.json"

    def killed_in(stage, count):
        return Launched(run, *keys, probe={"die_in": [stage, count], "calls": False}).finish(fails=True)

    output = killed_in("generation", 8)
    assert lines_in(answers) == 7, output
    assert "Answering 23 conversations" in killed_in("training", 9)
    assert column(run, "step")[-1] == 8
    assert "Answering" not in killed_in("evaluation", 2)
    assert (run / "drafter").exists() and not evaluation.exists()
    output = Launched(run, *keys, torchrun=[]).finish()

    rows = words_in(answers)
    assert [[row["messages"][0]["content"]] for row in rows] == TURNS
    if not where:  # A GPU's bf16 may choose other tokens.
        assert rows == greedy_rows(opinionated, TURNS, 12)
    assert "Answering" not in output and column(run, "step") == list(range(1, STEPS + 1))
    assert json.loads(evaluation.read_text())["rounds"] > 0


def test_a_target_rank_that_fails_the_self_check_ends_the_job_before_any_answer(tmp_path):
    """The target is also slow to fetch, which must not be taken for a stalled link."""
    edit_config(target := make_target(tmp_path / "target"), logit_scale=3.0)
    keys = f"target.name={target}", f"data.path={data(tmp_path, TURNS)}", "distributed.timeout_s=4"
    job = Launched(tmp_path / "run", *SMALL, *keys, probe={"slow_fetch_s": 8, "calls": False})
    assert "The self-check failed" in the_error(job.finish(fails=True))
    assert lines_in(tmp_path / "run/answers.jsonl") == 0
