"""The benchmarks measure the shapes and the jobs that they name."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from dflash_ddp.benchmarks.rates import PAPER_WORK, job_bills
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.planning.cost import CostModel, Costs, Rates


@pytest.mark.parametrize(("shape", "billions", "teraflops"), [("27b", 27, 514), ("8b", 8, 286)])
def test_the_benchmarks_have_the_real_shapes(shape, billions, teraflops):
    workload = WORKLOADS[shape]
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(workload.config()).num_parameters() / 1e9) == billions
    settings, spec = workload.fitted(Settings())
    assert round(workload.drafter_flops(spec, settings.train) / 1e12) == teraflops


def test_the_whole_jobs_differ_in_their_passes():
    rates = Rates(Costs(target_row=1.0, drafter_row=1.0), tokens_per_row=8192, generation=1000.0, decoding_s=0.0)
    models = {
        recipe: CostModel(Settings().with_values({"train.epochs": epochs}), PAPER_WORK, rates)
        for recipe, epochs in (("paper", 6), ("auto", 1))
    }
    bills = job_bills(models)

    def shares_of_the_papers(job):
        return [bills[job][stage] / bills["paper"][stage] for stage in ("generation", "target", "drafter")]

    assert shares_of_the_papers("auto") == pytest.approx([1, 1 / 6, 1 / 3], rel=1e-3)
    assert shares_of_the_papers("auto_without_replay") == pytest.approx([1, 1 / 6, 1 / 6], rel=1e-3)
