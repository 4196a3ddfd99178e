"""Runs transformers' own layers on a static KV cache, where each sequence has a span of tokens to itself.

Nothing is padded or moved, and a decoding step reads only the tokens that are there. Its shapes and addresses never
change, so it can be a CUDA graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import to_device
from dflash_ddp.generation.transformers_internals import new_delta_net_states, run_delta_net, using_attention
from dflash_ddp.target.image_inputs import ImageInputs, given_to
from dflash_ddp.target.kernels import Bounds
from dflash_ddp.target.prefill import packed_attention, rope_follows_length
from dflash_ddp.target.taps import any_length_attention

FAMILIES = (
    *("llama", "mistral", "granite", "gemma3_text", "gemma4_text"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
)


def why_no_static_cache(whole_config: Any, device: torch.device) -> str | None:
    config = whole_config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"it is not built for {config.model_type} models"
    if getattr(whole_config, "auto_map", None):
        return "this target brings code of its own"
    if rope_follows_length(config):
        return "this target's rotary embedding depends on the length"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "this GPU has no bf16 arithmetic"
    return None


class Span(NamedTuple):
    """The place of one sequence. Its keys and values lie between `start` and `end` in the cache."""

    slot: int  # This is its index in a decoding step, and in the recurrent states.
    start: int
    end: int


class StaticCache:
    """The keys, values and recurrent states of the running sequences. Idle slots write to token 0, which is spare."""

    def __init__(self, decoder: Any, slots: int, tokens: int, device: torch.device, in_fp8: bool = False) -> None:
        self.decoder = decoder
        self.tokens = tokens
        self.device = device
        self.keys_values: dict[nn.Module, Tensor] = {}  # [2, tokens, kv heads, head size]
        self.states: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # Each DeltaNet has two, each [slots, ...].
        dtype = torch.float8_e4m3fn if in_fp8 else decoder.dtype
        # Recurrent states are most of a hybrid's traffic, and float16 rounds them far less than FP8 rounds all else.
        state_dtype = torch.float16 if in_fp8 else torch.float32
        with device:
            for layer in decoder.layers:
                if net := getattr(layer, "linear_attn", None):
                    self.states[net] = new_delta_net_states(net, slots, decoder.dtype, state_dtype)
                else:
                    attention = layer.self_attn
                    heads = decoder.config.num_attention_heads // attention.num_key_value_groups
                    self.keys_values[attention] = torch.empty(2, 1 + tokens, heads, attention.head_dim, dtype=dtype)

    def prefill(self, prompts: Sequence[list[int]], spans: Sequence[Span], images: ImageInputs | None = None) -> None:
        """Starts a sequence in each span. All the prompts are read in one packed row, which `images` are for."""
        if self.states:
            taken = to_device(torch.tensor([span.slot for span in spans]), self.device)
            for state in chain.from_iterable(self.states.values()):
                state.index_fill_(0, taken, 0)
        tokens = []  # Each has its id, its position and its place in the cache.
        lengths = []
        slots = []
        for prompt, span in zip(prompts, spans, strict=True):
            if prompt:
                tokens += [(token, position, span.start + position) for position, token in enumerate(prompt)]
                lengths.append(len(prompt))
                slots.append(span.slot)
        if not tokens:
            return
        token_ids, positions, places = to_device(torch.tensor(tokens).T.contiguous(), self.device)
        work = Prefill(
            self, places, positions, Bounds.of(lengths, self.device), to_device(torch.tensor(slots), self.device)
        )
        if images:
            token_ids = to_device(images.token_ids, self.device)
        with any_length_attention(), given_to(self.decoder, images) as for_images:
            self._forward(token_ids[None], work, **{"position_ids": positions[None]} | for_images)

    def decode(self, token_ids: Tensor, position: Tensor, start: Tensor, rope_shift: Tensor | int = 0) -> Tensor:
        """Reads one more token in each of the first slots. It takes tensors [slots], and returns [slots, hidden].

        `rope_shift` is as in `Request`.
        """
        step = Step(self, start + position, start, position + 1, position.argsort(descending=True))
        return self._forward(token_ids[:, None], step, position_ids=(position + rope_shift)[:, None])[:, 0]

    def _forward(self, token_ids: Tensor, work: "Prefill | Step", **arguments: Any) -> Tensor:
        with using_attention(self.decoder, "static_spans", _attend), _using_our_states(self.decoder):
            return self.decoder(token_ids, use_cache=False, work=work, **arguments).last_hidden_state


def cache_bytes(decoder: Any, in_fp8: bool = False) -> tuple[int, int]:
    """Returns the bytes that the cache takes for each token, and for each slot."""
    least = StaticCache(decoder, slots=1, tokens=0, device=torch.device("meta"), in_fp8=in_fp8)
    states = chain.from_iterable(least.states.values())
    return sum(each.nbytes for each in least.keys_values.values()), sum(each.nbytes for each in states)


class Prefill(NamedTuple):
    """Tells the layers where a packed row of prompts belongs in the cache."""

    cache: StaticCache
    places: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    bounds: Bounds
    slots: Tensor  # [prompts]

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(self.bounds.starts_on_host.diff().tolist())


class Step(NamedTuple):
    """Tells the layers where each slot's new token and earlier tokens are in the cache. The tensors are [slots]."""

    cache: StaticCache
    places: Tensor
    starts: Tensor
    lengths: Tensor
    longest_first: Tensor  # These are the numbers of the slots.


@contextmanager
def _using_our_states(decoder: Any) -> Iterator[None]:
    hybrid = [layer for layer in decoder.layers if hasattr(layer, "linear_attn")]
    for layer in hybrid:
        layer.linear_attn = _LinearAttention(layer.linear_attn)
    try:
        yield
    finally:
        for layer in hybrid:
            layer.linear_attn = layer.linear_attn.net


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, work: Prefill | Step, **options: Any
) -> tuple[Tensor, None]:
    """As transformers expects, it takes [batch, heads, tokens, size] and returns [batch, tokens, heads, size]."""
    keys, values = work.cache.keys_values[module]
    if keys.dtype == torch.float8_e4m3fn:
        key = fp8.saturated(key)
        value = fp8.saturated(value)
    store(key.transpose(1, 2), keys, work.places)
    store(value.transpose(1, 2), values, work.places)
    if isinstance(work, Prefill):
        # These are rounded as in the cache, so a prompt sees itself as its answer will see it.
        key = key.to(query.dtype)
        value = value.to(query.dtype)
        return packed_attention(module, query, key, value, mask, conversation_lengths=work.lengths, **options)
    starts = work.starts
    lengths = work.lengths
    if window := options.get("sliding_window"):
        starts = starts + (lengths - window).clamp_min(0)
        lengths = lengths.clamp_max(window)
    # Heads that share a key head stand in for positions, so that its keys are read once.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    step = work._replace(starts=starts, lengths=lengths)
    return spans_attention(grouped, keys, values, step, options["scaling"]).flatten(1, 2)[:, None], None


def store(new: Tensor, cached: Tensor, places: Tensor) -> None:
    """Writes new keys or values, [..., kv heads, head size], to their places in the cache."""
    # FP8 is moved as bytes, since not every indexing kernel takes it.
    moved = torch.uint8 if cached.itemsize == 1 else cached.dtype
    cached.view(moved)[places] = new.view(moved).flatten(0, -3)


def spans_attention(query: Tensor, keys: Tensor, values: Tensor, step: Step, scale: float) -> Tensor:
    """`query` and the result are [slots, kv heads, group, head size]."""
    if query.is_cuda:
        from dflash_ddp.generation.kernels import attend

        return attend(query, keys, values, step.starts, step.lengths, scale, step.longest_first)
    outputs = []
    for slot_query, start, length in zip(query.split(1), step.starts.tolist(), step.lengths.tolist(), strict=True):
        slot_keys = keys[None, start : start + length].to(query.dtype).transpose(1, 2)
        slot_values = values[None, start : start + length].to(query.dtype).transpose(1, 2)
        outputs.append(F.scaled_dot_product_attention(slot_query, slot_keys, slot_values, scale=scale))
    return torch.cat(outputs)


class _LinearAttention(nn.Module):
    """Stands in for a DeltaNet layer, and runs its weights on the states of the right slots."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, hidden_states: Tensor, work: Prefill | Step, **_: Any) -> Tensor:
        convolution, recurrent = work.cache.states[self.net]
        if isinstance(work, Step):
            slots = len(hidden_states)
            return run_delta_net(self.net, hidden_states, [(convolution[:slots], recurrent[:slots])])
        convolutions = convolution[work.slots]
        recurrents = recurrent[work.slots]
        states = list(zip(convolutions.split(1), recurrents.split(1), strict=True))
        output = run_delta_net(self.net, hidden_states, states, work.lengths)
        convolution[work.slots] = convolutions
        recurrent[work.slots] = recurrents
        return output
