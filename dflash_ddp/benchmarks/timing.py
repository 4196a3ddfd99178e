"""How every measurement keeps time and counts memory."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import free_memory

# A kernel is of the first kind that has a part of its name.
KERNEL_KINDS = {
    "attention": ("flash", "triton_tem", "sdpa", "_attend"),
    "matmul": ("nvjet", "gemm"),
    "experts": ("_multiply",),
    "delta_rule": ("chunk_", "_w_u_"),
}


def seconds(work: Callable[[], object]) -> float:
    _wait_for_gpu()
    started = time.perf_counter()
    work()
    _wait_for_gpu()
    return time.perf_counter() - started


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(work: Callable[[], object], repeats: int) -> dict[str, float]:
    """The median, the least and the most of that many runs, after one that does not count."""
    times = [1e3 * seconds(work) for _ in range(1 + repeats)][1:]
    return {"median": statistics.median(times), "least": min(times), "most": max(times)}


def sustained_seconds(work: Callable[[], object], lasting_s: float = 2.0) -> float:
    """The time of one run among many. A GPU is faster in its first moments, before it reaches its power limit."""
    work()
    count = max(1, round(lasting_s / seconds(work)))

    def many(runs: int) -> None:
        for _ in range(runs):
            work()

    many(count // 2)
    return seconds(partial(many, count)) / count


def profile(work: Callable[[], object]) -> dict[str, float]:
    """The milliseconds that the GPU spends on each kind of kernel, and the share of the wall time that it is busy."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        wall_ms = 1e3 * seconds(work)
    spent_ms = dict.fromkeys([*KERNEL_KINDS, "other"], 0.0)
    for event in profiler.key_averages():
        spent_ms[_kind_of(event.key)] += event.device_time_total / 1e3
    return {f"{kind}_ms": ms for kind, ms in spent_ms.items() if ms} | {"busy": sum(spent_ms.values()) / wall_ms}


def _kind_of(kernel: str) -> str:
    for kind, parts in KERNEL_KINDS.items():
        if any(part in kernel for part in parts):
            return kind
    return "other"


def matmul_tflops(precision: str, device: torch.device) -> float:
    """The TFLOP/s that the GPU sustains on one large matmul, which is the limit for any work in that precision."""
    a = torch.randn(16384, 5120, device=device, dtype=torch.bfloat16)
    b = torch.randn(17408, 5120, device=device, dtype=torch.bfloat16)
    work = partial(fp8.matmul, fp8.cast(a), fp8.cast(b), a.dtype) if precision == "fp8" else partial(torch.mm, a, b.T)
    return 2 * a.numel() * len(b) / sustained_seconds(work, 1.0) / 1e12


def reset_peak() -> None:
    """Frees unused memory, and starts `peak_gib` again from what is left."""
    free_memory()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float:
    """The most memory that torch has reserved on the GPU, including the gaps between tensors."""
    return torch.cuda.max_memory_reserved() / 2**30
