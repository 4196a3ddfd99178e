"""NorMuon's Triton kernel, run on the CPU in a process of its own."""

import os
import subprocess
import sys

KERNEL_CHECK = """
import torch
from dflash_ddp.drafter.normuon_kernel import scaled_sum

torch.manual_seed(0)
weight, update, by_row = torch.randn(70, 130), torch.randn(130, 70).half().T, torch.randn(70, 1)
expected = 0.9 * weight + by_row * update
scaled_sum(weight, update, by_row, 0.9)
torch.testing.assert_close(weight, expected)

unset = torch.full((130, 70), torch.nan, dtype=torch.float16)
scaled_sum(unset, weight.T, torch.tensor(0.3).expand(130, 1))
torch.testing.assert_close(unset, (0.3 * weight.T).half())
"""


def test_the_gpus_kernel_takes_any_strides_and_partial_tiles_and_ignores_what_it_replaces():
    """It runs in Triton's interpreter, which must be chosen before Triton is imported."""
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
