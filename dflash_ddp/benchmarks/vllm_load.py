"""A vLLM server with random weights, and a steady load on it. Its own counters keep the time."""

import asyncio
import re
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import httpx

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.endpoints import client_options, quoted
from dflash_ddp.engines.vllm_process import vllm_server
from dflash_ddp.generation.own_server import server_environment

POLL_S = 0.1  # Reading the counters more often would slow the server's front end.


class Counters(NamedTuple):
    """A server's, at one moment."""

    clock_s: float
    running: int
    waiting: int
    started: int  # requests that have had their first token
    generated: int  # tokens
    steps: int  # of all requests together, after their first token. A round of drafts is one step.
    steps_s: float  # what those took


@contextmanager
def shaped_target(settings: Settings, shape: str) -> Iterator[Settings]:
    """The settings, with a target that is only a config.json in a temporary folder."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = WORKLOADS[shape].config()
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.dtype = "bfloat16"
    with tempfile.TemporaryDirectory(prefix="dflash-") as folder:
        config.save_pretrained(folder)
        yield replace(settings, target=TargetSettings(name=folder))


@contextmanager
def random_server(settings: Settings, arguments: list[str]) -> Iterator[str]:
    """The address of `vllm serve` with these arguments, for the settings that `shaped_target` gives."""
    asked = settings.regenerate
    arguments = [*arguments, "--load-format", "dummy", "--skip-tokenizer-init", *asked.vllm_args]
    log_path = settings.run_dir.path / ".vllm.bench.log"
    with vllm_server(arguments, log_path, asked.timeout_s, server_environment(asked)) as url:
        yield url


class Load:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._senders: list[asyncio.Task] = []

    def keep_asking(self, requests: Iterator[dict[str, Any]]) -> None:
        """One more client, which sends its next request when the last one is answered."""
        self._senders.append(asyncio.create_task(self._ask(requests)))

    async def until(self, holds: Callable[[Counters], bool]) -> Counters:
        while not holds(counters := await self._counters()):
            for sender in self._senders:
                if sender.done():
                    sender.result()
                    raise UserError("The server's answers ended before they were timed.")
            await asyncio.sleep(POLL_S)
        return counters

    async def stop(self) -> None:
        """vLLM drops a request whose connection is closed."""
        senders, self._senders = self._senders, []
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, return_exceptions=True)

    async def _ask(self, requests: Iterator[dict[str, Any]]) -> None:
        for request in requests:
            reply = await self._client.post("/v1/completions", json=request | {"ignore_eos": True})
            if reply.is_error:
                raise UserError(f"vLLM refused a request of the benchmark: {quoted(reply.text)}")

    async def _counters(self) -> Counters:
        page = (await self._client.get("/metrics")).raise_for_status().text
        found = {name: float(value) for name, value in re.findall(r"^vllm:(\w+){.*} (\S+)$", page, re.MULTILINE)}
        return Counters(
            clock_s=time.perf_counter(),
            running=round(found["num_requests_running"]),
            waiting=round(found["num_requests_waiting"]),
            started=round(found["time_to_first_token_seconds_count"]),
            generated=round(found["generation_tokens_total"]),
            steps=round(found["inter_token_latency_seconds_count"]),
            steps_s=found["inter_token_latency_seconds_sum"],
        )


@asynccontextmanager
async def load_on(url: str) -> AsyncIterator[Load]:
    async with httpx.AsyncClient(base_url=url, timeout=None, **client_options(url)) as client:
        load = Load(client)
        try:
            yield load
        finally:
            await load.stop()
