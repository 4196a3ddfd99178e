"""The persistent compile cache. A missing, stale or damaged one costs time, never the run.

Inductor raises on a truncated source file, and a truncated library can kill the process that loads it. So whoever
fills the cache lists its files with their checksums, and the next one to come checks that list first.
torch's `save_cache_artifacts` cannot take its place, since those artifacts leave out the compiled C++ libraries.
"""

import fcntl
import json
import os
import platform
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from dflash_ddp.config.sections import CompileSettings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.files import checksum, try_lock, wait_for_lock, write_json, writing
from dflash_ddp.core.torch_internals import stop_compile_workers

_LIST = "checksums.json"
_FILLING = "filling"  # This file exists while a process compiles into the cache.
_REMEDY = "Set compile.cache_dir to a folder that you can write to"
_TUNING = ".best_config"  # Ranks that only load a graph may still rewrite these, so they are parsed and not listed.


class CompileCache:
    """Each role has a cache of its own, so that the roles warm up side by side."""

    def __init__(self, settings: CompileSettings, role: str = "drafter") -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dflash_ddp"
        # A folder for each environment, so that another installation never changes this one's files.
        name = f"torch-{torch.__version__}-python-{platform.python_version()}-{platform.machine()}"
        if role == "target":
            name += "-target"
        self.folder = Path(settings.cache_dir or home).expanduser().resolve() / name

    @contextmanager
    def use(self, fill: bool) -> Iterator[None]:
        """Compile inside this. One process at a time may fill the cache, over all jobs; many may read it."""
        import torch._functorch.config
        import torch._inductor.config

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder)
        os.environ["TRITON_CACHE_DIR"] = str(self.folder / "triton")
        # Without this the cache's keys hold the thread count, which torchrun changes.
        torch._inductor.config.cpp.dynamic_threads = True
        # Without this the FP8 matmuls are traced again at each start.
        torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
        with self.open_lock() as lock:
            wait_for_lock(lock, fcntl.LOCK_EX if fill else fcntl.LOCK_SH)
            if fill:
                self._repair()
            yield
            stop_compile_workers()
            if fill:
                write_json(self.folder / _LIST, {name: checksum(self.folder / name) for name in self._files()})
                (self.folder / _FILLING).unlink()

    def open_lock(self) -> TextIO:
        """Open the lock file. Raises if the cache cannot be written or locked, as under a read-only home."""
        with writing(self.folder.parent, _REMEDY):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with Path(f"{self.folder}.lock").open("a+") as trial:
                try_lock(trial, fcntl.LOCK_SH, "Set compile.cache_dir to a folder on another disk")
            return Path(trial.name).open("a+")

    def _files(self) -> list[str]:
        files = (path for path in self.folder.rglob("*") if path.is_file() and path.suffix not in (".lock", _TUNING))
        return [str(path.relative_to(self.folder)) for path in files if path.name not in (_LIST, _FILLING)]

    def _repair(self) -> None:
        """Set a damaged cache aside, and remove what an interrupted compile left behind."""
        present = set(self._files())
        listed = {}
        with suppress(FileNotFoundError, ValueError):
            listed = json.loads((self.folder / _LIST).read_bytes())
        with writing(self.folder, _REMEDY):
            changed = (name for name in listed if name not in present or checksum(self.folder / name) != listed[name])
            if damaged := next(changed, None):
                aside = Path(f"{self.folder}.damaged")
                log.warning(f"The compile cache is damaged ({damaged}). It is set aside as {aside}, and rebuilt.")
                shutil.rmtree(aside, ignore_errors=True)
                self.folder.rename(aside)
            elif not listed or (self.folder / _FILLING).exists():  # A compile was cut short, perhaps in mid-write.
                for name in present - set(listed):
                    (self.folder / name).unlink()
            for path in self.folder.rglob(f"*{_TUNING}"):
                try:
                    json.loads(path.read_bytes())
                except ValueError:
                    path.unlink()
            self.folder.mkdir(exist_ok=True)
            (self.folder / _FILLING).touch()


def compiling(settings: CompileSettings, role: str = "drafter") -> AbstractContextManager[None]:
    """Use and fill the compile cache, in a process that has no peers to take turns with."""
    return CompileCache(settings, role).use(fill=True) if settings.enabled else nullcontext()


@contextmanager
def forgetting_graphs(settings: CompileSettings) -> Iterator[None]:
    """Drop the compiled graphs at the end, since a sweep or a notebook would soon pass torch's limit on recompiles."""
    try:
        yield
    finally:
        if settings.enabled:
            from torch._dynamo.utils import counters

            torch.compiler.reset()
            counters.clear()


@dataclass(frozen=True)
class CompileRecord:
    """How many graphs this process loaded from the cache and how many it compiled, for startup.json."""

    cache_hits: int
    cache_misses: int
    compile_started: float
    compile_finished: float

    @classmethod
    def since(cls, started: float) -> "CompileRecord":
        from torch._dynamo.utils import counters

        counts = counters["inductor"]
        misses = counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"]
        return cls(counts["fxgraph_cache_hit"], misses, started, time.time())

    @property
    def seconds(self) -> float:
        return self.compile_finished - self.compile_started

    def __str__(self) -> str:
        hits = counted(self.cache_hits, "cache hit")
        misses = counted(self.cache_misses, "miss", "misses")
        return f"Warm-up took {self.seconds:.0f} s: {hits}, {misses}."


def graphs_traced() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]
