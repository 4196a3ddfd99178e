"""Each family under torchrun, where drafters read the embedding and head from its files."""

import pytest
from families import FAMILIES
from family_runs import assert_trained_and_decoded, keys
from harness import Launched, column, startup, train_here
from tiny import run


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


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_target_over_two_nccl_ranks_gives_the_same_losses_as_on_one(family, tiny_chats, tmp_path):
    on_gpu, two = (*keys(family, tiny_chats), "device=cuda", "distributed.share_gpu=true"), tmp_path / "two"
    print(Launched(two, *on_gpu, "target.gpus=2", ranks=3).finish())
    assert [(rank["role"], rank["backend"]) for rank in startup(two)[1:]] == [("target", "nccl")] * 2
    assert column(two, "loss") == pytest.approx(column(train_here(tmp_path / "one", *on_gpu), "loss"), rel=5e-3)
    assert (two / "evaluation.json").exists()
