"""How fast one drafter rank takes in hidden states, from a stand-in for vLLM that does no work."""

import json
import os
import tempfile
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from dflash_ddp.benchmarks.timing import milliseconds
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.row import Row
from dflash_ddp.distributed.job import join
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.features.micro_batch import MicroBatch
from dflash_ddp.features.read_ahead import ReadAhead
from dflash_ddp.features.served import PROBE, ServedStates

LAYERS, LENGTH, CONVERSATIONS, ROWS = [1, 9, 17, 25, 33, 35], 2048, 4, 40


class _LinkingServer(BaseHTTPRequestHandler):
    """It answers with a hard link to a file that is already written."""

    folder: Path

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.folder / f"cmpl-{asked['request_id']}.safetensors"
        os.link(self.folder / str(len(asked["prompt"])), path)
        Path(f"{path}.lock").touch()
        choice = {"logprobs": {"top_logprobs": [{"token_id:0": 0.0}]}}
        self.send_response(200)
        self.end_headers()
        reply = {"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_: Any) -> None:
        pass


def measure_intake(settings: Settings, device: torch.device) -> dict[str, Any]:
    """At Qwen3-8B's width in bf16, with every check, into the drafter's buffer. `copy_gb_s` is one thread's memcpy."""
    config, token_ids = WORKLOADS["8b"].config(), np.arange(LENGTH)
    row, width = Row.pack([(token_ids, token_ids > 0)] * CONVERSATIONS, CONVERSATIONS * LENGTH), config.hidden_size
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as scratch,
        ThreadingHTTPServer(("127.0.0.1", 0), _LinkingServer) as server,
    ):
        _LinkingServer.folder, config.vocab_size = Path(scratch), 128
        config.save_pretrained(scratch)
        weights = {"model.embed_tokens.weight": torch.zeros(128, width), "model.norm.weight": torch.ones(width)}
        save_file(weights, f"{scratch}/model.safetensors")
        for ids in (PROBE, token_ids):
            states = torch.randn(len(ids), len(LAYERS), width).bfloat16()
            save_file({"hidden_states": states, "token_ids": torch.tensor(ids)}, f"{scratch}/{len(ids)}")
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = settings.with_values(
            {"target.name": scratch, "features.url": f"http://127.0.0.1:{server.server_port}"}
        )
        buffer = torch.zeros(row.tokens, len(LAYERS) * width, dtype=torch.bfloat16, device=device)
        seconds = _take_in(settings, row, buffer)
        server.shutdown()
    source, copy = np.ones(2**28, np.uint8), np.ones(2**28, np.uint8)
    copy_ms = milliseconds(lambda: np.copyto(copy, source), settings.bench.repeats)["median"]
    return {"gb_s": ROWS * buffer.nbytes / seconds / 1e9, "copy_gb_s": source.nbytes / copy_ms / 1e6}


def _take_in(settings: Settings, row: Row, buffer: torch.Tensor) -> float:
    batches = [MicroBatch(place, 0) for place in range(ROWS)]
    with (
        join(settings, Launch(), "drafter", "This benchmark needs more memory", owns_process=False) as job,
        closing(ServedStates(settings, LAYERS, "benchmark")) as states,
    ):
        staging = [states.staging(LAYERS, row.tokens, buffer.is_cuda) for _ in range(settings.features.rows_ahead)]
        started = time.perf_counter()
        with closing(ReadAhead(states, LAYERS, batches, lambda _: row, staging, job.watchdog)) as source:
            for batch in batches:
                source.start(batch, buffer)
                source.finish(batch, buffer)
        return time.perf_counter() - started
