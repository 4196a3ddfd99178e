"""What a plain step and a round of drafts cost in vLLM. Their ratio is the acceptance length that breaks even."""

import asyncio
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dflash_ddp.benchmarks.generation_speed import PROMPT
from dflash_ddp.benchmarks.vllm_load import load_on, random_server, shaped_target
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.files import write_json
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.serving_config import serving_config
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.engines.serving import ONE_STATE, Deployment, serving_commands
from dflash_ddp.planning.auto import auto_values

LAYERS, DRAFTS = (2, 5), (3, 7)
REQUESTS = (1, 8, 32, 128)
UNTIMED_STEPS, TIMED_STEPS = 8, 64
CONTEXT = 4096  # tokens that the server admits. The timing ends long before a request has them.


def measure_rounds(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """Milliseconds, by server and by requests in flight. None where the cache does not hold that many."""
    results, vocab_size = {}, WORKLOADS[shape].target["vocab_size"]
    for layers, drafts in [(0, 0), *product(LAYERS, DRAFTS)]:
        with drafting_server(settings, shape, layers, drafts) as url:
            times = {requests: asyncio.run(step_ms(url, requests, vocab_size)) for requests in REQUESTS}
        results[f"{layers} layers, {drafts} drafts" if drafts else "plain"] = times
    return results


@contextmanager
def drafting_server(settings: Settings, shape: str, layers: int, drafts: int) -> Iterator[str]:
    """Started as we print and advise for a drafter of recipe=auto. Without `drafts` it has no drafter."""
    with shaped_target(settings, shape) as shaped:
        target = shaped.target.name
        arguments = _printed_arguments(target, shape, layers, drafts) if drafts else [target]
        arguments += ["--max-model-len", str(CONTEXT), "--max-num-seqs", str(max(REQUESTS))]
        # A CUDA graph for each step that is timed, by its tokens
        arguments += ["--cudagraph-capture-sizes", *(str(requests * (1 + drafts)) for requests in REQUESTS)]
        with random_server(shaped, arguments) as url:
            yield url


def _printed_arguments(target: str, shape: str, layers: int, drafts: int) -> list[str]:
    config, defaults = WORKLOADS[shape].config(), Settings()
    auto = defaults.with_values(auto_values(defaults, (), config, gpu=None))
    spec = DrafterSpec.for_target(replace(auto.drafter, layers=layers), facts_of(config), mask_token_id=0)
    export = ExportDir(Path(target, "drafter"))
    export.path.mkdir()
    write_json(export.config, serving_config(spec))
    hybrid = "linear_attention" in getattr(config, "layer_types", ())
    write_json(export.provenance, {"hybrid": hybrid})
    deployment = Deployment(target, str(export), CONTEXT, drafts={"vLLM": drafts})
    (command,) = serving_commands(export, deployment)["vLLM"].commands
    return shlex.split(command)[2:] + [ONE_STATE] * hybrid


async def step_ms(url: str, requests: int, vocab_size: int) -> float | None:
    """The mean time from one step of a request to its next, while all of them decode greedily and none is read."""
    prompts = np.random.default_rng(requests).integers(vocab_size, size=(requests, PROMPT)).tolist()
    async with load_on(url) as load:
        idle = await load.until(lambda now: now.running + now.waiting == 0)
        for prompt in prompts:
            load.keep_asking(iter([{"prompt": prompt, "max_tokens": CONTEXT - PROMPT, "temperature": 0.0}]))
        arrived = await load.until(lambda now: now.running + now.waiting == requests)
        # A step reads at least one waiting prompt, unless the cache has no room for it.
        read = await load.until(
            lambda now: now.started == idle.started + requests or now.steps > arrived.steps + requests * now.running
        )
        first = await load.until(lambda now: now.steps >= read.steps + UNTIMED_STEPS * now.running)
        if first.running < requests:
            return None
        last = await load.until(lambda now: now.steps >= first.steps + TIMED_STEPS * requests)
    if last.running < requests:
        return None
    return 1e3 * (last.steps_s - first.steps_s) / (last.steps - first.steps)
