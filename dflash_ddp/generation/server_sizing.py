"""The arguments of our generation server that decide its speed and its memory."""

import math
from typing import Any, NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.pretrained import base_of, facts_of, load_config
from dflash_ddp.engines.vllm_arguments import MOST_UTILIZATION, text_only_arguments
from dflash_ddp.target.checkpoint_files import fetch, quantization_of
from dflash_ddp.target.loading import weight_bytes

GIB = 2**30
SERVER_CONTEXT = 2 * GIB  # CUDA and NCCL take this in the server before it looks at the free memory. An assumption.
WORKSPACE = 3 * GIB  # for activations and CUDA graphs. An assumption.
BATCHED_TOKENS = 8192  # vLLM's 2,048 on smaller GPUs is less than one cache block of some hybrids.
USUAL_TOKENS = 512  # that a running sequence has in the KV cache
# The tokens of the steps that get a CUDA graph. vLLM's own sizes end at 512, which a step passes whenever it reads a
# new prompt beside the running answers, and without a graph the GPU waits for Python.
GRAPH_TOKENS = (1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2049, 128))


class GpuMemory(NamedTuple):
    """Of one GPU, in bytes."""

    free: int
    total: int

    @classmethod
    def of(cls, device: torch.device) -> "GpuMemory | None":
        """Once this process has given back all that it can. None on a CPU."""
        if device.type != "cuda":
            return None
        free_memory()
        return cls(*torch.cuda.mem_get_info(device))

    @property
    def utilization(self) -> float:
        """The share of the total that a server may take. vLLM refuses to start unless that much is free."""
        percent = math.floor(100 * (self.free - SERVER_CONTEXT) / self.total)
        return min(MOST_UTILIZATION, max(1, percent) / 100)


def engine_arguments(settings: Settings, memory: GpuMemory | None) -> list[str]:
    """Of the target's files it reads only the configs. `memory` is None on a CPU."""
    config = load_config(settings.target)
    arguments = ["--max-model-len", "auto"]  # the target's, or as much of it as the memory holds
    arguments += text_only_arguments(config)
    if memory is None:
        return arguments
    arguments += ["--gpu-memory-utilization", f"{memory.utilization:g}"]
    sequences = most_sequences(settings, config, memory)
    arguments += ["--max-num-seqs", str(sequences)]
    arguments += ["--max-num-batched-tokens", str(max(BATCHED_TOKENS, sequences))]
    if not any("cudagraph" in word for word in settings.regenerate.vllm_args):  # vLLM refuses two such choices.
        arguments += ["--cudagraph-capture-sizes", *map(str, GRAPH_TOKENS)]
    if settings.regenerate.precision == "fp8":
        arguments += ["--kv-cache-dtype", "fp8"]
        if not _is_quantized(settings.target, config):  # vLLM's plain "fp8" only reads checkpoints that are in FP8.
            arguments += ["--quantization", "fp8_per_channel"]
    return arguments


def most_sequences(settings: Settings, config: Any, memory: GpuMemory) -> int:
    """How many run at once. A hybrid gets as many as have room for their recurrent states.

    vLLM refuses a hybrid that has fewer cache blocks than this. A block holds only a part of one sequence's state, a
    third in Qwen3.5, so the server also starts if it has much less room than is estimated here.
    """
    asked, text = settings.regenerate, config.get_text_config()
    linear = list(getattr(text, "layer_types", None) or []).count("linear_attention")
    if not linear or not hasattr(text, "linear_num_value_heads"):
        return asked.vllm_concurrency
    facts, gpus = facts_of(config), settings.target.gpus
    method = quantization_of(config).get("quant_method")
    weights = weight_bytes(settings.target, in_fp8=method == "fp8" or (method is None and asked.precision == "fp8"))
    room = memory.utilization * memory.total - weights - WORKSPACE
    state = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim * torch.float32.itemsize
    entry = 1 if asked.precision == "fp8" else 2
    keys_values = USUAL_TOKENS * 2 * math.ceil(facts.kv_heads / gpus) * facts.head_size * entry
    sequence = linear * state / gpus + (facts.layers - linear) * keys_values
    return max(1, min(asked.vllm_concurrency, int(room / sequence)))


def _is_quantized(target: TargetSettings, config: Any) -> bool:
    return bool(quantization_of(config) or fetch(base_of(target), "hf_quant_config.json"))
