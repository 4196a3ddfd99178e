"""Jobs whose processes are forked from one that has already imported torch, which saves each about ten seconds.

A small launcher stands in for torchrun. It holds the store, passes SIGTERM on, and ends all ranks when one fails. It
never restarts a job. The tests of what torchrun itself does start the real one.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import wait

GRACE_S = 30  # as torchrun's
PRELOADED = [
    "dflash_ddp.api",
    "torch._dynamo",
    "torch._inductor.config",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
]


def can_preload():
    """On a GPU every job runs under torchrun, since a rank must choose its GPU before anything starts CUDA."""
    import torch

    return torch.cuda.device_count() == 0


def start_preloading():
    """Call this before any test changes the environment, which libraries read as they are imported."""
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()


class PreloadedJob:
    """It has the parts of subprocess.Popen that the tests use."""

    def __init__(self, module, arguments, ranks, env, log):
        log.touch()
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_launch, args=(module, arguments, ranks, dict(env), log))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.terminate = self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a preloaded job", timeout)
        return self.returncode


def _launch(module, arguments, ranks, env, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
        stream.reconfigure(line_buffering=True)
    assert set(PRELOADED) <= set(sys.modules), "The fork server could not import all that it should preload."
    gc.freeze()
    os.environ.clear()
    os.environ.update(env)
    sys.argv = [module, *arguments]
    if ranks == 1:
        _run_module(module)
    else:
        sys.exit(_run_ranks(module, ranks))


def _run_module(module):
    import torch

    torch.set_num_threads(1)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _run_rank(module, rank, listener):
    listener.close()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    _run_module(module)


def _run_ranks(module, ranks):
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), GROUP_RANK="0")
    context = multiprocessing.get_context("fork")
    running = [context.Process(target=_run_rank, args=(module, rank, listener)) for rank in range(ranks)]
    for process in running:
        process.start()
    # The store has a thread, so it is made only after the last fork.
    _store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while running and not any(process.exitcode for process in running):
            running = [process for process in running if process.exitcode != 0]
            if running:
                wait([process.sentinel for process in running])
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.join(GRACE_S)
            process.kill()
    return 1 if running else 0
