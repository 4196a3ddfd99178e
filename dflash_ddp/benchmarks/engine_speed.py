"""The speed of the inference engines, with random weights: generating answers, and a round of drafts in vLLM.

Each measurement is taken under a steady load, as in the middle of a long run. vLLM is timed by its own counters.
"""

import asyncio
import re
import shlex
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import torch

from dflash_ddp.benchmarks.timing import peak_gib, profile, reset_peak, seconds
from dflash_ddp.benchmarks.workloads import ANSWER, PROMPT, WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings, TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import write_json
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.engines.endpoints import client_options, quoted
from dflash_ddp.engines.launcher import server_environment, target_arguments, vllm_server
from dflash_ddp.engines.serving import ONE_STATE, Deployment, serving_commands
from dflash_ddp.engines.sizing import GpuMemory, engine_arguments
from dflash_ddp.generation.batches import BURST, Batch, Request
from dflash_ddp.generation.local import fastest_batch
from dflash_ddp.planning.auto import auto_values
from dflash_ddp.training.models import random_model

TIMED_BURSTS = 16
POLL_S = 0.1  # Reading the counters more often would slow the server's front end.

# A round of drafts is timed for each of these drafters and loads.
ROUND_LAYERS = (2, 5)
ROUND_DRAFTS = (3, 7)
ROUND_REQUESTS = (1, 8, 32, 128)
UNTIMED_STEPS = 8
TIMED_STEPS = 64
SERVER_CONTEXT = 4096  # tokens that the server admits. The timing ends long before a request has that many.


def measure_generation(settings: Settings, device: torch.device, shape: str, precision: str = "bf16") -> dict[str, Any]:
    """Times generation through transformers."""
    reset_peak()
    config = WORKLOADS[shape].config()
    with steady_batch(settings.with_values({"regenerate.precision": precision}), config, device) as steady:
        return {
            "tokens_per_second": steady.tokens_per_second(),
            "batch_size": steady.batch.size,
            "peak_gib": peak_gib(),
            "profile": profile(steady.advance),
        }


@contextmanager
def steady_batch(
    settings: Settings, config: Any, device: torch.device, prompt: float = PROMPT, answer: float = ANSWER
) -> Iterator["SteadyBatch"]:
    """A model with random weights samples a stop token at random, so the answers vary in length."""
    model = random_model(config, config.get_text_config().num_hidden_layers, device)
    stop_tokens = range(0, model.config.vocab_size, max(1, round(answer)))
    with fastest_batch(model, settings.with_values({"regenerate.temperature": 1.0}), stop_tokens) as batch:
        yield SteadyBatch(batch, model.config, settings.regenerate.max_new_tokens, prompt, answer)


class SteadyBatch:
    """A continuous batch whose prompts never run out. `prompt` and `answer` are their mean lengths."""

    def __init__(self, batch: Batch, config: Any, max_new_tokens: int, prompt: float, answer: float) -> None:
        self._random = np.random.default_rng(0)
        self._prompt = prompt
        self._vocab_size = config.vocab_size
        self._context = config.max_position_embeddings
        self._max_new_tokens = max_new_tokens
        self.batch = batch
        # The first prompts are longer, as if their answers were under way.
        under_way = np.minimum(self._random.exponential(answer, self.batch.size), self._max_new_tokens - 1)
        self._requests = [self._request(int(tokens)) for tokens in under_way]
        self._waiting = deque(self._requests)
        self.advance(4)

    def advance(self, bursts: int = 1) -> None:
        for _ in range(bursts):
            while len(self._waiting) < self.batch.size:
                self._requests.append(self._request())
                self._waiting.append(self._requests[-1])
            self.batch.advance(self._waiting)

    def tokens_per_second(self) -> float:
        """Counts only the answers' tokens, over a time that includes the prefill of the prompts."""
        before = self._generated()
        spent = seconds(lambda: self.advance(TIMED_BURSTS))
        return (self._generated() - before) / spent

    def _generated(self) -> int:
        return sum(len(request.answer) for request in self._requests)

    def _request(self, under_way: int = 0) -> Request:
        length = min(_prompt_length(self._random, self._prompt) + under_way, self._context - 1)
        prompt = self._random.integers(self._vocab_size, size=length).tolist()
        return Request(prompt, min(self._max_new_tokens - under_way, self._context - length))


def _prompt_length(random: np.random.Generator, mean: float) -> int:
    return 1 + int(mean * random.uniform(0.75, 1.25))


def measure_vllm(settings: Settings, device: torch.device, shape: str, precision: str = "bf16") -> dict[str, Any]:
    """Times generation through the vLLM server that a run would start, on the workload of `SteadyBatch`."""
    with shaped_target(settings.with_values({"regenerate.precision": precision}), shape) as shaped:
        arguments = target_arguments(shaped.target, device.type == "cpu")
        arguments += engine_arguments(shaped, GpuMemory.of(device))
        with random_server(shaped, arguments) as url:
            return asyncio.run(_steady_rate(url, settings.regenerate, WORKLOADS[shape].target["vocab_size"]))


async def _steady_rate(url: str, regenerate: RegenerateSettings, vocab_size: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    clients = regenerate.vllm_concurrency

    def requests() -> Iterator[dict[str, Any]]:
        # A client's first prompt is longer, as if its answer were under way.
        under_way = min(int(random.exponential(ANSWER)), regenerate.max_new_tokens - 1)
        while True:
            prompt = random.integers(vocab_size, size=_prompt_length(random, PROMPT) + under_way)
            answer = min(int(random.geometric(1 / ANSWER)), regenerate.max_new_tokens - under_way)
            yield {"prompt": prompt.tolist(), "max_tokens": answer, "temperature": 1.0}
            under_way = 0

    async with load_on(url) as load:
        for _ in range(clients):
            load.add_client(requests())
        prefilled = await load.until(lambda now: now.started >= clients)
        first = await load.until(lambda now: now.generated >= prefilled.generated + BURST * prefilled.running)
        last = await load.until(lambda now: now.generated >= first.generated + TIMED_BURSTS * BURST * first.running)
    rate = (last.generated - first.generated) / (last.clock_s - first.clock_s)
    return {"tokens_per_second": rate, "batch_size": last.running}


def measure_rounds(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """The milliseconds of a plain step and of a round of drafts in vLLM, by server and by requests in flight.

    Their ratio is the acceptance length that breaks even. A load that the server's cache cannot hold gets None.
    """
    vocab_size = WORKLOADS[shape].target["vocab_size"]
    results = {}
    for layers, drafts in [(0, 0), *product(ROUND_LAYERS, ROUND_DRAFTS)]:
        name = f"{layers} layers, {drafts} drafts" if drafts else "plain"
        with drafting_server(settings, shape, layers, drafts) as url:
            results[name] = {requests: asyncio.run(step_ms(url, requests, vocab_size)) for requests in ROUND_REQUESTS}
    return results


@contextmanager
def drafting_server(settings: Settings, shape: str, layers: int, drafts: int) -> Iterator[str]:
    """Yields the address of a server with a drafter of recipe=auto, or with no drafter if `drafts` is 0."""
    with shaped_target(settings, shape) as shaped:
        target = shaped.target.name
        arguments = _printed_arguments(target, shape, layers, drafts) if drafts else [target]
        arguments += ["--max-model-len", str(SERVER_CONTEXT), "--max-num-seqs", str(max(ROUND_REQUESTS))]
        # Each load gets a CUDA graph, whose size is the number of tokens in its step.
        arguments += ["--cudagraph-capture-sizes", *(str(requests * (1 + drafts)) for requests in ROUND_REQUESTS)]
        with random_server(shaped, arguments) as url:
            yield url


def _printed_arguments(target: str, shape: str, layers: int, drafts: int) -> list[str]:
    """Writes a drafter's config into the target's folder, and returns the arguments that we advise for serving it."""
    config = WORKLOADS[shape].config()
    auto = Settings().with_values(auto_values(Settings(), (), config, gpu=None))
    spec = DrafterSpec.for_target(replace(auto.drafter, layers=layers), facts_of(config), mask_token_id=0)
    export = ExportDir(Path(target, "drafter"))
    export.path.mkdir()
    write_json(export.config, serving_config(spec))
    hybrid = "linear_attention" in getattr(config, "layer_types", ())
    write_json(export.provenance, {"hybrid": hybrid})
    deployment = Deployment(target, str(export), SERVER_CONTEXT, drafts={"vLLM": drafts})
    (command,) = serving_commands(export, deployment)["vLLM"].commands
    arguments = shlex.split(command)[2:]
    if hybrid:
        arguments.append(ONE_STATE)
    return arguments


async def step_ms(url: str, requests: int, vocab_size: int) -> float | None:
    """The mean time between two steps of a request, while all requests decode greedily and none is prefilled."""
    prompts = np.random.default_rng(requests).integers(vocab_size, size=(requests, PROMPT)).tolist()
    async with load_on(url) as load:
        idle = await load.until(lambda now: now.running + now.waiting == 0)
        for prompt in prompts:
            load.add_client(iter([{"prompt": prompt, "max_tokens": SERVER_CONTEXT - PROMPT, "temperature": 0.0}]))
        arrived = await load.until(lambda now: now.running + now.waiting == requests)
        # A step prefills at least one waiting prompt, unless the cache has no room for it.
        prefilled = await load.until(
            lambda now: now.started == idle.started + requests or now.steps > arrived.steps + requests * now.running
        )
        first = await load.until(lambda now: now.steps >= prefilled.steps + UNTIMED_STEPS * now.running)
        if first.running < requests:
            return None
        last = await load.until(lambda now: now.steps >= first.steps + TIMED_STEPS * requests)
    if last.running < requests:
        return None
    return 1e3 * (last.steps_s - first.steps_s) / (last.steps - first.steps)


@contextmanager
def shaped_target(settings: Settings, shape: str) -> Iterator[Settings]:
    """Yields the settings with a target that is only a config.json in a temporary folder."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = WORKLOADS[shape].config()
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.dtype = "bfloat16"
    with tempfile.TemporaryDirectory(prefix="dflash-") as folder:
        config.save_pretrained(folder)
        yield replace(settings, target=TargetSettings(name=folder))


@contextmanager
def random_server(settings: Settings, arguments: list[str]) -> Iterator[str]:
    """Yields the address of `vllm serve` with random weights, for the settings that `shaped_target` gives."""
    regenerate = settings.regenerate
    arguments = [*arguments, "--load-format", "dummy", "--skip-tokenizer-init", *regenerate.vllm_args]
    log_path = settings.run_dir.path / ".vllm.bench.log"
    with vllm_server(arguments, log_path, regenerate.timeout_s, server_environment(regenerate)) as url:
        yield url


class Counters(NamedTuple):
    """A vLLM server's counters at one moment."""

    clock_s: float
    running: int
    waiting: int
    started: int  # requests that have had their first token
    generated: int  # tokens
    steps: int  # of all requests together, after their first token. A round of drafts is one step.
    steps_s: float  # the time that those steps took


class Load:
    """Clients that keep a vLLM server busy."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http
        self._clients: list[asyncio.Task] = []

    def add_client(self, requests: Iterator[dict[str, Any]]) -> None:
        """Starts a client that sends its next request as soon as the last one is answered."""
        self._clients.append(asyncio.create_task(self._send(requests)))

    async def until(self, condition: Callable[[Counters], bool]) -> Counters:
        """Returns the first counters that meet the condition."""
        while True:
            counters = await self._counters()
            if condition(counters):
                return counters
            for client in self._clients:
                if client.done():
                    client.result()  # This raises the client's own error, if it has one.
                    raise UserError("The server's answers ended before they were timed.")
            await asyncio.sleep(POLL_S)

    async def stop(self) -> None:
        """Closes the clients' connections, which makes vLLM drop their requests."""
        for client in self._clients:
            client.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    async def _send(self, requests: Iterator[dict[str, Any]]) -> None:
        for request in requests:
            reply = await self._http.post("/v1/completions", json=request | {"ignore_eos": True})
            if reply.is_error:
                raise UserError(f"vLLM refused a request of the benchmark: {quoted(reply.text)}")

    async def _counters(self) -> Counters:
        page = (await self._http.get("/metrics")).raise_for_status().text
        metrics = {name: float(value) for name, value in re.findall(r"^vllm:(\w+){.*} (\S+)$", page, re.MULTILINE)}
        return Counters(
            clock_s=time.perf_counter(),
            running=round(metrics["num_requests_running"]),
            waiting=round(metrics["num_requests_waiting"]),
            started=round(metrics["time_to_first_token_seconds_count"]),
            generated=round(metrics["generation_tokens_total"]),
            steps=round(metrics["inter_token_latency_seconds_count"]),
            steps_s=metrics["inter_token_latency_seconds_sum"],
        )


@asynccontextmanager
async def load_on(url: str) -> AsyncIterator[Load]:
    async with httpx.AsyncClient(base_url=url, timeout=None, **client_options(url)) as http:
        load = Load(http)
        try:
            yield load
        finally:
            await load.stop()
