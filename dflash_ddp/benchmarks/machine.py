"""What the `check` command finds out about one node."""

import os
import platform
import shutil
import socket
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from dflash_ddp.distributed.groups import hides_its_address

TRIAL_S, TRIAL_BYTES, PIECE = 3, 2**30, 2**24  # A disk's trial ends at the first of these two limits.


def described(device: torch.device, ranks: int) -> str:
    """For a bug report. Of the environment it has only the variables of the links."""
    parts = [socket.gethostname() + " (resolves to loopback)" * hides_its_address(), platform.platform(terse=True)]
    parts += [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in ("torch", "transformers"))]
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        parts += [f"CUDA {torch.version.cuda}", f"NCCL {nccl}", torch.cuda.get_device_name()]
    parts += [f"{ranks} ranks on {device.type}", f"{len(os.sched_getaffinity(0))} cores"]
    links = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(("NCCL_", "GLOO_"))]
    return ", ".join([*parts, *links])


def host_memory(root: Path = Path("/")) -> int:
    """What this process may have: the machine's free memory, or the least limit of its control groups."""
    limits = [psutil.virtual_memory().available]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for each in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((root / "sys/fs/cgroup" / folder / each.relative_to("/") / name).read_text()))
    return min(limits)


def write_speed(path: Path) -> float:
    """In bytes a second, as far as the disk itself."""
    piece, started, most = (
        os.urandom(PIECE),
        time.perf_counter(),
        min(TRIAL_BYTES, shutil.disk_usage(path.parent).free / 4),
    )
    with path.open("wb", buffering=0) as file:
        while not file.tell() or (file.tell() < most and time.perf_counter() - started < TRIAL_S):
            for _ in range(4):
                file.write(piece)
            os.fsync(file.fileno())
        return file.tell() / (time.perf_counter() - started)
