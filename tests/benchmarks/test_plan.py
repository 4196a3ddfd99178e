import re

import pytest
import torch
from harness import settings_from
from transformers import AutoModelForCausalLM

from dflash_ddp.benchmarks import planning
from dflash_ddp.benchmarks.planning import Roles, describe, project
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.console import console
from dflash_ddp.core.errors import UserError
from dflash_ddp.training.balance import Costs
from dflash_ddp.training.compile_warmup import check_precision, planned_spec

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


def test_the_command_measures_and_prints_overrides_that_parse(small, tmp_path, monkeypatch, capsys):
    timed = planning.sustained_seconds
    monkeypatch.setattr(planning, "sustained_seconds", lambda work, _=0: timed(work, 0.01))
    with console():
        planning.plan(settings_from(*small, f"output_dir={tmp_path}", "plan.nodes=2", "train.replay=2"))
    overrides = re.search("For 16 GPUs, add: (.*)", capsys.readouterr().out)[1].split()
    assert 0 < settings_from(*overrides).topology.drafters < 16


@pytest.mark.parametrize(("shape", "billions", "teraflops"), [("27b", 27, 514), ("8b", 8, 286)])
def test_the_benchmarks_have_the_real_shapes(shape, billions, teraflops):
    workload = WORKLOADS[shape]
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(workload.config()).num_parameters() / 1e9) == billions
    assert round(workload.drafter_flops(workload.fitted(Settings())[1]) / 1e12) == teraflops


@pytest.mark.parametrize(
    ("capability", "overrides", "said"),
    [
        ((8, 0), ["train.precision=fp8"], "train.precision=fp8 .* this GPU has no FP8"),
        ((8, 0), ["target.precision=fp8", "compile.enabled=true"], "target.precision=fp8 .* this GPU has no FP8"),
        ((9, 0), ["target.precision=fp8", "target.fast=false"], "target.precision=fp8 .* target.fast=false"),
    ],
)
def test_fp8_is_refused_where_it_cannot_run(capability, overrides, said, small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    settings = settings_from(*small, *overrides)
    with pytest.raises(UserError, match=said):
        check_precision(settings, planned_spec(settings), torch.device("cuda"))
