"""The arguments that fit our vLLM servers to their GPUs. One kind generates, and one hands out hidden states."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.devices import GIB, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import base_of, facts_of, load_config
from dflash_ddp.engines.image_requests import media_arguments
from dflash_ddp.engines.launcher import last_value
from dflash_ddp.target.checkpoint_files import fetch, quantization_of
from dflash_ddp.target.loading import weight_bytes

FP8_BYTES = 1
BF16_BYTES = 2
FLOAT32_BYTES = 4
MOST_UTILIZATION = 0.92  # This is vLLM's own default.

# These size a server that generates.
GENERATION_CONTEXT = 2 * GIB  # We assume that CUDA and NCCL take this before the server looks at the free memory.
GENERATION_WORKSPACE = 3 * GIB  # We assume that activations and CUDA graphs take this.
GENERATION_STEP_TOKENS = 8192  # vLLM's 2,048 on smaller GPUs is less than one cache block of some hybrids.
USUAL_TOKENS = 512  # A running sequence has about this many tokens in the KV cache.
# Steps with these numbers of tokens get a CUDA graph. vLLM's own sizes end at 512, which a step passes whenever it
# reads a new prompt beside the running answers, and without a graph the GPU waits for Python.
GRAPH_TOKENS = (1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2049, 128))

# These size a server that hands out hidden states.
STATES_CONTEXT = GIB  # We assume that CUDA and NCCL take this.
STATES_STEP_TOKENS = 4096  # vLLM holds the hidden states of a step three times over.
STATES_SEQUENCES = 32  # These fill a step. vLLM refuses a hybrid with fewer cache blocks than this, by default 1,024.
BLOCK_TOKENS = 64  # This is vLLM's default, and every attention kernel takes its multiples.
STATES_PER_REQUEST = 2  # A recurrent layer keeps its state, and another for the one draft.
_RECURRENT = ("linear_attention", "conv", "mamba")
# These options change the server's memory in ways that our estimate does not follow.
_BEYOND_THE_ESTIMATE = (
    *("--max-model-len", "--kv-cache-memory-bytes", "--kv-cache-dtype", "--cpu-offload-gb", "--quantization", "-q"),
    *("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--block-size", "--hf-overrides"),
)


class GpuMemory(NamedTuple):
    """The memory of one GPU, in bytes."""

    free: int
    total: int

    @classmethod
    def of(cls, device: torch.device) -> "GpuMemory | None":
        """Measures the memory once this process has released all that it can. Returns None on a CPU."""
        if device.type != "cuda":
            return None
        free_memory()
        return cls(*torch.cuda.mem_get_info(device))

    @property
    def utilization(self) -> float:
        """The share of the total that a server may take. vLLM refuses to start unless that much is free."""
        percent = math.floor(100 * (self.free - GENERATION_CONTEXT) / self.total)
        return min(MOST_UTILIZATION, max(1, percent) / 100)


def engine_arguments(settings: Settings, memory: GpuMemory | None, has_images: bool = False) -> list[str]:
    """Returns the arguments that size a server that generates. It reads no weights. `memory` is None on a CPU."""
    config = load_config(settings.target)
    arguments = ["--max-model-len", "auto"]  # This takes the target's context, or as much of it as the memory holds.
    arguments += media_arguments(settings, config, has_images)
    if memory is None:
        return arguments
    sequences = _most_sequences(settings, config, memory)
    arguments += ["--gpu-memory-utilization", f"{memory.utilization:g}"]
    arguments += ["--max-num-seqs", str(sequences)]
    arguments += ["--max-num-batched-tokens", str(max(GENERATION_STEP_TOKENS, sequences))]
    if not any("cudagraph" in word for word in settings.regenerate.vllm_args):  # vLLM refuses two such choices.
        arguments += ["--cudagraph-capture-sizes", *map(str, GRAPH_TOKENS)]
    if settings.regenerate.precision == "fp8":
        arguments += ["--kv-cache-dtype", "fp8"]
        if not _is_quantized(settings.target, config):  # vLLM's plain "fp8" only reads checkpoints that are in FP8.
            arguments += ["--quantization", "fp8_per_channel"]
    return arguments


def _most_sequences(settings: Settings, config: Any, memory: GpuMemory) -> int:
    """Returns how many sequences may run at once. A hybrid gets as many as have room for their recurrent states.

    vLLM refuses a hybrid that has fewer cache blocks than this. A block holds only a part of one sequence's state, a
    third in Qwen3.5, so the server also starts if it has much less room than is estimated here.
    """
    concurrency = settings.regenerate.vllm_concurrency
    text_config = config.get_text_config()
    linear_layers = _layer_kinds(text_config).count("linear_attention")
    if not linear_layers or not _has_delta_rule(text_config):
        return concurrency

    in_fp8 = settings.regenerate.precision == "fp8"
    method = quantization_of(config).get("quant_method")
    weights = weight_bytes(settings.target, in_fp8=method == "fp8" or (method is None and in_fp8))
    room = memory.utilization * memory.total - weights - GENERATION_WORKSPACE

    facts = facts_of(config)
    gpus = settings.target.gpus
    state = _delta_rule_entries(text_config) * FLOAT32_BYTES
    cache_entry = FP8_BYTES if in_fp8 else BF16_BYTES
    keys_values = USUAL_TOKENS * _key_value_entries(facts.kv_heads, facts.head_size, gpus) * cache_entry
    sequence = linear_layers * state / gpus + (facts.layers - linear_layers) * keys_values
    return max(1, min(concurrency, int(room / sequence)))


def _is_quantized(target: TargetSettings, config: Any) -> bool:
    return bool(quantization_of(config) or fetch(base_of(target), "hf_quant_config.json"))


@dataclass(frozen=True)
class ServerMemory:
    """The memory of each GPU of a server that hands out hidden states."""

    total: int  # in bytes
    share: float = 1.0  # The server may use this share, which is lower where other processes use the GPU too.


def sized_arguments(
    settings: Settings, layers: int, memory: ServerMemory | None, has_images: bool = False
) -> list[str]:
    """Returns the arguments that size a server that hands out so many `layers`. It refuses one that cannot fit."""
    config = load_config(settings.target)
    cache = StateCache(config, layers, settings.target.gpus)
    answer_tokens = settings.evaluate.max_new_tokens if settings.evaluate.prompts else 0
    weights = _least_weight_bytes(settings.target) if memory else 0
    needs = _Needs(cache, weights, settings.data.max_length, answer_tokens)
    arguments = ["--max-model-len", str(needs.length), "--max-num-seqs", str(STATES_SEQUENCES)]
    arguments += media_arguments(settings, config, has_images)
    if memory is None:
        return arguments
    if all(last_value(settings.features.vllm_args, name) is None for name in _BEYOND_THE_ESTIMATE):
        _check_fits(settings, needs, memory)
    arguments += ["--gpu-memory-utilization", str(max(0.01, needs.utilization(memory)))]
    arguments += ["--max-num-batched-tokens", str(STATES_STEP_TOKENS)]
    return arguments + cache.arguments


@dataclass(frozen=True)
class StateCache:
    """The cache of a server that hands out hidden states, as vLLM's planner lays it out.

    vLLM keeps the hidden states as one more layer of its KV cache, whole on every GPU of the server. Where all layers
    attend, they share their blocks, and nothing is wasted. A hybrid's layers form groups of one size, which draw equal
    blocks from one pool. The hidden states are a group of their own, so they use one layer's page of each block.
    """

    config: Any  # This is the target's config.
    layers: int  # The hidden states of this many layers are handed out.
    gpus: int

    @property
    def token_bytes(self) -> int:
        """The size of one token's hidden states."""
        return self.layers * self._text_config.hidden_size * BF16_BYTES

    @property
    def arguments(self) -> list[str]:
        """The arguments that give this layout on a GPU."""
        if self._recurrent_layers:
            block_tokens, _ = self._attention_page()
            return ["--block-size", str(block_tokens)]
        # Sliding-window layers would form groups too. Keeping all their keys and values wastes less.
        facts = facts_of(self.config)
        has_own_layout = facts.latent_attention or facts.residual_streams > 1
        is_local = any(kind in ("sliding_attention", "chunked_attention") for kind in _layer_kinds(self._text_config))
        return ["--disable-hybrid-kv-cache-manager"] if is_local and not has_own_layout else []

    def model_length(self, tokens: int) -> int:
        """Returns the --max-model-len for so many `tokens`.

        In a hybrid, the tokens of a block of hidden states must divide that length. With an odd length, a block that
        has room for dozens of tokens would hold one.
        """
        step = BLOCK_TOKENS
        if self._recurrent_layers:
            block, page = self._attention_page()
            step = math.lcm(step, _largest_divisor(block, page // self.token_bytes))
        return min(step * math.ceil(tokens / step), self._text_config.max_position_embeddings)

    def request_bytes(self, length: int) -> int:
        """Returns what a request of --max-model-len=`length` takes on each GPU. vLLM refuses to start with less."""
        attending = self._key_value_bytes()
        if not self._recurrent_layers:
            return BLOCK_TOKENS * math.ceil(length / BLOCK_TOKENS) * (sum(attending) + self.token_bytes)
        fewer, more = sorted([len(attending), self._recurrent_layers])
        group = more if more < 1.5 * fewer else fewer
        block, page = self._attention_page()
        scale = math.ceil(self.token_bytes / page)  # Pages grow until one token's hidden states fit.
        hidden_block = _largest_divisor(scale * math.gcd(block, length), scale * page // self.token_bytes)
        blocks = math.ceil(length / hidden_block)
        blocks += math.ceil(len(attending) / group) * math.ceil(length / (scale * block))
        blocks += math.ceil(self._recurrent_layers / group) * STATES_PER_REQUEST
        return blocks * group * scale * page

    @property
    def _text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def _recurrent_layers(self) -> int:
        return sum(kind in _RECURRENT for kind in _layer_kinds(self._text_config))

    def _key_value_bytes(self) -> list[int]:
        """Returns one token's bytes on one GPU, for each layer that keeps keys and values."""
        facts = facts_of(self.config)
        unshared_layers = facts.layers - (getattr(self._text_config, "num_kv_shared_layers", None) or 0)
        sizes = []
        for number, kind in enumerate(_layer_kinds(self._text_config)[:unshared_layers]):
            if kind in _RECURRENT:
                continue
            layer = self._text_config.per_layer_config[number]  # Gemma 4 has heads of two sizes.
            if facts.latent_attention:
                entries = layer.kv_lora_rank + layer.qk_rope_head_dim
            else:
                heads = getattr(layer, "num_key_value_heads", None) or facts.kv_heads
                head_size = getattr(layer, "head_dim", None) or facts.head_size
                entries = _key_value_entries(heads, head_size, self.gpus)
            sizes.append(entries * BF16_BYTES)
        return sizes

    def _attention_page(self) -> tuple[int, int]:
        """Returns the tokens and the bytes of an attention layer's page in a hybrid.

        A page must be as large as a recurrent layer's state. Of the smallest few pages that are, this is the one that
        a block of hidden states fills best.
        """
        token = max(self._key_value_bytes())
        least = max(1, math.ceil(self._recurrent_state_bytes() / (BLOCK_TOKENS * token)))
        choices = [BLOCK_TOKENS * (least + more) for more in range(4)]
        block = min(choices, key=lambda each: each / _largest_divisor(each, each * token // self.token_bytes))
        return block, block * token

    def _recurrent_state_bytes(self) -> int:
        """Returns one layer's state on one GPU. A convolution keeps its window, less this token and plus the draft."""
        config = self._text_config
        if not _has_delta_rule(config):
            return getattr(config, "conv_L_cache", 0) * config.hidden_size * BF16_BYTES // self.gpus
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        convolution = (2 * keys + values) * config.linear_conv_kernel_dim * BF16_BYTES
        entry = FLOAT32_BYTES if getattr(config, "mamba_ssm_dtype", None) == "float32" else BF16_BYTES
        return (convolution + _delta_rule_entries(config) * entry) // self.gpus


@dataclass(frozen=True)
class _Needs:
    """The bytes that a server that hands out hidden states needs on each of its GPUs."""

    cache: StateCache
    weights: int  # These are the bytes of the whole target.
    conversation_tokens: int
    answer_tokens: int  # An evaluation adds an answer of this length.

    @property
    def length(self) -> int:
        return self.cache.model_length(self.conversation_tokens + self.answer_tokens + 1)

    @property
    def total(self) -> int:
        facts = facts_of(self.cache.config)
        activations = (3 * facts.mlp_size // self.cache.gpus + 6 * facts.hidden_size) * BF16_BYTES
        step = STATES_STEP_TOKENS * (activations + 3 * self.cache.token_bytes)
        return self.weights // self.cache.gpus + step + STATES_CONTEXT + self.cache.request_bytes(self.length)

    def utilization(self, memory: ServerMemory) -> float:
        """Returns the share of the GPU to ask for. It leaves room for vLLM's copies of a finished request's states."""
        copies = 2 * self.length * self.cache.token_bytes
        return round(min(MOST_UTILIZATION * memory.share, memory.share - (copies + STATES_CONTEXT) / memory.total), 3)


def _least_weight_bytes(target: TargetSettings) -> int:
    """Returns the least that the weights take. vLLM splits all of them over its GPUs, and leaves MXFP4 packed."""
    whole = weight_bytes(replace(target, gpus=1))
    return whole // 4 if quantization_of(load_config(target)).get("quant_method") == "mxfp4" else whole


def _check_fits(settings: Settings, needs: _Needs, memory: ServerMemory) -> None:
    given = _given_utilization(settings.features.vllm_args)

    def room(tried: _Needs) -> float:
        return (given or tried.utilization(memory)) * memory.total

    def fits(tried: _Needs) -> bool:
        return tried.total <= room(tried)

    found = (
        f"A server needs about {needs.total / GIB:.1f} GiB on each GPU, and may use {room(needs) / GIB:.1f}. The "
        f"weights take {needs.weights / needs.cache.gpus / GIB:.1f}, and one conversation of {needs.length:,} "
        f"tokens with the hidden states of {counted(needs.cache.layers, 'layer')} takes "
        f"{needs.cache.request_bytes(needs.length) / GIB:.1f}."
    )
    if fits(needs):
        log.info(found)
        return
    remedies = _remedies(needs, fits)
    advice = f"It fits with {', or with '.join(remedies)}." if remedies else "No single key makes it fit."
    raise UserError(
        f"vLLM cannot hand out the hidden states of target.name={settings.target.name} here, with "
        f"data.max_length={settings.data.max_length} and target.gpus={settings.target.gpus}. {found} {advice} "
        "Target ranks, which launch/node.sh starts, need no such cache."
    )


def _remedies(needs: _Needs, fits: Callable[[_Needs], bool]) -> list[str]:
    """Returns, for each key, the smallest change that is enough by itself."""
    cache = needs.cache
    heads = facts_of(cache.config).heads
    lengths = range((needs.conversation_tokens - 1) // 1024 * 1024, 0, -1024)
    shorter = {f"data.max_length={length}": replace(needs, conversation_tokens=length) for length in lengths}
    fewer_taps = {
        f"{counted(taps, 'tap')} in drafter.target_layer_ids": replace(needs, cache=replace(cache, layers=taps + 1))
        for taps in range(cache.layers - 2, 0, -1)
    }
    more_gpus = {
        f"target.gpus={gpus}": replace(needs, cache=replace(cache, gpus=gpus))
        for gpus in (2, 4, 8)
        if gpus > cache.gpus and heads % gpus == 0
    }
    remedies = []
    for changes in (shorter, fewer_taps, more_gpus):
        for change, tried in changes.items():
            if fits(tried):
                remedies.append(change)
                break
    return remedies


def _given_utilization(arguments: list[str]) -> float | None:
    text = last_value(arguments, "--gpu-memory-utilization")
    try:
        return None if text is None else float(text)
    except ValueError:
        raise UserError(f"features.vllm_args has --gpu-memory-utilization={text}; give a share, as in 0.5.") from None


def _layer_kinds(text_config: Any) -> list[str]:
    usual = "sliding_attention" if getattr(text_config, "sliding_window", None) else "full_attention"
    return list(getattr(text_config, "layer_types", None) or [usual] * text_config.num_hidden_layers)


def _key_value_entries(kv_heads: int, head_size: int, gpus: int) -> int:
    """Returns the entries of one token's key and value, in one layer and on one GPU."""
    return 2 * math.ceil(kv_heads / gpus) * head_size


def _has_delta_rule(text_config: Any) -> bool:
    return hasattr(text_config, "linear_num_value_heads")


def _delta_rule_entries(text_config: Any) -> int:
    """Returns the entries of one sequence's recurrent state in one linear-attention layer, over all GPUs."""
    return text_config.linear_num_value_heads * text_config.linear_key_head_dim * text_config.linear_value_head_dim


def _largest_divisor(number: int, limit: int) -> int:
    return next(each for each in range(max(1, min(number, limit)), 0, -1) if number % each == 0)
