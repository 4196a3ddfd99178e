"""The process's global state, which a command must leave as it found it: environment variables and random generators.

Every command imports this module before its first line of output, so it does not import torch at the top.
"""

import gc
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

# This variable tells a process that we start which of its variables came from the user.
_USER_VARIABLES = "DFLASH_USER_VARIABLES"
# These give a rank's place in a job. With them, another program's process group would try to join ours.
_RANK_VARIABLES = {
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
}
_SHARDED_LOADING = "ACCELERATE_USE_FSDP"  # With this, transformers loads no weights on most ranks of a process group.
_TORCHRUN_DEFAULTS = {"OMP_NUM_THREADS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
_saved_environments: list[dict[str, str]] = []  # One for each call that has not returned, the outermost first.
_process_start = [time.monotonic()]  # The first job takes it.


def start_of_job(owns_process: bool) -> float:
    """Return when a job that begins now started to cost time. A command's first job also pays for its imports."""
    return _process_start.pop() if owns_process and _process_start else time.monotonic()


@contextmanager
def never_collected() -> Iterator[None]:
    """Hide all objects that exist by the end of this from the garbage collector. Only a command may do that.

    The libraries' imports make some 300,000 lasting objects, and every full collection would walk through them.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def environment_restored() -> Iterator[None]:
    """Wrap a command or a call of the API. Variables that are set inside count as ours, and are undone at the end."""
    before = dict(os.environ)
    _saved_environments.append(before)
    os.environ[_USER_VARIABLES] = " ".join(users_environment())
    try:
        yield
    finally:
        _saved_environments.pop()
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextmanager
def outside_any_job() -> Iterator[None]:
    """Wrap a call of the API. Inside, we and our libraries take this process for the only one."""
    with environment_restored():
        for name in {*_RANK_VARIABLES, _SHARDED_LOADING} & os.environ.keys():
            del os.environ[name]
        yield


def users_environment() -> dict[str, str]:
    """Return the environment for another program, without the variables that we, our libraries or torchrun set."""
    environment = _saved_environments[0] if _saved_environments else dict(os.environ)
    names = set(environment)
    if _USER_VARIABLES in environment:
        names = set(environment[_USER_VARIABLES].split())
    names -= _RANK_VARIABLES | _set_by_torchrun(environment)
    return {name: value for name, value in environment.items() if name in names}


def _set_by_torchrun(environment: dict[str, str]) -> set[str]:
    if "TORCHELASTIC_RUN_ID" not in environment:
        return set()
    defaults = {name for name, value in _TORCHRUN_DEFAULTS.items() if environment.get(name) == value}
    # The user may have set the same values. The kernel keeps the environment that torchrun, our parent, started with.
    with suppress(psutil.Error):
        defaults -= psutil.Process(os.getppid()).environ().keys()
    return defaults | {name for name in environment if name.startswith("TORCHELASTIC_")}


@contextmanager
def generators_restored(on_gpus: bool) -> Iterator[None]:
    """Put back the random generators of Python, numpy and torch.

    Reading a GPU's generator starts CUDA, so set `on_gpus` only for work that may seed one.
    """
    import numpy as np
    import torch

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if on_gpus and torch.cuda.is_available() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
