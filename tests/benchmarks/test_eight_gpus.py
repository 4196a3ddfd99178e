"""The projections for eight GPUs, and the stand-ins that the benchmark of eight ranks puts into the real job."""

from collections import Counter

import pytest

from dflash_ddp.benchmarks import waiting_job
from dflash_ddp.benchmarks.eight_gpus import measure_projections, paper_job
from dflash_ddp.config import Settings
from dflash_ddp.stages.pipeline import train
from dflash_ddp.target.loading import hide_gpu_kernels


def test_auto_costs_little_more_than_one_gpu_and_generators_help_three_drafters():
    hide_gpu_kernels()
    for job in measure_projections(Settings(), None).values():
        assert 0.95 < job["auto"]["of_one_gpu"] <= job["auto on 80 GB"]["of_one_gpu"] <= 1.15
        overlapped, in_turn = (job[f"three drafters, {how}"]["gpu_hours"] for how in ("overlapped", "generating first"))
        assert job["auto"]["gpu_hours"] < overlapped < in_turn


def test_the_waits_of_a_job_add_up_to_the_work_that_was_planned(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting_job, "ROWS", 12)
    monkeypatch.setattr(waiting_job.Kernels, "_synchronize", lambda _: None)
    waiting_job._write_inputs(tmp_path)
    model = waiting_job._small_copy(paper_job("8b"), waiting_job.Case(False, None), tmp_path, tmp_path / "run")
    projection = model.fastest(1)
    with waiting_job._waiting(model, projection) as kernels:
        train(model.settings)
    waited = Counter()
    for stage, start, end in kernels.spans:
        waited[stage] += end - start
    bill = projection.bill
    planned = {"generation": 3600 * bill.generation, "training": 3600 * (bill.target + bill.drafter)}
    assert dict(waited) == pytest.approx(planned, rel=0.1)
