"""The compile cache, and that nothing compiles after the barrier."""

import random
import shutil

import pytest
from harness import (
    Launched,
    assert_first_compiles_and_peers_only_load,
    assert_orderly,
    column,
    recorded,
    startup,
    the_error,
    train_here,
    until,
)
from tiny import chat, run, write_jsonl


@pytest.fixture(scope="module")
def varied(small, tmp_path_factory):
    """Fifty lengths, in rows that hold from one conversation to four, through a sliding and a full layer."""
    letters = random.Random(0)
    rows = [chat(f"{n}?", "".join(letters.choices("aab ", k=1 + 2 * n))) for n in range(50)]
    path = write_jsonl(tmp_path_factory.mktemp("varied") / "chats.jsonl", rows)
    data = f"data.path={path}", "regenerate.in_train=false"  # One answer is blank, and generating would warm the cache.
    return (*small, *data, "drafter.sliding_window=9", "train.steps=14", "evaluate.max_new_tokens=5")


@pytest.fixture(scope="module")
def cold(varied, tmp_path_factory):
    """Two jobs started together on one empty cache, one of them with two drafters."""
    folder = tmp_path_factory.mktemp("cold")
    compiled = (*varied, "compile.enabled=true", f"compile.cache_dir={folder / 'cache'}")
    with Launched(
        folder / "split", *compiled, "topology.drafters=2", "evaluate.prompts=2", ranks=3, torchrun=[]
    ) as split:
        until(lambda: any(folder.glob("cache/*/filling")) or split.process.poll() is not None, "the compile to start")
        Launched(folder / "alone", *compiled, ranks=1, torchrun=[]).finish()
        split.finish()
    return folder


def test_from_an_empty_cache_one_rank_compiles_and_the_others_load(cold):
    assert_first_compiles_and_peers_only_load(*startup(cold / "split")[:2], *startup(cold / "alone"))


def test_rows_of_any_contents_compile_nothing_more_and_give_the_eager_losses(cold, varied, tmp_path):
    eager = column(train_here(tmp_path / "run", *varied), "loss")
    for job in ("split", "alone"):
        assert column(cold / job, "recompiles") == [0] * 14
        assert column(cold / job, "loss") == pytest.approx(eager, rel=1e-4)


def test_with_both_roles_on_every_rank_the_warm_cache_serves_and_the_warm_up_rank_goes_first(cold, varied, tmp_path):
    compiled = (*varied, "compile.enabled=true", f"compile.cache_dir={cold / 'cache'}", "train.steps=2")
    Launched(tmp_path / "run", *compiled, "topology.drafters=all", torchrun=[]).finish()
    first, peer = startup(tmp_path / "run")
    assert [(rank["role"], rank["cache_misses"], rank["cache_hits"] > 0) for rank in (first, peer)] == [
        ("both", 0, True)
    ] * 2
    assert peer["compile_started"] >= first["compile_finished"]


@pytest.mark.long
def test_warmup_rebuilds_a_damaged_cache_without_weights_and_then_no_rank_misses(cold, varied, tiny_target, tmp_path):
    compiled = (*varied, "compile.enabled=true", f"compile.cache_dir={cold / 'cache'}")
    next((cold / "cache").rglob("*.so")).write_bytes(b"")
    (tmp_path / "bare").mkdir()
    shutil.copy(tiny_target / "config.json", tmp_path / "bare")
    output = run("warmup", *compiled, f"target.name={tmp_path / 'bare'}", env={"OMP_NUM_THREADS": "2"})
    assert "set aside" in output and any((cold / "cache").glob("*.damaged"))
    assert (
        "set aside" not in Launched(tmp_path / "run", *compiled, "topology.drafters=2", ranks=3, torchrun=[]).finish()
    )
    assert [(rank["cache_misses"], rank["cache_hits"] > 0) for rank in startup(tmp_path / "run")] == [
        (0, True),
        (0, True),
        (0, False),
    ]


@pytest.mark.gpu
def test_eight_nccl_ranks_on_shared_gpus_learn_as_one_process_does(varied, tmp_path):
    gpu = (*varied, "device=cuda", "distributed.share_gpu=true", "train.rows_per_step=7", "compile.enabled=true")
    gpu = (*gpu, f"compile.cache_dir={tmp_path / 'cache'}")
    probe = {"record": str(tmp_path), "slow_rank": 1, "slow_s": 0.05}
    print(Launched(tmp_path / "split", *gpu, "checkpoint.every=5", "evaluate.prompts=4", ranks=8, probe=probe).finish())
    # Through the probe too: inductor's keys differ once the main script itself has imported torch.
    Launched(tmp_path / "alone", *gpu, ranks=1, probe={}).finish()
    ranks, losses = startup(tmp_path / "split"), column(tmp_path / "split", "loss")
    print(ranks, losses, column(tmp_path / "alone", "loss"))
    assert {(rank["backend"], rank["device"]) for rank in ranks} == {("nccl", "cuda:0")}
    assert_first_compiles_and_peers_only_load(*ranks[:3], *startup(tmp_path / "alone"))
    assert_first_compiles_and_peers_only_load(*ranks[3:])
    assert_orderly(recorded(tmp_path, 8), drafters=3)
    assert column(tmp_path / "split", "recompiles") == [0] * 14
    assert losses[-1] < 0.8 * losses[0]
    assert losses == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-2)


@pytest.mark.gpu
def test_on_a_gpu_no_rank_misses_after_warmup_and_a_damaged_triton_file_is_found(varied, tmp_path):
    gpu = (*varied, "device=cuda", "distributed.share_gpu=true", "compile.enabled=true", "train.steps=2")
    gpu = (*gpu, f"compile.cache_dir={tmp_path / 'cache'}")
    run("warmup", *gpu)
    Launched(tmp_path / "warm", *gpu, ranks=8).finish()
    assert [rank["cache_misses"] for rank in startup(tmp_path / "warm")] == [0] * 8
    next((tmp_path / "cache").glob("*/triton/*/*.json")).write_text("")
    assert "set aside" in Launched(tmp_path / "rebuilt", *gpu, ranks=1).finish()


@pytest.mark.gpu
def test_warmup_reaches_the_choices_of_an_auto_run_which_learns_in_fp8_on_any_split(tiny_target, tiny_chats, tmp_path):
    keys = "recipe=auto", f"target.name={tiny_target}", "data.row_tokens=128", "drafter.layers=2"
    keys += (f"compile.cache_dir={tmp_path / 'cache'}",)
    run("warmup", *keys)
    keys += f"data.path={tiny_chats}", "train.steps=24", "evaluate.prompts=2", "distributed.share_gpu=true"
    stopped = Launched(tmp_path / "stopped", *keys, "target.fp8_tolerance=0.01", ranks=1).finish(fails=True)
    assert "Set target.precision=bf16" in the_error(stopped)
    folder = tmp_path / "run"
    output = Launched(folder, *keys, "target.fp8_tolerance=0.6", "topology.drafters=2", ranks=3).finish()
    assert output.count(" in fp8, ") == 2 and [rank["cache_misses"] for rank in startup(folder)] == [0] * 3
    assert column(folder, "recompiles") == [0] * 24 and column(folder, "loss")[-1] < 0.8 * column(folder, "loss")[0]
