"""Jobs that generate while they train, or give every rank both roles, against one process that generates first."""

import json
import os
import random
import re
import signal

import pytest
from harness import (
    Launched,
    assert_orderly,
    column,
    lines_in,
    recorded,
    startup,
    the_error,
    train_here,
)
from regenerating import asked, serving
from segmented import PROMPTS, assert_same_to_rounding, keys_for
from tiny import read_jsonl, run


@pytest.fixture(scope="module")
def keys(opinionated, tmp_path_factory):
    """The answers are sampled, since those must not depend on their rank either."""
    return (*keys_for(opinionated, tmp_path_factory.mktemp("prompts")), "regenerate.temperature=1")


@pytest.fixture(scope="module")
def alone(keys, tmp_path_factory):
    folder = train_here(tmp_path_factory.mktemp("alone") / "run", *keys)
    assert [row["messages"][0]["content"] for row in read_jsonl(folder / "answers.jsonl")] == PROMPTS
    return folder


def roles(folder):
    return "".join(rank["role"][0] for rank in startup(folder))


def read_without_paths(folder, name):
    return json.loads((folder / name).read_text().replace(str(folder), ""))


def layout(letters):
    """The keys for these roles, and the number of ranks."""
    drafters = "all" if "b" in letters else letters.count("d")
    return (f"topology.drafters={drafters}", f"topology.generators={letters.count('g')}"), len(letters)


@pytest.mark.parametrize("letters", ["dtg", "ddtgg", "bbb", pytest.param("dttggg", marks=pytest.mark.long)])
def test_any_layout_gives_the_run_of_one_process_that_generates_first(letters, keys, alone, tmp_path):
    topology, ranks = layout(letters)
    evaluated = "evaluate.prompts=3", "evaluate.max_new_tokens=4"
    probe = {"record": str(tmp_path), "slow_answer_s": 0.01}
    torchrun = None
    if letters == "dtg":
        torchrun = []
        probe["large_segments"] = True
    Launched(tmp_path / "run", *keys, *topology, *evaluated, ranks=ranks, probe=probe, torchrun=torchrun).finish()

    assert roles(tmp_path / "run") == letters
    assert_same_to_rounding(tmp_path / "run", alone)
    assert_orderly(recorded(tmp_path, ranks), ranks - letters.count("t") - letters.count("g"), most_sends=3)
    for name in ("run_prompts.json", "summary.json"):
        ours, theirs = (read_without_paths(folder, name) for folder in (tmp_path / "run", alone))
        assert ours | {"summary": None} == theirs | {"summary": None}
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["identical"] == 1


def test_training_goes_as_far_as_its_segments_and_a_stop_saves_there(keys, alone, tmp_path):
    folder, (topology, ranks) = tmp_path / "run", layout("ddtg")
    with Launched(folder, *keys, *topology, ranks=ranks, probe={"hold_segment": 2, "calls": False}) as job:
        pids = job.reach(4)
        os.kill(pids[0], signal.SIGUSR1)
        assert "Stopped by SIGUSR1 and saved" in job.finish(fails=True)
    assert lines_in(folder / "answers.jsonl") == 0 and len(column(folder, "step")) < len(column(alone, "step")) / 2
    assert "is unfinished" in run("prepare", *keys, f"data.path={folder}/answers.jsonl", fails=True)
    assert_same_to_rounding(train_here(folder), alone)


def test_ten_kills_on_changing_layouts_lose_nothing_and_a_dead_generator_is_named(keys, alone, tmp_path):
    folder, draw = tmp_path / "run", random.Random(0)
    probe = {"slow_answer_s": 0.05, "slow_rank": 0, "slow_s": 0.02, "calls": False}

    def work_done():
        answers = sum(map(lines_in, folder.glob("answers.jsonl.segments/*.jsonl")))
        return answers + 8 * lines_in(folder / "metrics.jsonl")

    named = []
    for letters in ["dt", "dtg", "dtgg", "ddtg", "dtg", "bb", "dtg", "dt", "ddtg", "bb"]:
        topology, ranks = layout(letters)
        goal = work_done() + draw.randint(10, 40)
        with Launched(folder, *keys, *topology, "checkpoint.every=2", ranks=ranks, probe=probe) as job:
            job.until(lambda goal=goal: work_done() >= goal, "some more work")
            victim = ranks - 1 if len(named) < 5 else draw.randrange(ranks)
            sorted(job.children(), key=lambda process: process.pid)[victim].kill()
            named.append(re.match(rf"Rank {victim} \((\w+), .*\) died", the_error(job.finish(fails=True)))[1])
    assert named[:5].count("generator") >= 4
    topology, ranks = layout("dtg")
    assert "Resuming from step" in Launched(folder, *keys, *topology, ranks=ranks).finish()
    assert_same_to_rounding(folder, alone)


def test_one_generator_drives_the_users_servers_and_asks_each_prompt_once(keys, tmp_path):
    with serving() as server:
        served = (*keys, f"regenerate.url={server.url}")
        Launched(tmp_path / "run", *served, *layout("dtg")[0], ranks=3).finish()
        assert roles(tmp_path / "run") == "dtg" and sorted(map(asked, server.bodies)) == sorted(PROMPTS)
        assert_same_to_rounding(tmp_path / "run", train_here(tmp_path / "alone", *served))


def test_a_stall_among_the_ranks_that_train_is_named_while_generators_work(keys, tmp_path):
    probe = {"hang_rank": 1, "slow_answer_s": 0.05, "hold_segment": 1}
    job = Launched(tmp_path / "run", *keys, *layout("dtg")[0], "distributed.timeout_s=4", ranks=3, probe=probe)
    assert re.match(r"Rank 1 \(target, computing row 2\) has been stuck", the_error(job.finish(fails=True)))


def test_eight_ranks_keep_three_drafters_and_name_a_faster_layout_which_auto_takes(small, tmp_path):
    slow_drafter = (*small, "train.steps=2", "train.rows_per_step=8", "train.anchors_per_row=128", "drafter.layers=4")
    output = Launched(tmp_path / "usual", *slow_drafter, ranks=8).finish()
    assert roles(tmp_path / "usual") == "dddttttt"
    assert re.search(r"topology.drafters=auto would take 8 ranks with both roles. That should save \S+ of", output)
    output = Launched(tmp_path / "auto", *slow_drafter, "topology.drafters=auto", ranks=4).finish()
    assert roles(tmp_path / "auto") == "bbbb" and "would take" not in output


@pytest.mark.gpu
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("letters", ["dddtgggg", "bbbbbbbb"])
def test_eight_nccl_ranks_are_killed_and_resume_in_each_layout(letters, keys, tmp_path):
    folder, (topology, ranks) = tmp_path / "run", layout(letters)
    gpu = (*keys, "device=cuda", "distributed.share_gpu=true", "train.rows_per_step=8", "checkpoint.every=2")
    gpu = (*gpu, "compile.enabled=true", f"compile.cache_dir={tmp_path / 'cache'}")
    run("warmup", *gpu, *topology)
    probe = {"slow_rank": 0, "slow_s": 0.2, "calls": False} | ({"hold_segment": 3} if "g" in letters else {})
    with Launched(folder, *gpu, *topology, ranks=ranks, probe=probe) as job:
        os.kill(job.reach(4)[7], signal.SIGKILL)
        assert re.match(r"Rank 7 \((generator|both), .*\) died", the_error(job.finish(fails=True)))
    output = Launched(folder, *gpu, *topology, "evaluate.prompts=4", ranks=ranks).finish()
    print(output)
    assert "Resuming from step" in output and roles(folder) == letters
    assert {(rank["backend"], rank["cache_misses"]) for rank in startup(folder) if rank["role"] != "both"} <= {
        ("nccl", 0)
    }
    assert [row["messages"][0]["content"] for row in read_jsonl(folder / "answers.jsonl")] == PROMPTS
    steps = column(folder, "step")
    assert steps == list(range(1, len(steps) + 1)) and column(folder, "recompiles") == [0] * len(steps)
    # The segments are cached, so one process trains on the very same answers.
    for made in ("checkpoints", "drafter"):
        (folder / made).rename(tmp_path / made)
    losses = column(folder, "loss")
    Launched(folder, *gpu, ranks=1).finish()
    assert losses == pytest.approx(column(folder, "loss"), rel=1e-2)


def test_all_ranks_end_at_the_step_that_a_budget_fixes(keys, tmp_path):
    """The budget is gone before the first step, so the run is as short as its timing allows."""
    topology, ranks = layout("ddt")
    output = Launched(tmp_path / "run", *keys, *topology, "train.gpu_hours=1e-6", ranks=ranks).finish()
    steps = int(re.search(r"the run makes (\d+) steps", output)[1])
    assert column(tmp_path / "run", "step") == list(range(1, steps + 1))
    assert lines_in(tmp_path / "run/answers.jsonl") < len(PROMPTS)
