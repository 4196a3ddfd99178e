"""The estimates' constants were fitted to docs/benchmarks.md. This notices a change, and proves nothing more."""

from dataclasses import astuple, replace

import torch
from pytest import approx

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.transport import drafter_buffers
from dflash_ddp.planning.cost import Work
from dflash_ddp.planning.estimates import EFFICIENCY, Machine, estimated_rates
from dflash_ddp.planning.memory import drafter_bytes

H200 = Gpu((9, 0), 139 * GIB)
H200_RATES = Machine(torch.device("cpu"), EFFICIENCY * 788e12, EFFICIENCY * 4.3e12, entry_bytes=2, memory=H200.memory)
PEAK_GIB = {
    ("27b", "dflash", "bf16"): 73.3,
    ("27b", "dflash", "fp8"): 71.7,
    ("27b", "dflash2", "bf16"): 62.2,
    ("27b", "dspark", "bf16"): 62.1,
    ("8b", "dflash", "bf16"): 45.7,
    ("8b", "dflash", "fp8"): 44.0,
}
AUTO_PEAK_GIB = {("27b", "bf16"): 62.2, ("27b", "fp8"): 61.4, ("8b", "bf16"): 43.9, ("8b", "fp8"): 42.6}
LONG_PEAK_GIB = {2048: 66.0, None: 71.0}  # by the last layer's window
SECONDS = {"8b": (0.122, 0.204, 0.145), "27b": (0.422, 0.324, 0.262)}  # a target's row, a drafter's, the optimizer
GENERATION = {
    ("8b", "fused", "bf16"): 10100,
    ("8b", "fused", "fp8"): 14410,
    ("27b", "fused", "fp8"): 4720,
    ("8b", "transformers", "bf16"): 7920,
    ("27b", "transformers", "bf16"): 1670,
    ("8b", "vllm", "bf16"): 9890,
    ("8b", "vllm", "fp8"): 13620,
    ("27b", "vllm", "bf16"): 2920,
    ("27b", "vllm", "fp8"): 3990,
}


def peak_gib(settings, spec, shards=1):
    return drafter_bytes(settings, spec, drafter_buffers(settings.train, Split(8, 3)), shards).total / GIB


def test_the_estimates_still_agree_with_the_gpu_measurements_that_they_were_fitted_to(monkeypatch):
    for (shape, kind, precision), measured in PEAK_GIB.items():
        assert peak_gib(*WORKLOADS[shape].fitted(Settings(), kind, precision)) == approx(measured, rel=0.05)
    for (shape, precision), measured in AUTO_PEAK_GIB.items():
        assert peak_gib(*WORKLOADS[shape].auto(Settings(), H200, precision)[1:]) == approx(measured, rel=0.06)
    for window, measured in LONG_PEAK_GIB.items():
        settings, spec = WORKLOADS["27b"].fitted(Settings())
        settings.data.max_length = 2**17
        assert peak_gib(settings, replace(spec, windows=[2048] * 4 + [window]), shards=3) == approx(measured, rel=0.03)
    for (shape, engine, precision), measured in GENERATION.items():
        workload, settings, spec = WORKLOADS[shape].auto(Settings(), H200, "fp8")
        settings = settings.with_values({"regenerate.engine": engine, "regenerate.precision": precision})
        monkeypatch.setattr("dflash_ddp.planning.estimates.can_fuse", lambda *_, fused=engine == "fused": fused)
        rates = estimated_rates(settings, workload.config(), spec, Work(1, 1024, 512, 512, 512), H200_RATES)
        assert astuple(rates.costs)[:3] == approx(SECONDS[shape], rel=0.2)
        assert rates.generation == approx(measured, rel=0.2)
