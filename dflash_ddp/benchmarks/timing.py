"""How every measurement keeps time and counts memory."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import free_memory


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def milliseconds(work: Callable[[], object], repeats: int) -> dict[str, float]:
    """After one untimed run."""
    times = [1e3 * seconds(work) for _ in range(1 + repeats)][1:]
    return {"median": statistics.median(times), "least": min(times), "most": max(times)}


def sustained_seconds(work: Callable[[], object], lasting_s: float = 2.0) -> float:
    """Of one run among many in a row. A GPU is faster in its first moments, before it meets its power limit."""
    work()
    count = max(1, round(lasting_s / seconds(work)))

    def many(runs: int) -> None:
        for _ in range(runs):
            work()

    many(count // 2)
    return seconds(partial(many, count)) / count


def profile(work: Callable[[], object]) -> dict[str, float]:
    """Milliseconds that the GPU spends on each kind of kernel, and the share of the wall time that it is busy."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        wall_ms = 1e3 * seconds(work)
    marks = {
        "attention": ("flash", "triton_tem", "sdpa", "_attend"),
        "matmul": ("nvjet", "gemm"),
        "experts": ("_multiply",),
        "delta_rule": ("chunk_", "_w_u_"),
    }
    spent = dict.fromkeys([*marks, "other"], 0.0)
    for event in profiler.key_averages():
        kind = next((kind for kind, parts in marks.items() if any(part in event.key for part in parts)), "other")
        spent[kind] += event.device_time_total / 1e3
    return {f"{kind}_ms": ms for kind, ms in spent.items() if ms} | {"busy": sum(spent.values()) / wall_ms}


def matmul_tflops(precision: str, device: torch.device) -> float:
    """What the GPU sustains on one large product: the limit for a workload of that precision."""
    a, b = (torch.randn(rows, 5120, device=device, dtype=torch.bfloat16) for rows in (16384, 17408))
    work = partial(fp8.matmul, fp8.cast(a), fp8.cast(b), a.dtype) if precision == "fp8" else partial(torch.mm, a, b.T)
    return 2 * a.numel() * len(b) / sustained_seconds(work, 1.0) / 1e12


def start_afresh() -> None:
    free_memory()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float:
    """What torch took from the GPU, gaps between tensors included."""
    return torch.cuda.max_memory_reserved() / 2**30
