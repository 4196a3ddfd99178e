"""How every benchmark keeps time and counts memory."""

import gc
import statistics
import time
from collections.abc import Callable

import torch

from dflash_ddp.ranks.groups import settle

CARD = torch.device("cuda", 0)


def seconds(work: Callable[[], object]) -> float:
    settle(CARD)
    started = time.perf_counter()
    work()
    settle(CARD)
    return time.perf_counter() - started


def milliseconds(work: Callable[[], object], repeats: int) -> dict[str, float]:
    """After one untimed run."""
    times = [1e3 * seconds(work) for _ in range(1 + repeats)][1:]
    return {"median": statistics.median(times), "least": min(times), "most": max(times)}


def start_afresh() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak_gib() -> dict[str, float]:
    """`reserved` is what torch took from the card; `allocated` leaves out the gaps between tensors."""
    return {
        "reserved": torch.cuda.max_memory_reserved() / 2**30,
        "allocated": torch.cuda.max_memory_allocated() / 2**30,
    }
