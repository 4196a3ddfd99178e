"""What eight GPUs would do, from the rates that were measured on one. Neither benchmark here needs a GPU.

`measure_projections` asks the cost model about the paper's 800,000 prompts. `measure_eight_ranks` tests that model and
the real loops, on a small copy of that job whose kernels are waits.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dflash_ddp.benchmarks.engine_speed import shaped_target
from dflash_ddp.benchmarks.rates import PAPER_WORK
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Split
from dflash_ddp.generation.division import MOST_SEGMENTS
from dflash_ddp.planning.advice import describe_split, usual_job
from dflash_ddp.planning.cost import CostModel, Costs, Projection
from dflash_ddp.planning.estimates import Machine, estimated_rates
from dflash_ddp.planning.memory import both_roles_fit

GPUS = 8
NVLINK_GB_S = 300  # We assume that NCCL gets this from a link whose limit is 450 GB/s in each direction.
MEMORY_GIB = {"141 GB": 139, "80 GB": 79}


class Measured(NamedTuple):
    """The rates of recipe=auto on one H200, as docs/benchmarks.md gives them."""

    costs: Costs
    generation: dict[str, float]  # tokens a second, by precision, in the fastest engine that was timed


MEASURED = {
    "8b": Measured(Costs(target_row=0.122, drafter_row=0.204, step=0.145), {"fp8": 14_410, "bf16": 10_100}),
    "27b": Measured(Costs(target_row=0.422, drafter_row=0.324, step=0.262), {"fp8": 4_720, "bf16": 2_920}),
}


def paper_job(shape: str, precision: str = "fp8", memory: str = "141 GB") -> CostModel:
    """The cost model of the paper's prompts under recipe=auto, with answers that are generated in this precision."""
    gpu = Gpu((9, 0), MEMORY_GIB[memory] * GIB)
    workload, settings, spec = WORKLOADS[shape].auto(Settings(), gpu, "fp8")
    settings = settings.with_values({"plan.link_gb_s": NVLINK_GB_S, "evaluate.prompts": 0})
    with shaped_target(settings, shape) as shaped:
        fits = both_roles_fit(shaped.with_values({"target.precision": "fp8"}), spec, GPUS, gpu.memory)
    any_machine = Machine(torch.device("cpu"), flops=1, bandwidth=1, entry_bytes=2, memory=gpu.memory)
    sizes = estimated_rates(settings, workload.config(), spec, PAPER_WORK, any_machine)
    rates = replace(sizes, costs=MEASURED[shape].costs, generation=MEASURED[shape].generation[precision], decoding_s=0)
    return CostModel(settings, PAPER_WORK, rates, MOST_SEGMENTS, both_roles_fit=lambda _: fits)


def measure_projections(settings: Settings, device: torch.device) -> dict[str, Any]:
    """The GPU-hours of the paper's job on each layout, and their ratio to the job's work on one GPU."""
    results = {}
    for shape, measured in MEASURED.items():
        for precision in measured.generation:
            model = paper_job(shape, precision)
            one = model.fastest(1)
            layouts = {
                "auto": model.fastest(GPUS),
                "auto on 80 GB": paper_job(shape, precision, "80 GB").fastest(GPUS),
                "three drafters, overlapped": usual_job(model, GPUS),
                "three drafters, generating first": model.project(Split(GPUS, 3)),
            }
            described = {name: _described(projection, one) for name, projection in layouts.items()}
            results[f"{shape}, {precision}"] = {"one GPU": one.bill.total, **described}
    return results


def _described(projection: Projection, one: Projection) -> dict[str, Any]:
    total = projection.bill.total
    return {"gpu_hours": total, "of_one_gpu": total / one.bill.total, "split": describe_split(projection.split)}


def measure_eight_ranks(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """Runs benchmarks/waiting_job.py on eight ranks, and returns what it found. That takes 10 to 20 minutes."""
    with tempfile.TemporaryDirectory(prefix="dflash-") as scratch:
        launcher = [sys.executable, "-m", "dflash_ddp.cli.launcher", "--standalone", f"--nproc_per_node={GPUS}"]
        command = [*launcher, "-m", "dflash_ddp.benchmarks.waiting_job", shape, scratch]
        if subprocess.run(command, check=False).returncode:
            raise UserError("The job of eight ranks failed; its error is above.")
        return json.loads(Path(scratch, "results.json").read_text())
