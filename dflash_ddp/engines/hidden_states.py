"""vLLM servers that hand out hidden states. Each completion leaves a safetensors file, which its reply names."""

import fcntl
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import write_json
from dflash_ddp.engines.image_requests import ENABLING
from dflash_ddp.engines.launcher import fetch_weights, target_arguments, vllm_server
from dflash_ddp.engines.sizing import ServerMemory, sized_arguments

RECORD = "layers.json"  # This file lies beside the states, and holds {"layer_ids": [...]} as the server was given them.
_KINDS = ("cmpl-", "generate-tokens-")  # vLLM starts a file's name so, for a request without images and with them.

# This shell script outlives us. Unless we send it a line to say that all is tidy, it removes our files when we end,
# and goes on removing those that were still being written.
_JANITOR = 'exec 3<&0; (read -r _ <&3 || for pause in 0 1 2 4 8 16; do sleep $pause; rm -f -- "$1"* "$2"*; done) &'


@contextmanager
def state_servers(
    settings: Settings,
    layers: list[int],
    replicas: list[list[str]],
    memory: ServerMemory | None,
    has_images: bool = False,
) -> Iterator[list[str]]:
    """Starts a server on each replica's GPUs, all at once, and yields their addresses. `memory` is None on a CPU."""
    sized = sized_arguments(settings, len(layers), memory, has_images)
    if has_images:
        sized.append(ENABLING)
    fetch_weights(settings.target, settings.features.vllm_args)
    given_up = threading.Event()

    def check_wanted() -> None:
        if given_up.is_set():
            raise CancelledError

    with tempfile.TemporaryDirectory(prefix="dflash-", dir="/dev/shm") as folder, ExitStack() as servers:
        write_json(Path(folder, RECORD), {"layer_ids": layer_ids(layers)})
        arguments = [
            *target_arguments(settings.target, on_cpu=settings.device == "cpu"),
            *sized,
            *extraction_arguments(layers, Path(folder)),
            *settings.features.vllm_args,
        ]

        def start(number: int, gpus: list[str]) -> str:
            log_path = settings.run_dir.path / f".vllm.{socket.gethostname()}.{number}.log"
            log.info(f"Starting vLLM server {number}, whose log is {log_path}.")
            server = vllm_server(
                arguments, log_path, settings.regenerate.timeout_s, only_gpus(gpus), "features", check_wanted
            )
            return servers.enter_context(server)

        with ThreadPoolExecutor(len(replicas)) as pool:
            starts = [pool.submit(start, number, gpus) for number, gpus in enumerate(replicas)]
            try:
                for each in as_completed(starts):
                    each.result()
            finally:
                given_up.set()  # After a failure or Ctrl-C, nobody waits for the other servers.
        yield [each.result() for each in starts]


def only_gpus(gpus: list[str]) -> dict[str, str]:
    """Returns the environment of a process that may see only these GPUs."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus))}


def layer_ids(layers: Sequence[int]) -> list[int]:
    """Returns vLLM's ids, which count a layer's input. The highest id is the state before the final norm."""
    return [layer + 1 for layer in layers]


def extraction_arguments(layers: Sequence[int], folder: Path) -> list[str]:
    """Returns the arguments with which a server writes these layers' states to files in `folder`."""
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids(layers)}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    options = ["--speculative-config", json.dumps(speculation), "--kv-transfer-config", json.dumps(transfer)]
    return ["--no-enable-prefix-caching", *options]  # With prefix caching, vLLM has returned too few states.


@contextmanager
def written(path: Path, timeout_s: float) -> Iterator[int]:
    """Yields a descriptor of a reply's file, and removes the file afterwards.

    The reply may come before the file is written, and the server holds a lock until it is.
    """
    lock_path = Path(f"{path}.lock")
    deadline = time.monotonic() + timeout_s
    with lock_path.open("rb") as lock:
        try:
            while not _try_shared_lock(lock.fileno()):
                if time.monotonic() > deadline:
                    raise ValueError(f"it was still being written after features.timeout_s={timeout_s:g}")
                time.sleep(0.002)
            with path.open("rb") as file:
                yield file.fileno()
        finally:
            path.unlink(missing_ok=True)
            lock_path.unlink(missing_ok=True)


def _try_shared_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


class RequestFiles:
    """Names our requests, and removes their files. vLLM names a file after its request's id, and never removes it."""

    def __init__(self, owner: str) -> None:
        """An `owner` has one process at a time, which also removes what an earlier one left."""
        self._owner_prefix = f"dflash-{owner}-"
        self._process_prefix = f"{self._owner_prefix}{uuid.uuid4().hex[:8]}-"
        self._janitors: dict[Path, subprocess.Popen] = {}
        self._in_flight: set[str] = set()
        self._lock = threading.Lock()

    @contextmanager
    def request(self) -> Iterator[str]:
        """Yields the id of a new request, whose file `sweep` spares meanwhile."""
        request_id = self._process_prefix + uuid.uuid4().hex[:16]
        self._in_flight.add(request_id)
        try:
            yield request_id
        finally:
            self._in_flight.remove(request_id)

    def watch(self, folder: Path) -> None:
        """Starts a process that removes our files from `folder` if we are killed."""
        with self._lock:
            if folder not in self._janitors:
                line = ["sh", "-c", _JANITOR, "sh", *(f"{folder}/{kind}{self._process_prefix}" for kind in _KINDS)]
                quiet = subprocess.DEVNULL
                janitor = subprocess.Popen(
                    line, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
                )
                self._janitors[folder] = janitor
                janitor.wait()  # The shell ends at once, so what it started is no child of ours.

    def sweep(self) -> None:
        """Removes the files of all requests that nobody waits for."""
        for folder in list(self._janitors):
            for kind in _KINDS:
                for path in list(folder.glob(f"{kind}{self._owner_prefix}*")):
                    if not path.name.removeprefix(kind).startswith(tuple(self._in_flight.copy())):
                        path.unlink(missing_ok=True)

    def close(self, tidy: bool) -> None:
        """Removes our files. `tidy` is false if a server may yet write the file of a request that was given up."""
        self.sweep()
        for janitor in self._janitors.values():
            assert janitor.stdin
            with janitor.stdin, suppress(BrokenPipeError):
                if tidy and not self._in_flight:
                    os.write(janitor.stdin.fileno(), b"\n")
