"""How vLLM hands out hidden states: each completion leaves a safetensors file, which its reply names."""

import fcntl
import json
import os
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

RECORD = "layers.json"  # beside the files: {"layer_ids": [...]}, as the server was given them

# It outlives us. Unless our last line says that all is tidy, it removes our files, and those that were still coming.
_JANITOR = 'exec 3<&0; (read -r _ <&3 || for pause in 0 1 2 4 8 16; do sleep $pause; rm -f -- "$1"*; done) &'


def layer_ids(layers: Sequence[int]) -> list[int]:
    """vLLM counts a layer's input. The id past the last layer is the state before the final norm."""
    return [layer + 1 for layer in layers]


def extraction_arguments(layers: Sequence[int], folder: Path) -> list[str]:
    """For `vllm serve`. Prefix caching has returned too few states."""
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
    return ["--no-enable-prefix-caching", *options]


@contextmanager
def written(path: Path, timeout_s: float) -> Iterator[int]:
    """A descriptor of a reply's file. The reply may come before the write, during which the server holds a lock."""
    lock_path, deadline = Path(f"{path}.lock"), time.monotonic() + timeout_s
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
    """vLLM names a file after its request's id and never removes it. So our ids say whose it is."""

    def __init__(self, owner: str) -> None:
        """An `owner` has one process at a time, which also removes what an earlier one left."""
        self._owner, self._own = f"dflash-{owner}-", f"dflash-{owner}-{uuid.uuid4().hex[:8]}-"
        self._janitors: dict[Path, subprocess.Popen] = {}
        self._in_flight: set[str] = set()
        self._lock = threading.Lock()

    @contextmanager
    def request(self) -> Iterator[str]:
        self._in_flight.add(request_id := self._own + uuid.uuid4().hex[:16])
        try:
            yield request_id
        finally:
            self._in_flight.remove(request_id)

    def watch(self, folder: Path) -> None:
        with self._lock:
            if folder not in self._janitors:
                line = ["sh", "-c", _JANITOR, "sh", str(folder / f"cmpl-{self._own}")]
                quiet = subprocess.DEVNULL
                self._janitors[folder] = janitor = subprocess.Popen(
                    line, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
                )
                janitor.wait()  # The shell ends at once, so what it started is no child of ours.

    def sweep(self) -> None:
        """Remove the files of all requests that nobody waits for."""
        for folder in list(self._janitors):
            for path in list(folder.glob(f"cmpl-{self._owner}*")):
                if not path.name.removeprefix("cmpl-").startswith(tuple(self._in_flight.copy())):
                    path.unlink(missing_ok=True)

    def close(self, tidy: bool) -> None:
        """Unless it is `tidy`, a server may yet write the file of a request that was given up."""
        self.sweep()
        for janitor in self._janitors.values():
            assert janitor.stdin
            with janitor.stdin, suppress(BrokenPipeError):
                os.write(janitor.stdin.fileno(), b"\n" * (tidy and not self._in_flight))
