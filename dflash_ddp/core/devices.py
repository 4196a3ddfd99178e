"""What depends on the device: the GPU's facts, the calls that differ on a CPU, and compiling for it."""

import gc
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.torch_internals import stop_compile_workers

GIB = 2**30
NO_FP8 = "this GPU has no FP8 arithmetic of the kind that NVIDIA's have from Ada and Hopper on"
PTXAS_VARIABLE = "TRITON_PTXAS_PATH"

_PRINT_GPU = "import torch; gpu = torch.cuda.get_device_properties(0); print(gpu.major, gpu.minor, gpu.total_memory)"
_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Use the GPU's own exp, which is good to about 1e-6. The math library's exp makes the head's kernels slow.
    "use_fast_math": True,
    # With the default threshold, the gradient of the rotary embedding is written to memory in float32.
    "realize_reads_threshold": 6,
}


class Gpu(NamedTuple):
    capability: tuple[int, int]
    memory: int  # in bytes

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        return cls(torch.cuda.get_device_capability(device), torch.cuda.get_device_properties(device).total_memory)

    @property
    def has_fp8(self) -> bool:
        """True from Ada and Hopper on. AMD's MI200 and MI300 also report a capability of 9, but lack our FP8 types."""
        return is_nvidia() and self.capability >= (8, 9)


def is_nvidia() -> bool:
    """Whether "cuda" means an NVIDIA GPU. torch's ROCm build uses that name for AMD's GPUs too."""
    return torch.version.hip is None


@cache
def first_gpu() -> Gpu | None:
    """Describe GPU 0 by asking another process, since a rank can choose its GPU only until it has started CUDA."""
    if torch.cuda.device_count() == 0:
        return None
    answer = subprocess.run([sys.executable, "-c", _PRINT_GPU], capture_output=True, text=True)
    if answer.returncode:
        last_line = answer.stderr.strip().split("\n")[-1]
        raise UserError(f"torch cannot use this machine's GPU: {last_line}")
    major, minor, memory = map(int, answer.stdout.split()[-3:])
    return Gpu((major, minor), memory)


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def synchronize(device: torch.device) -> None:
    """Wait for this rank's own stream. Never wait for the whole device, where a send may belong to a later step."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor through pinned memory, so that the host does not wait for work that is queued on the GPU."""
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def free_memory() -> None:
    """Give back to the GPU all memory that nothing refers to any more."""
    gc.collect()
    torch.cuda.empty_cache()


def graph(function: Callable[..., Any], compiled: bool, **options: Any) -> Callable[..., Any]:
    """Compile a function as one graph with fixed shapes, so that nothing falls back to eager code unnoticed."""
    if not compiled:
        return function
    _choose_ptxas()
    return torch.compile(function, dynamic=False, fullgraph=True, options=_INDUCTOR_OPTIONS | options)


def _choose_ptxas() -> None:
    """Point Triton at an assembler that gets FP8 right, unless the user has chosen one.

    From torch 2.14 on, Triton uses ptxas 12.9 on Hopper. That version corrupts the transposed copy of an FP8 cast, and
    every gradient becomes NaN (Triton's issue 11111). Triton also ships ptxas 13.3 for Blackwell, which is correct.
    """
    if not _has_faulty_ptxas() or not _has_cuda_13() or PTXAS_VARIABLE in os.environ:
        return
    from triton import knobs

    os.environ[PTXAS_VARIABLE] = knobs.nvidia.ptxas_blackwell.path
    stop_compile_workers()  # Workers that are already running would not see the variable.


def why_fp8_is_miscompiled(capability: tuple[int, int]) -> str | None:
    """Return the reason why this GPU cannot avoid the faulty ptxas, or None if FP8 compiles correctly for it."""
    # The newer ptxas needs a driver for CUDA 13, and only a CUDA 13 build of torch proves that there is one.
    if _has_faulty_ptxas() and not _has_cuda_13() and capability[0] == 9:
        return f"torch {torch.__version__} compiles it wrongly for this GPU, and only its CUDA 13 build can avoid that"
    return None


def _has_faulty_ptxas() -> bool:
    return torch.version.cuda is not None and TorchVersion(torch.__version__) >= "2.14.0.dev0"


def _has_cuda_13() -> bool:
    return TorchVersion(str(torch.version.cuda)) >= "13"
