"""Making each rank's own GPU `cuda:0`, since the index is part of inductor's cache key.

CUDA reads the order once, when it starts, and any import may start it. So every command sets the order before it
imports torch, and this module must not import torch either.
"""

import ctypes
import os

_ORDERED_IN = "DFLASH_GPUS_ORDERED_IN"  # the id of the process that has set the order


def order_gpus(local_rank: int, gpus: int) -> None:
    """Put this rank's GPU first among `gpus`. The others stay visible, as NCCL needs. Only the first call counts."""
    if not gpus or os.environ.get(_ORDERED_IN) == str(os.getpid()):
        return
    visible = visible_gpus(gpus)
    own = local_rank % len(visible)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[own:] + visible[:own])
    os.environ[_ORDERED_IN] = str(os.getpid())


def visible_gpus(count: int) -> list[str]:
    """Return the names that CUDA_VISIBLE_DEVICES uses for the first `count` GPUs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed:
        return listed.split(",")[:count]
    return [str(gpu) for gpu in range(count)]


def count_gpus() -> int:
    """Return how many GPUs CUDA_VISIBLE_DEVICES names, or else how many NVIDIA's driver has. This starts no CUDA."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return len(listed.split(",")) if listed else 0
    try:
        management = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    management.nvmlInit_v2()
    management.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return count.value
