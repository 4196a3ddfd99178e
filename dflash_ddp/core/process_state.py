"""What a call into this package must leave as the calling program had it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def generators_restored(on_gpus: bool) -> Iterator[None]:
    """Python's, numpy's and torch's. Reading a GPU's starts CUDA, so it is only for work that may seed one."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if on_gpus and torch.cuda.is_available() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def compiler_settings_restored() -> Iterator[None]:
    """The two that the compile cache changes."""
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    dynamic_threads = inductor.cpp.dynamic_threads
    caches_custom_functions = functorch.autograd_cache_allow_custom_autograd_functions
    try:
        yield
    finally:
        inductor.cpp.dynamic_threads = dynamic_threads
        functorch.autograd_cache_allow_custom_autograd_functions = caches_custom_functions
