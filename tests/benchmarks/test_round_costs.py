"""The benchmark of a round's cost, against an engine that takes one step whenever its counters are read."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

from dflash_ddp.benchmarks import engine_speed
from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.launcher import last_value
from dflash_ddp.target.loading import hide_gpu_kernels

PROMPT_MS = 500  # that reading a prompt adds to a step


def decoding_ms(requests):
    return 4 + requests / 8


@dataclass
class Engine:
    room: int
    refuses: bool = False
    requests: list = field(default_factory=list)
    running: list = field(default_factory=list)
    started: int = 0
    steps: int = 0
    steps_s: float = 0.0

    async def handle(self, request):
        if request.url.path == "/metrics":
            await asyncio.sleep(0)
            return httpx.Response(200, text=self.step())
        if self.refuses:
            return httpx.Response(400, text="too long")
        self.requests.append(request)
        try:
            await asyncio.Event().wait()
        finally:
            self.requests.remove(request)

    def step(self):
        self.running = [each for each in self.running if each in self.requests]
        waiting = [each for each in self.requests if each not in self.running]
        read = waiting[: min(2, self.room - len(self.running))]
        self.steps += len(self.running)
        self.steps_s += len(self.running) * (decoding_ms(len(self.running)) + PROMPT_MS * len(read)) / 1e3
        self.running += read
        self.started += len(read)
        counters = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": len(waiting) - len(read),
            "time_to_first_token_seconds_count": self.started,
            "generation_tokens_total": self.started + self.steps,
            "inter_token_latency_seconds_count": self.steps,
            "inter_token_latency_seconds_sum": self.steps_s,
        }
        return "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in counters.items())


@pytest.fixture
def timed(monkeypatch):
    def step_ms(engine, requests):
        monkeypatch.setattr(engine_speed, "POLL_S", 0)
        monkeypatch.setattr(engine_speed, "client_options", lambda _: {"transport": httpx.MockTransport(engine.handle)})
        return asyncio.run(engine_speed.step_ms("http://engine", requests, vocab_size=100))

    return step_ms


def test_a_step_is_timed_with_all_requests_running_and_no_prompt_being_read(timed):
    engine = Engine(room=32)
    for requests in (1, 8, 32):
        assert timed(engine, requests) == pytest.approx(decoding_ms(requests))
        assert not engine.requests


def test_a_load_that_the_cache_does_not_hold_gets_no_figure(timed):
    assert timed(Engine(room=7), 8) is None


def test_a_refused_request_ends_the_benchmark_with_the_servers_words(timed):
    with pytest.raises(UserError, match="too long"):
        timed(Engine(room=8, refuses=True), 8)


@pytest.mark.parametrize(("shape", "width"), [("1_7b", 2048), ("27b", 5120)])
def test_each_server_has_the_drafter_that_its_row_names_and_a_graph_for_each_load(shape, width, monkeypatch):
    started = []

    @contextmanager
    def random_server(_, arguments):
        speculation = json.loads(last_value(arguments, "--speculative-config") or "{}")
        drafter = json.loads(Path(speculation["model"], "config.json").read_text()) if speculation else {}
        drafts = speculation.get("num_speculative_tokens", 0)
        assert drafter.get("hidden_size", width) == width
        assert last_value(arguments, "--max-num-seqs") == "128"
        assert ("--use-replayssm" in arguments) == (shape == "27b" and drafts > 0)
        assert arguments[-4:] == [str(requests * (1 + drafts)) for requests in (1, 8, 32, 128)]
        started.append((drafter.get("num_hidden_layers", 0), drafts))
        yield "http://engine"

    async def step_ms(_, requests, vocab_size):
        return *started[-1], requests

    hide_gpu_kernels()
    monkeypatch.setattr(engine_speed, "random_server", random_server)
    monkeypatch.setattr(engine_speed, "step_ms", step_ms)
    found = engine_speed.measure_rounds(Settings(), None, shape)
    assert len(found) == 5 and found["plain"][128] == (0, 0, 128)
    assert found["2 layers, 7 drafts"][8] == (2, 7, 8) and found["5 layers, 3 drafts"][1] == (5, 3, 1)
