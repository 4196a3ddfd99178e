"""Speed of generating with either engine, in the middle of a long run."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dflash_ddp.benchmarks.timing import peak_gib, profile, seconds, start_afresh
from dflash_ddp.benchmarks.vllm_load import load_on, random_server, shaped_target
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.engines.vllm_process import target_arguments
from dflash_ddp.generation.continuous import BURST
from dflash_ddp.generation.local import new_batch
from dflash_ddp.generation.request import Request
from dflash_ddp.generation.server_sizing import GpuMemory, engine_arguments
from dflash_ddp.training.models import random_model

PROMPT = ANSWER = 512  # tokens, on average
BURSTS = 16  # that are timed


class SteadyBatch:
    """Prompts never run out. Random weights that sample meet a stop token at random, so answers vary in length."""

    def __init__(self, model: Any, asked: RegenerateSettings, prompt: float, answer: float) -> None:
        config, self.random, self.prompt = model.config, np.random.default_rng(0), prompt
        self.vocab_size, self.context, self.most = (
            config.vocab_size,
            config.max_position_embeddings,
            asked.max_new_tokens,
        )
        stops = range(0, self.vocab_size, max(1, round(answer)))
        self.batch = new_batch(model, replace(asked, temperature=1.0), stops, seed=0)
        # The first prompts are longer, as if their answers were under way.
        said = np.minimum(self.random.exponential(answer, self.batch.size), self.most - 1)
        self.requests = [self._request(int(each)) for each in said]
        self.waiting = deque(self.requests)
        self.advance(3)

    def advance(self, bursts: int = 1) -> None:
        for _ in range(bursts):
            while len(self.waiting) < self.batch.size:
                self.requests.append(self._request())
                self.waiting.append(self.requests[-1])
            self.batch.advance(self.waiting)

    def tokens_per_second(self) -> float:
        """Of answers. The time includes reading the prompts."""
        before = self._said()
        spent = seconds(lambda: self.advance(BURSTS))
        return (self._said() - before) / spent

    def _said(self) -> int:
        return sum(len(each.answer) for each in self.requests)

    def _request(self, said: int = 0) -> Request:
        length = min(1 + said + int(self.prompt * self.random.uniform(0.75, 1.25)), self.context - 1)
        prompt = self.random.integers(self.vocab_size, size=length).tolist()
        return Request(prompt, min(self.most - said, self.context - length))


def measure_generation(settings: Settings, device: torch.device, shape: str, precision: str = "bf16") -> dict[str, Any]:
    start_afresh()
    config, asked = WORKLOADS[shape].config(), replace(settings.regenerate, precision=precision)
    steady = SteadyBatch(random_model(config, config.num_hidden_layers, device), asked, PROMPT, ANSWER)
    return {
        "tokens_per_second": steady.tokens_per_second(),
        "batch_size": steady.batch.size,
        "peak_gib": peak_gib(),
        "profile": profile(steady.advance),
    }


def measure_vllm(settings: Settings, device: torch.device, shape: str, precision: str = "bf16") -> dict[str, Any]:
    """Our own generation server, on the workload of `SteadyBatch`."""
    with shaped_target(settings.with_values({"regenerate.precision": precision}), shape) as shaped:
        arguments = target_arguments(shaped.target, device.type == "cpu")
        arguments += engine_arguments(shaped, GpuMemory.of(device))
        with random_server(shaped, arguments) as url:
            return asyncio.run(steady_rate(url, settings.regenerate, WORKLOADS[shape].target["vocab_size"]))


async def steady_rate(url: str, asked: RegenerateSettings, vocab_size: int) -> dict[str, Any]:
    random, clients = np.random.default_rng(0), asked.vllm_concurrency

    def requests() -> Iterator[dict[str, Any]]:
        said = min(int(random.exponential(ANSWER)), asked.max_new_tokens - 1)  # as if its first were under way
        while True:
            prompt = random.integers(vocab_size, size=1 + said + int(PROMPT * random.uniform(0.75, 1.25)))
            answer = min(int(random.geometric(1 / ANSWER)), asked.max_new_tokens - said)
            yield {"prompt": prompt.tolist(), "max_tokens": answer, "temperature": 1.0}
            said = 0

    async with load_on(url) as load:
        for _ in range(clients):
            load.keep_asking(requests())
        read = await load.until(lambda now: now.started >= clients)
        first = await load.until(lambda now: now.generated >= read.generated + BURST * read.running)
        last = await load.until(lambda now: now.generated >= first.generated + BURSTS * BURST * first.running)
    rate = (last.generated - first.generated) / (last.clock_s - first.clock_s)
    return {"tokens_per_second": rate, "batch_size": last.running}
