"""The user's own environment, apart from the variables that this package, its libraries and torchrun set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_NAMES = "DFLASH_USER_VARIABLES"  # It tells a process that we start which of its variables are the user's.
# A rank's place in a job. With these, another program's process group would try to join ours.
_OF_A_RANK = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)
_TORCHRUNS_DEFAULTS = {"OMP_NUM_THREADS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
_at_entry: list[dict[str, str]] = []  # of each call that has not returned, the outermost first


@contextmanager
def environment_restored() -> Iterator[None]:
    """Around every command and every call of the API. Whatever is set inside is ours, and is undone at the end."""
    before = dict(os.environ)
    _at_entry.append(before)
    os.environ[_NAMES] = " ".join(users_environment())
    try:
        yield
    finally:
        _at_entry.pop()
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


def users_environment() -> dict[str, str]:
    """For another program, which should run as if the user had started it."""
    given = _at_entry[0] if _at_entry else dict(os.environ)
    names = set(given[_NAMES].split() if _NAMES in given else given)
    names -= {*_OF_A_RANK, *_set_by_torchrun(given)}
    return {name: value for name, value in given.items() if name in names}


def _set_by_torchrun(given: dict[str, str]) -> set[str]:
    if "TORCHELASTIC_RUN_ID" not in given:
        return set()
    defaults = {name for name, value in _TORCHRUNS_DEFAULTS.items() if given.get(name) == value}
    with suppress(psutil.Error):  # The kernel keeps the environment that torchrun, our parent, was started with.
        defaults -= psutil.Process(os.getppid()).environ().keys()
    return defaults | {name for name in given if name.startswith("TORCHELASTIC_")}
