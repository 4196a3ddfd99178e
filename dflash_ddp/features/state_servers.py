"""Our own vLLM servers of hidden states: whether they fit, their arguments, and their life."""

import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import write_json
from dflash_ddp.core.pretrained import facts_of, load_config
from dflash_ddp.engines.fetching import fetch_weights
from dflash_ddp.engines.hidden_states import RECORD, extraction_arguments, layer_ids
from dflash_ddp.engines.state_cache import ENTRY, StateCache
from dflash_ddp.engines.vllm_arguments import MOST_UTILIZATION, last_value, text_only_arguments
from dflash_ddp.engines.vllm_process import target_arguments, vllm_server
from dflash_ddp.target.checkpoint_files import quantization_of
from dflash_ddp.target.loading import weight_bytes

GIB = 2**30
CONTEXT = GIB  # CUDA's own, and NCCL's. An assumption.
BATCHED_TOKENS = 4096  # in a step, whose hidden states vLLM holds three times over
SEQUENCES = 32  # They fill a step. vLLM's default is 1,024, and it refuses a hybrid with fewer cache blocks than that.
# With these the user has taken the memory in hand, in ways that the estimate does not follow.
_BEYOND_THE_ESTIMATE = (
    *("--max-model-len", "--kv-cache-memory-bytes", "--kv-cache-dtype", "--cpu-offload-gb", "--quantization", "-q"),
    *("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--block-size", "--hf-overrides"),
)


@dataclass(frozen=True)
class ServerMemory:
    """Of each GPU of a server."""

    total: int  # in bytes
    share: float = 1.0  # that the server may use. It is less where other processes are on the GPU too.


@dataclass(frozen=True)
class _Sizing:
    """A server's needs on each of its GPUs, in bytes."""

    cache: StateCache
    weights: int  # of the whole target
    conversation_tokens: int
    answer_tokens: int  # that an evaluation adds

    @property
    def length(self) -> int:
        return self.cache.model_length(self.conversation_tokens + self.answer_tokens + 1)

    @property
    def besides_cache(self) -> int:
        facts = facts_of(self.cache.config)
        activations = (3 * facts.mlp_size // self.cache.gpus + 6 * facts.hidden_size) * ENTRY
        return self.weights // self.cache.gpus + BATCHED_TOKENS * (activations + 3 * self.cache.token_bytes) + CONTEXT

    @property
    def needed(self) -> int:
        return self.besides_cache + self.cache.request_bytes(self.length)

    def utilization(self, memory: ServerMemory) -> float:
        """vLLM would fill the GPU. But it copies each finished request's hidden states, which it does not plan for."""
        copies = 2 * self.length * self.cache.token_bytes
        return round(min(MOST_UTILIZATION * memory.share, memory.share - (copies + CONTEXT) / memory.total), 3)


@contextmanager
def state_servers(
    settings: Settings, layers: list[int], replicas: list[list[str]], memory: ServerMemory | None
) -> Iterator[list[str]]:
    """The addresses of a server on the GPUs of each replica, which all start together. `memory` is None on a CPU."""
    sized = sized_arguments(settings, len(layers), memory)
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
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus))}


def sized_arguments(settings: Settings, layers: int, memory: ServerMemory | None) -> list[str]:
    """Those that decide the memory of a server of so many `layers`. It refuses what cannot fit."""
    config = load_config(settings.target)
    cache = StateCache(config, layers, settings.target.gpus)
    answer_tokens = settings.evaluate.max_new_tokens if settings.evaluate.prompts else 0
    weights = _weight_bytes(settings.target) if memory else 0
    sizing = _Sizing(cache, weights, settings.data.max_length, answer_tokens)
    arguments = ["--max-model-len", str(sizing.length), "--max-num-seqs", str(SEQUENCES)]
    arguments += text_only_arguments(config)
    if memory is None:
        return arguments
    if all(last_value(settings.features.vllm_args, name) is None for name in _BEYOND_THE_ESTIMATE):
        _check_fits(settings, sizing, memory)
    utilization = max(0.01, sizing.utilization(memory))
    arguments += ["--gpu-memory-utilization", str(utilization), "--max-num-batched-tokens", str(BATCHED_TOKENS)]
    return arguments + cache.arguments


def _weight_bytes(target: TargetSettings) -> int:
    """The least that they take. vLLM splits all of them over its GPUs, and leaves MXFP4 packed."""
    whole = weight_bytes(replace(target, gpus=1))
    return whole // 4 if quantization_of(load_config(target)).get("quant_method") == "mxfp4" else whole


def _check_fits(settings: Settings, sizing: _Sizing, memory: ServerMemory) -> None:
    given = _given_utilization(settings.features.vllm_args)

    def room(tried: _Sizing) -> float:
        return (given or tried.utilization(memory)) * memory.total

    def fits(tried: _Sizing) -> bool:
        return tried.needed <= room(tried)

    found = (
        f"A server needs about {sizing.needed / GIB:.1f} GiB on each GPU, and may use {room(sizing) / GIB:.1f}. The "
        f"weights take {sizing.weights / sizing.cache.gpus / GIB:.1f}, and one conversation of {sizing.length:,} "
        f"tokens with the hidden states of {sizing.cache.layers} layers takes "
        f"{sizing.cache.request_bytes(sizing.length) / GIB:.1f}."
    )
    if fits(sizing):
        log.info(found)
        return
    remedies = _remedies(sizing, fits)
    advice = f"It fits with {', or with '.join(remedies)}." if remedies else "No single key makes it fit."
    raise UserError(
        f"vLLM cannot hand out the hidden states of target.name={settings.target.name} here, with "
        f"data.max_length={settings.data.max_length} and target.gpus={settings.target.gpus}. {found} {advice} "
        "Target ranks, which launch/node.sh starts, need no such cache."
    )


def _remedies(sizing: _Sizing, fits: Callable[[_Sizing], bool]) -> list[str]:
    """For each key, the smallest change that is enough by itself."""
    cache, heads = sizing.cache, facts_of(sizing.cache.config).heads
    lengths = range((sizing.conversation_tokens - 1) // 1024 * 1024, 0, -1024)
    shorter = {f"data.max_length={each}": replace(sizing, conversation_tokens=each) for each in lengths}
    fewer = {
        f"{taps} taps in drafter.target_layer_ids": replace(sizing, cache=replace(cache, layers=taps + 1))
        for taps in range(cache.layers - 2, 0, -1)
    }
    wider = {
        f"target.gpus={gpus}": replace(sizing, cache=replace(cache, gpus=gpus))
        for gpus in (2, 4, 8)
        if gpus > cache.gpus and heads % gpus == 0
    }
    best = [next((name for name, tried in each.items() if fits(tried)), None) for each in (shorter, fewer, wider)]
    return [name for name in best if name]


def _given_utilization(arguments: list[str]) -> float | None:
    text = last_value(arguments, "--gpu-memory-utilization")
    try:
        return None if text is None else float(text)
    except ValueError:
        raise UserError(f"features.vllm_args has --gpu-memory-utilization={text}; give a share, as in 0.5.") from None
