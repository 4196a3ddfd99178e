"""What differs between a GPU and a CPU."""

import gc
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.errors import UserError

NO_FP8 = "this GPU has no FP8 arithmetic of the kind that NVIDIA's have from Ada and Hopper on"
_ASK = "import torch; gpu = torch.cuda.get_device_properties(0); print(gpu.major, gpu.minor, gpu.total_memory)"


class Gpu(NamedTuple):
    capability: tuple[int, int]
    memory: int  # in bytes

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        return cls(torch.cuda.get_device_capability(device), torch.cuda.get_device_properties(device).total_memory)

    @property
    def has_fp8(self) -> bool:
        """Ada, Hopper and later. AMD's MI200 and MI300 report a capability of 9 too, but lack these FP8 types."""
        return is_nvidia() and self.capability >= (8, 9)


def is_nvidia() -> bool:
    """torch's ROCm build calls AMD's GPUs "cuda" too."""
    return torch.version.hip is None


@cache
def first_gpu() -> Gpu | None:
    """Another process asks, since a rank can choose its GPU only until it has started CUDA."""
    if torch.cuda.device_count() == 0:
        return None
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True)
    if answer.returncode:
        raise UserError(f"torch cannot use this machine's GPU: {answer.stderr.strip().rpartition(chr(10))[2]}")
    major, minor, memory = map(int, answer.stdout.split()[-3:])
    return Gpu((major, minor), memory)


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def synchronize(device: torch.device) -> None:
    """Wait for this rank's own stream. Never for the whole device, where a send may be waiting for a later step."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the work already queued on a GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def free_memory() -> None:
    """Give back to the GPU all that nothing refers to any more."""
    gc.collect()
    torch.cuda.empty_cache()
