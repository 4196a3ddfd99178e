"""Which ptxas Triton uses, for each build of torch."""

import os

import pytest
import torch
from triton import knobs

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import PTXAS_VARIABLE, Gpu, graph
from dflash_ddp.planning.auto import auto_values


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setenv(PTXAS_VARIABLE, "")  # This makes monkeypatch restore the variable afterwards.
    monkeypatch.delenv(PTXAS_VARIABLE)

    def pretend(release, cuda):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(release))
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return pretend


@pytest.mark.parametrize(
    ("release", "cuda", "program"),
    [
        ("2.14.0+cu130", "13.0", "ptxas-blackwell"),
        ("2.14.1+cu126", "12.6", "ptxas"),
        ("2.14.1+cpu", None, "ptxas"),
        ("2.11.0+cu130", "13.0", "ptxas"),
    ],
)
def test_triton_takes_the_newer_ptxas_where_it_is_needed_and_can_run(build, release, cuda, program):
    build(release, cuda)
    graph(torch.sin, compiled=True)
    assert os.path.basename(knobs.nvidia.ptxas.path) == program


def test_the_users_own_ptxas_stays(build, monkeypatch):
    build("2.14.0+cu130", "13.0")
    monkeypatch.setenv(PTXAS_VARIABLE, "/my/ptxas")
    graph(torch.sin, compiled=True)
    assert os.environ[PTXAS_VARIABLE] == "/my/ptxas"


@pytest.mark.parametrize(
    ("release", "cuda", "capability", "precision"),
    [
        ("2.14.1+cu126", "12.6", (9, 0), None),
        ("2.14.1+cu126", "12.6", (10, 0), "fp8"),
        ("2.14.0+cu130", "13.0", (9, 0), "fp8"),
        ("2.11.0+cu128", "12.8", (9, 0), "fp8"),
    ],
)
def test_auto_leaves_out_fp8_where_it_would_be_miscompiled(build, release, cuda, capability, precision):
    config = WORKLOADS["8b"].config()
    build(release, cuda)
    assert auto_values(Settings(), (), config, Gpu(capability, 80 * 2**30)).get("train.precision") == precision
