"""Real jobs under torchrun: any split computes the same run, and talks in one fixed order."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from harness import (
    Launched,
    assert_orderly,
    assert_same_run,
    column,
    crash_after,
    recorded,
    saved_tensors,
    train_here,
)
from recipes import RECIPES, validations
from safetensors.torch import load_file
from tiny import chat, read_jsonl, write_jsonl

from dflash_ddp.core.errors import UserError


@pytest.mark.parametrize(
    ("targets", "drafters"),
    [(5, 3), *(pytest.param(*split, marks=pytest.mark.long) for split in [(1, 1), (1, 2), (1, 3), (2, 3)])],
)
def test_any_split_gives_the_run_of_one_process_with_a_slow_reader_and_uneven_rows(targets, drafters, small, tmp_path):
    rows = {2: 3, 3: 2 if targets == 1 else 7}.get(drafters, 2)
    run = (*small, f"train.rows_per_step={rows}", "train.steps=8", "checkpoint.every=3", "evaluate.max_new_tokens=6")
    alone, ranks = train_here(tmp_path / "alone", *run), targets + drafters
    split = [] if ranks == 8 else [f"topology.drafters={drafters}"]
    probe = {"record": str(tmp_path), "slow_rank": drafters - 1, "slow_s": 0.1}
    output = Launched(
        tmp_path / "run", *run, *split, "evaluate.prompts=3", ranks=ranks, probe=probe, torchrun=[]
    ).finish()

    assert ("does not divide" in output) == (drafters > 1)
    for name in ("loss", "grad_norm", "accuracy", "tokens", "lr"):
        assert column(tmp_path / "run", name) == pytest.approx(column(alone, name), rel=1e-4)
    ours, theirs = saved_tensors(tmp_path / "run", 8), saved_tensors(alone, 8)
    assert all((ours[name] - theirs[name]).norm() <= 1e-3 * theirs[name].norm() for name in theirs)
    assert_orderly(recorded(tmp_path, ranks), drafters, most_sends=math.ceil(min(rows, drafters) / targets) + 1)
    startup = json.loads((tmp_path / "run" / "startup.json").read_text())
    assert [rank["role"] for rank in startup] == ["drafter"] * drafters + ["target"] * targets
    assert json.loads((tmp_path / "run" / "evaluation.json").read_text())["identical"] == 1
    if ranks == 2:
        assert max(column(tmp_path / "run", "target_wait")) > 0


def test_a_weighted_mix_is_the_same_run_on_another_split_and_after_a_crash(small, tiny_chats, tmp_path):
    other = write_jsonl(tmp_path / "<b>.jsonl", [chat(f"Echo {n}.", "ha " * (1 + n % 7)) for n in range(30)])
    mixed = f"data.path=[{tiny_chats},'{other}']", "data.weights=[1,3]", "data.holdout=8", "validation.every=4"
    run = (*small, *mixed, "train.steps=8", "checkpoint.every=2")
    alone = train_here(tmp_path / "alone", *run)
    assert_same_run(train_here(crash_after(3, tmp_path / "again", *run)), alone, 8)
    crash_after(3, tmp_path / "run", *run)
    Launched(tmp_path / "run", *run, "topology.drafters=2", ranks=3).finish()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)
    ours, theirs = (read_jsonl(folder / "metrics.jsonl")[-1] for folder in (tmp_path / "run", alone))
    losses = [[each["loss"] for each in line["validation_by_source"].values()] for line in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and min(losses[0]) < ours["validation_loss"] < max(losses[0])
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;.jsonl" in page and "<b>.jsonl" not in page and f"<td>{losses[0][1]:.3f}<td>" in page
    with pytest.raises(UserError, match=r"data\.weights=\[1\.0, 1\.0\] would change the run"):
        train_here(alone, "data.weights=[1,1]")


def test_all_ranks_follow_the_rows_that_rank_0_fits_to_the_data(small, tmp_path):
    run = (*small, "train.epochs=1", "train.steps=null")
    alone = train_here(tmp_path / "alone", *run, "train.rows_per_step=2")
    fitted = "train.rows_per_step=6", "train.fit_to_data=[train.rows_per_step]"
    Launched(tmp_path / "run", *run, *fitted, "topology.drafters=2", ranks=3).finish()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)


def test_a_drafter_with_no_usable_anchor_stays_in_step(small, tmp_path):
    probe = {"record": str(tmp_path), "no_anchors_rank": 1}
    run = (*small, "train.rows_per_step=2", "train.steps=4", "topology.drafters=2")
    Launched(tmp_path / "run", *run, ranks=3, probe=probe).finish()
    assert_orderly(recorded(tmp_path, 3), drafters=2, most_sends=3)
    assert column(tmp_path / "run", "skipped_steps") == [0] * 4


def test_a_sharded_step_sums_each_gradient_once_for_its_owner_and_gathers_the_weights_in_one_call(small, tmp_path):
    run = (*small, "train.steps=3", "topology.drafters=all", "validation.every=0")
    Launched(tmp_path / "run", *run, probe={"record": str(tmp_path)}).finish()
    calls = recorded(tmp_path, 2)[0]["calls"]
    gathers = [place for place, call in enumerate(calls) if call["op"] == "all_gather_into_tensor"]
    sizes = Counter()
    for call in calls[gathers[1] + 1 : gathers[2]]:  # The first gather comes before the first step.
        sizes[call["op"]] += call["size"]
    weights = load_file(tmp_path / "run/checkpoints/step_3/model.safetensors")
    assert len(gathers) == 4 and sizes["reduce"] == sum(each.numel() for each in weights.values())
    assert sizes["all_reduce"] < 30 and sizes["broadcast"] == 1


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_memory_stays_flat_over_two_thousand_steps_behind_a_slow_drafter(device, small, tmp_path):
    run = (*small, "train.steps=2000", "train.rows_per_step=1", "checkpoint.every=100", "distributed.share_gpu=true")
    probe = {"record": str(tmp_path), "calls": False, "slow_rank": 0, "slow_s": 0.01}
    Launched(tmp_path / "run", *run, f"device={device}", probe=probe).finish()
    assert np.mean(column(tmp_path / "run", "target_wait")) > 0.1
    for record in recorded(tmp_path, 2):
        (host_then, device_then), (host, device_now) = (
            np.median(record["memory"][at : at + 200], 0) for at in (300, 1800)
        )
        print(f"host {host_then / 2**20:.1f} -> {host / 2**20:.1f} MiB, device {device_then} -> {device_now}")
        # One leaked row of features in each step would be 90 MiB.
        assert host - host_then < 8 * 2**20 and device_now == device_then


@pytest.mark.parametrize(
    ("recipe", "compiled"),
    [("dflash2", False), ("auto", False), *(pytest.param(kind, True, marks=pytest.mark.long) for kind in RECIPES)],
    indirect=["recipe"],
)
def test_it_gives_the_same_losses_on_another_split(recipe, compiled, tmp_path):
    keys, alone = recipe
    extra = f"compile.enabled={compiled}", f"compile.cache_dir={tmp_path}", "evaluate.prompts=0", "topology.drafters=2"
    Launched(tmp_path / "run", *keys, *extra, ranks=3, probe={"record": str(tmp_path)}).finish()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(alone, "loss"), rel=1e-3)
    assert validations(tmp_path / "run") == pytest.approx(validations(alone), rel=1e-3)
    assert column(tmp_path / "run", "recompiles") == [0] * 14
    assert_orderly(recorded(tmp_path, 3), drafters=2, most_sends=4)
