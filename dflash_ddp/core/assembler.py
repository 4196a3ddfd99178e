"""Which ptxas assembles the compiled kernels.

From torch 2.14 on, the ptxas 12.9 that Triton takes on Hopper corrupts the transposed copy of an FP8 cast, and every
gradient becomes NaN (Triton's issue 11111). Triton also ships ptxas 13.3, for Blackwell, and that one is right.
"""

import os

import torch
from torch.torch_version import TorchVersion

VARIABLE = "TRITON_PTXAS_PATH"


def choose_assembler() -> None:
    """Before anything is compiled. The user's own choice stays."""
    if not _is_affected() or not _has_cuda_13() or VARIABLE in os.environ:
        return
    from torch._inductor.async_compile import shutdown_compile_workers
    from triton import knobs

    os.environ[VARIABLE] = knobs.nvidia.ptxas_blackwell.path
    shutdown_compile_workers()  # Those that are running would not see the variable.


def why_fp8_is_miscompiled(capability: tuple[int, int]) -> str | None:
    """The newer ptxas needs a driver for CUDA 13, which only a CUDA 13 build of torch proves to be there."""
    if _is_affected() and not _has_cuda_13() and capability[0] == 9:
        return f"torch {torch.__version__} compiles it wrongly for this GPU, and only its CUDA 13 build can avoid that"
    return None


def _is_affected() -> bool:
    return torch.version.cuda is not None and TorchVersion(torch.__version__) >= "2.14.0.dev0"


def _has_cuda_13() -> bool:
    return TorchVersion(str(torch.version.cuda)) >= "13"
