import re
from dataclasses import replace

import pytest
import torch
from families import edit_config
from harness import settings_from
from long_data import CHUNKED, mixed_chats
from regenerating import numbered_prompts
from tiny import make_target
from transformers import AutoModelForCausalLM

from dflash_ddp.benchmarks import planning, scaling
from dflash_ddp.benchmarks.planning import describe
from dflash_ddp.benchmarks.scaling import Roles, project
from dflash_ddp.benchmarks.source_costs import compare_sources
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.console import console
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.planning.balance import Costs
from dflash_ddp.planning.memory import COMMUNICATOR, GIB, cache_bytes, history_bytes
from dflash_ddp.planning.shapes import check_precision, planned_spec

ROLES = Roles(
    Costs(target_row=3.0, drafter_row=1.0), target_weights=50, target_rest=10, drafter=60, buffer=0, gradient=0
)


@pytest.mark.parametrize(
    ("gpus", "replay", "drafters", "rows", "seconds"),
    [(1, 1, 1, 6, 24), (8, 1, 2, 6, 3), (8, 2, 3, 6, 4), (64, 1, 16, 16, 1)],
)
def test_the_plan_is_the_split_whose_slower_role_is_fastest(gpus, replay, drafters, rows, seconds):
    settings = Settings()
    settings.train.replay = replay
    planned = project(settings, ROLES, gpus, tokens_per_row=100)
    assert (planned.split.drafters, planned.rows_per_step) == (drafters, rows)
    assert planned.tokens_per_second == pytest.approx(100 * rows / seconds)


def test_the_plan_gives_hours_and_marks_what_does_not_fit():
    lines = describe(Settings(), ROLES, 8, tokens_per_row=100, tokens=120_000, gpu_gib=80).splitlines()
    assert "too large" in next(line for line in lines if "both" in line)
    assert next(line for line in lines if line.startswith(">")).split()[1:7] == ["8", "6+2", "6", "200", "1.00", "8.0"]


@pytest.fixture
def planned(small, tmp_path, monkeypatch, capsys):
    timed = scaling.sustained_seconds
    monkeypatch.setattr(scaling, "sustained_seconds", lambda work, _=0: timed(work, 0.01))

    def printed(*keys):
        with console():
            planning.plan(settings_from(*small, f"output_dir={tmp_path}/run", *keys))
        return capsys.readouterr().out

    return printed


def test_the_command_measures_and_prints_overrides_that_parse(planned):
    said = planned("plan.nodes=2", "train.replay=2")
    overrides = re.search("For 16 GPUs, add: (.*)", said)[1].split()
    assert 0 < settings_from(*overrides).topology.drafters < 16
    assert "and 0 generated tokens" in said and "vLLM (features.url)" in said


def test_a_target_that_only_vllm_can_run_is_planned_from_its_config(planned, tmp_path):
    edit_config(folder := make_target(tmp_path / "awq"), quantization_config={"quant_method": "awq", "bits": 4})
    assert "vLLM (features.url)" in planned(f"target.name={folder}", "features.url=http://127.0.0.1:1")


def test_prompts_are_planned_with_their_generation_and_a_budget(planned, tmp_path):
    prompts = f"data.path={numbered_prompts(tmp_path, 30)}"
    said = planned(prompts, "plan.answer_tokens=20", "plan.gpu_hours=100")
    assert "for 30 conversations and 600 generated tokens" in said and "on 30 conversations (all of them)" in said
    train = settings_from(*re.search("For 8 GPUs, add: (.*)", said)[1].split()).train
    assert (train.epochs, train.steps) == (6, None)
    assert not (tmp_path / "run/answers.jsonl").exists()
    assert "does not pay for one step" in planned(prompts, "plan.gpu_hours=1e-12")


@pytest.mark.parametrize(
    ("keys", "generated"), [((), "1,000"), (("regenerate.share=0.25",), "250"), (("regenerate.in_train=false",), "0")]
)
def test_without_data_it_assumes_prompts_unless_the_keys_keep_answers(planned, keys, generated):
    said = planned("data.path=null", "data.max_length=50", "plan.tokens=5000", "plan.answer_tokens=10", *keys)
    assert f"for 100 conversations and {generated} generated tokens" in said


@pytest.mark.parametrize(("shape", "billions", "teraflops"), [("27b", 27, 514), ("8b", 8, 286)])
def test_the_benchmarks_have_the_real_shapes(shape, billions, teraflops):
    workload = WORKLOADS[shape]
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(workload.config()).num_parameters() / 1e9) == billions
    settings, spec = workload.fitted(Settings())
    assert round(workload.drafter_flops(spec, settings.train) / 1e12) == teraflops


@pytest.mark.parametrize(
    ("capability", "overrides", "said"),
    [
        ((8, 0), ["train.precision=fp8"], "train.precision=fp8 .* this GPU has no FP8"),
        ((8, 0), ["target.precision=fp8", "compile.enabled=true"], "target.precision=fp8 .* this GPU has no FP8"),
        ((9, 0), ["target.precision=fp8", "target.fast=false"], "target.precision=fp8 .* target.fast=false"),
    ],
)
def test_fp8_is_refused_where_it_cannot_run(capability, overrides, said, small, monkeypatch):
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(capability, 80 * GIB))
    settings = settings_from(*small, *overrides)
    with pytest.raises(UserError, match=said):
        check_precision(settings, planned_spec(settings), torch.device("cuda"))


@pytest.mark.parametrize(
    ("epochs", "verdict"), [(1, "Streaming is cheaper"), (6, "Storing is cheaper, as files in bf16")]
)
def test_the_three_sources_are_costed(epochs, verdict):
    """3,600 rows, so that a second for each is an hour. Seven servers hand out one a second."""
    settings, spec = WORKLOADS["8b"].fitted(Settings())
    size = 100 * 6 * 2 * 4096 / 1e9
    settings = settings.with_values(
        {"train.epochs": epochs, "plan.disk_gb_s": size / 0.1, "plan.server_gb_s": size / 7}
    )
    text = compare_sources(settings, spec, ROLES, 8, tokens_per_row=100, tokens=360_000)
    ranks, served, stored, _ = (float(each) / epochs for each in re.findall(r"^  .{42} *([\d.]+)", text, re.MULTILINE))
    assert (ranks, stored) == (4, pytest.approx(1 + 3 / epochs)) and served == 8
    assert verdict in text and "17.7 GB" in text


def test_links_and_shards_count_in_a_ranks_memory_and_a_long_row_keeps_one_target_busy():
    settings, roles = Settings(), replace(ROLES, optimizer=12)
    sharded = project(settings, roles, 8, 100)
    assert (sharded.target_gib, sharded.drafter_gib) == (60 + COMMUNICATOR / GIB, 60 - 6 + 4 * COMMUNICATOR / GIB)
    assert project(settings.with_values({"topology.shard_optimizer": False}), roles, 8, 100).drafter_gib > 60
    long = project(settings, replace(roles, costs=replace(roles.costs, in_chunks=True)), 8, 100)
    assert long.split.drafters == 4 and long.tokens_per_second == pytest.approx(400 / 3)


def test_a_long_conversations_memory_is_counted_and_grows_only_with_a_full_layer(planned, tmp_path):
    settings, spec = WORKLOADS["27b"].fitted(Settings())
    half, whole = (settings.with_values({"data.row_tokens": 8192, "data.max_length": 2**n}) for n in (16, 17))
    sliding = replace(spec, windows=[2048] * 5)
    assert history_bytes(half, sliding) == history_bytes(whole, sliding) < history_bytes(half, spec) / 2
    assert history_bytes(whole, spec) > 1.8 * history_bytes(half, spec)
    assert cache_bytes(whole, WORKLOADS["27b"].config()) == 8 * GIB
    said = planned(*CHUNKED, f"data.path={mixed_chats(tmp_path / 'chats.jsonl')}")
    assert int(re.search(r"data\.max_length=300 takes .* A row of (\d+) tokens was timed", said)[1]) > 64
