"""The speed and memory of a drafter rank: its rows, its optimizer, its checkpoints and its intake of hidden states."""

import json
import os
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from dflash_ddp.benchmarks.timing import matmul_tflops, milliseconds, peak_gib, profile, reset_peak, seconds
from dflash_ddp.benchmarks.workloads import LONG_CONVERSATION, WORKLOADS, random_row
from dflash_ddp.config import Settings
from dflash_ddp.core.compile_cache import compiling, graphs_traced
from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.core.records import Row
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.distributed.job import join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.learner import Totals
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.drafter.stages import flat_gradients
from dflash_ddp.features.host_states import ReadAhead
from dflash_ddp.features.routing import MicroBatch
from dflash_ddp.features.served import PROBE, ServedStates
from dflash_ddp.features.transport import RING, drafter_buffers
from dflash_ddp.planning.memory import drafter_bytes
from dflash_ddp.runs.checkpoints import RunState, Saver
from dflash_ddp.training.models import blank_vocabulary, new_learner
from dflash_ddp.training.warmup import warm_up

DRAFTERS = 3  # as in the default split of eight GPUs
INTAKE_LAYERS = [1, 9, 17, 25, 33, 35]
INTAKE_LENGTH = 2048  # tokens of a conversation
INTAKE_CONVERSATIONS = 4  # in a row
INTAKE_ROWS = 40


class DrafterRank:
    """All that a drafter rank holds on its GPU, warmed up, with random features."""

    def __init__(
        self, settings: Settings, spec: DrafterSpec, row: Row, device: torch.device, buffers: int, shards: int = 1
    ) -> None:
        reset_peak()
        self.chunks = row.chunks(settings.data.row_tokens)
        self.random = np.random.default_rng(settings.seed)
        vocabulary = blank_vocabulary(spec, device)
        for table in (vocabulary.embedding, vocabulary.head):
            table.normal_(std=0.02)
        self.learner = new_learner(settings, spec, vocabulary)
        self.optimizer = Optimizer(self.learner.drafter, settings.train, 0, shards)
        self.buffers = [self.learner.layout.buffer(settings.data.row_tokens, device).normal_() for _ in range(buffers)]
        with compiling(settings.compile):
            self.warm_up = warm_up(self.learner, self.buffers[0])

    def learn(self) -> None:
        """Runs the row forward and backward, which includes drawing its anchors and making its masks."""
        for chunk in self.chunks:
            self.learner.accumulate(chunk, self.learner.draw_blocks(chunk, self.random), self.buffers[0])

    def update(self) -> None:
        """Steps the optimizer, and clears the gradients."""
        weight = Totals.read(self.learner.totals).weight or 1
        self.optimizer.step(1e-5, weight, self.optimizer.gradient_norm().item() / weight)
        self.learner.clear()


def measure_drafter(settings: Settings, device: torch.device, shape: str, **choices: str) -> dict[str, Any]:
    """Times one row of a published recipe as `row_ms`, and the optimizer's step as `update_ms`."""
    workload = WORKLOADS[shape]
    settings, spec = workload.fitted(settings, **choices)
    limit = matmul_tflops(settings.train.precision, device)
    rank = DrafterRank(settings, spec, workload.row(), device, RING)
    rank.learn()
    first_update_s = seconds(rank.update)
    row_ms = milliseconds(rank.learn, settings.bench.repeats)
    results = {
        "row_ms": row_ms,
        "update_ms": 1e3 * seconds(rank.update),
        "peak_gib": peak_gib(),
        "first_step_s": rank.warm_up.seconds + first_update_s,
        "cache_misses": rank.warm_up.cache_misses,
        "profile": profile(rank.learn),
    }
    if "kind" not in choices:  # The share of the limit is reported for plain DFlash only.
        share = workload.drafter_flops(spec, settings.train) / row_ms["median"] / 1e9 / limit
        results |= {"matmul_limit_tflops": limit, "share_of_limit": share}
    return results


def measure_auto(settings: Settings, device: torch.device, shape: str, precision: str) -> dict[str, Any]:
    """Times a whole step of recipe=auto on one drafter rank."""
    workload, settings, spec = WORKLOADS[shape].auto(settings, Gpu.of(device), precision)
    limits = {name: matmul_tflops(name, device) for name in sorted({"bf16", precision})}
    rows = settings.train.rows_per_step
    row = workload.row()
    rank = DrafterRank(settings, spec, row, device, drafter_buffers(settings.train, Split(8, DRAFTERS)))

    def step() -> None:
        for _ in range(rows):
            rank.learn()
        rank.update()

    step_ms = milliseconds(step, settings.bench.repeats)
    teacher_positions = len(rank.learner.draw_blocks(row, rank.random).teacher.unique())
    model_ms = rows * workload.drafter_flops(spec, settings.train, teacher_positions) / limits[precision] / 1e9
    optimizer_ms = rank.optimizer.normuon.flops() / limits["bf16"] / 1e9  # NorMuon's matmuls are always in 16 bits.
    return {
        "step_ms": step_ms,
        "matmul_limit_tflops": limits,
        "share_of_limit": (model_ms + optimizer_ms) / step_ms["median"],
        "share_without_optimizers_flops": model_ms / step_ms["median"],
        "peak_gib": peak_gib(),
        "profile": profile(rank.learn),
        "update_ms": 1e3 * seconds(rank.update),
    }


def measure_long_drafter(settings: Settings, device: torch.device, full_layers: int) -> dict[str, Any]:
    """Times one long conversation in the 27B recipe's rows, on one of three sharded drafters.

    A chunk has as many anchors as a row, so `for_each_anchor` is a chunk's time over that of a row of short ones.
    """
    workload = WORKLOADS["27b"]
    settings, spec = workload.fitted(settings)
    settings = settings.with_values({"data.max_length": LONG_CONVERSATION})
    spec = replace(spec, windows=[workload.window] * (len(spec.windows) - full_layers) + [None] * full_layers)
    rank = DrafterRank(settings, spec, workload.row(), device, RING, DRAFTERS)
    graphs_before = graphs_traced()
    short_ms = milliseconds(rank.learn, settings.bench.repeats)
    rank.chunks = random_row([LONG_CONVERSATION], spec.vocab_size).chunks(settings.data.row_tokens)
    long_ms = milliseconds(rank.learn, settings.bench.repeats)
    rank.update()
    return {
        "short_ms": short_ms,
        "long_ms": long_ms,
        "for_each_anchor": long_ms["median"] / len(rank.chunks) / short_ms["median"],
        "peak_gib": peak_gib(),
        "estimated_gib": drafter_bytes(settings, spec, RING, DRAFTERS).total / GIB,
        "recompiles": graphs_traced() - graphs_before,
    }


def measure_shards(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Measures each optimizer's state and step, whole and for each shard. The exchange of weights is left out."""
    _, spec = WORKLOADS["27b"].fitted(settings)
    with device:
        drafter = Drafter(spec)
    gradients = list(flat_gradients(drafter))

    def measured(name: str, shard: int, shards: int) -> dict[str, float]:
        reset_peak()
        for gradient in gradients:
            gradient.normal_()
        before = torch.cuda.memory_allocated()
        optimizer = Optimizer(drafter, replace(settings.train, optimizer=name), shard, shards)
        state_bytes = torch.cuda.memory_allocated() - before
        step_ms = milliseconds(partial(optimizer.step, 1e-6, 1, 0), settings.bench.repeats)
        return {"state_gib": state_bytes / GIB, "step_ms": step_ms["median"]}

    results = {}
    for name in ("adamw", "muon", "normuon"):
        whole = measured(name, 0, 1)
        results[name] = {"whole": whole, "shards": [measured(name, shard, DRAFTERS) for shard in range(DRAFTERS)]}
    return results


def measure_saving(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Measures how long a checkpoint of the 27B recipe holds up training: by its copy, and by slowing later rows."""
    workload = WORKLOADS["27b"]
    rank = DrafterRank(*workload.fitted(settings), workload.row(), device, RING)
    usual_row_s = milliseconds(rank.learn, settings.bench.repeats)["median"] / 1e3
    optimizer = rank.optimizer
    state = RunState(rank.learner.spec, {}, "")
    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(RunDir(Path(folder)), optimizer.parameters, optimizer.state_shapes, keep=1)
        copy_s = seconds(lambda: saver.save(state, (), optimizer.state().items()))
        rows_while_writing_s = []
        while saver.is_writing():
            rows_while_writing_s.append(seconds(rank.learn))
        saver.close()
        size = sum(file.stat().st_size for file in saver.run.checkpoint(0).path.iterdir())
    write_s = sum(rows_while_writing_s)
    slowed_s = write_s - usual_row_s * len(rows_while_writing_s)
    return {"held_up_s": copy_s + slowed_s, "copy_s": copy_s, "write_s": write_s, "gib": size / GIB}


def measure_intake(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Measures how fast hidden states reach a drafter's buffer, with every check, from a server that does no work.

    The states have Qwen3-8B's width, in bf16. For comparison, `copy_gb_s` is the speed of one thread's memcpy.
    """
    config = WORKLOADS["8b"].config()
    token_ids = np.arange(INTAKE_LENGTH)
    row = Row.pack([(token_ids, token_ids > 0)] * INTAKE_CONVERSATIONS, INTAKE_CONVERSATIONS * INTAKE_LENGTH)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as scratch,
        ThreadingHTTPServer(("127.0.0.1", 0), _LinkingServer) as server,
    ):
        _LinkingServer.folder = Path(scratch)
        _write_target_and_states(scratch, config, token_ids)
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = settings.with_values({"target.name": scratch, "features.url": url})
        buffer = torch.zeros(row.tokens, len(INTAKE_LAYERS) * config.hidden_size, dtype=torch.bfloat16, device=device)
        intake_s = _time_intake(settings, row, buffer)
        server.shutdown()
    source = np.ones(2**28, np.uint8)
    copy = np.ones_like(source)
    copy_ms = milliseconds(lambda: np.copyto(copy, source), settings.bench.repeats)["median"]
    return {"gb_s": INTAKE_ROWS * buffer.nbytes / intake_s / 1e9, "copy_gb_s": source.nbytes / copy_ms / 1e6}


class _LinkingServer(BaseHTTPRequestHandler):
    """A stand-in for vLLM. It answers with a hard link to a file in `folder`, which is named by the prompt's length."""

    folder: Path

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.folder / f"cmpl-{request['request_id']}.safetensors"
        os.link(self.folder / str(len(request["prompt"])), path)
        Path(f"{path}.lock").touch()
        choice = {"logprobs": {"top_logprobs": [{"token_id:0": 0.0}]}}
        self.send_response(200)
        self.end_headers()
        reply = {"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_: Any) -> None:
        pass


def _write_target_and_states(folder: str, config: Any, token_ids: np.ndarray) -> None:
    """Writes as much of a target as a drafter rank reads, and the files that `_LinkingServer` hands out."""
    width = config.hidden_size
    config.vocab_size = 128
    config.save_pretrained(folder)
    weights = {"model.embed_tokens.weight": torch.zeros(128, width), "model.norm.weight": torch.ones(width)}
    save_file(weights, f"{folder}/model.safetensors")
    for ids in (PROBE, token_ids):
        states = torch.randn(len(ids), len(INTAKE_LAYERS), width).bfloat16()
        save_file({"hidden_states": states, "token_ids": torch.tensor(ids)}, f"{folder}/{len(ids)}")


def _time_intake(settings: Settings, row: Row, buffer: torch.Tensor) -> float:
    batches = [MicroBatch(place, 0) for place in range(INTAKE_ROWS)]
    layers = INTAKE_LAYERS
    with (
        join(settings, Launch(), "drafter", "This benchmark needs more memory", owns_process=False) as job,
        closing(ServedStates(settings, layers, "benchmark")) as states,
    ):
        staging = [states.staging(layers, row.tokens, buffer.is_cuda) for _ in range(settings.features.rows_ahead)]
        started = time.perf_counter()
        with closing(ReadAhead(states, layers, batches, lambda _: row, staging, job.watchdog)) as source:
            for batch in batches:
                source.start(batch, buffer)
                source.finish(batch, buffer)
        return time.perf_counter() - started
