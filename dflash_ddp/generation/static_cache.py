"""transformers' own layers on a static KV cache, where each sequence has a span of tokens to itself.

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

from dflash_ddp.core.devices import to_device
from dflash_ddp.target.packed_forward import packed_attention, rope_follows_length
from dflash_ddp.target.taps import any_length_attention

FAMILIES = (
    *("llama", "mistral", "granite", "gemma3_text", "gemma4_text"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
)
_ATTENTION = "static_spans"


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
    slot: int  # its row in a decoding step, and in the recurrent states
    start: int  # in the cache
    end: int


class StaticCache:
    """Token 0 belongs to no sequence: idle slots write there."""

    def __init__(self, decoder: Any, slots: int, tokens: int, device: torch.device) -> None:
        self.decoder, self.tokens, self.device = decoder, tokens, device
        self.keys_values: dict[nn.Module, Tensor] = {}  # [2, tokens, kv heads, head size]
        self.states: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # of the convolution and the delta rule, by slot
        with device:
            for layer in decoder.layers:
                if net := getattr(layer, "linear_attn", None):
                    self.states[net] = (
                        torch.zeros(slots, net.conv_dim, net.conv_kernel_size, dtype=decoder.dtype),
                        torch.zeros(slots, net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=torch.float32),
                    )
                else:
                    own = layer.self_attn
                    heads = decoder.config.num_attention_heads // own.num_key_value_groups
                    self.keys_values[own] = torch.empty(2, 1 + tokens, heads, own.head_dim, dtype=decoder.dtype)

    def prefill(self, prompts: Sequence[list[int]], spans: Sequence[Span]) -> None:
        """Start a sequence in each span, all in one packed row."""
        for span in spans:
            for state in chain.from_iterable(self.states.values()):
                state[span.slot].zero_()
        read = [(prompt, span) for prompt, span in zip(prompts, spans, strict=True) if prompt]
        if not read:
            return
        rows = [(token, at, span.start + at) for prompt, span in read for at, token in enumerate(prompt)]
        token_ids, position, places = to_device(torch.tensor(rows).T.contiguous(), self.device)
        lengths, slots = tuple(len(prompt) for prompt, _ in read), [span.slot for _, span in read]
        with any_length_attention():
            self._forward(token_ids[None], position[None], _Prefill(self, places, lengths, slots))

    def decode(self, token_ids: Tensor, position: Tensor, start: Tensor) -> Tensor:
        """One more token for each of the first slots. All are [slots], and the final states [slots, hidden]."""
        step = _Step(self, start + position, start, position + 1)
        return self._forward(token_ids[:, None], position[:, None], step)[:, 0]

    def _forward(self, token_ids: Tensor, position: Tensor, work: "_Prefill | _Step") -> Tensor:
        with _using_spans(self.decoder):
            return self.decoder(token_ids, position_ids=position, use_cache=False, work=work).last_hidden_state


def cache_bytes(decoder: Any) -> tuple[int, int]:
    """For each token, and for each slot."""
    least = StaticCache(decoder, slots=1, tokens=0, device=torch.device("meta"))
    states = chain.from_iterable(least.states.values())
    return sum(each.nbytes for each in least.keys_values.values()), sum(each.nbytes for each in states)


class _Prefill(NamedTuple):
    cache: StaticCache
    places: Tensor  # [tokens], in the cache
    lengths: tuple[int, ...]
    slots: list[int]


class _Step(NamedTuple):
    cache: StaticCache
    places: Tensor  # [slots], and so are the others
    starts: Tensor
    lengths: Tensor


@contextmanager
def _using_spans(decoder: Any) -> Iterator[None]:
    from transformers import AttentionInterface

    AttentionInterface.register(_ATTENTION, _attend)
    stock, decoder.config._attn_implementation = decoder.config._attn_implementation, _ATTENTION
    hybrid = [layer for layer in decoder.layers if hasattr(layer, "linear_attn")]
    for layer in hybrid:
        layer.linear_attn = _LinearAttention(layer.linear_attn)
    try:
        yield
    finally:
        decoder.config._attn_implementation = stock
        for layer in hybrid:
            layer.linear_attn = layer.linear_attn.net


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, work: _Prefill | _Step, **options: Any
) -> tuple[Tensor, None]:
    """In transformers' attention interface: [batch, heads, tokens, head size] in, with those two axes swapped out."""
    keys, values = work.cache.keys_values[module]
    keys[work.places], values[work.places] = (each.transpose(1, 2).flatten(0, 1) for each in (key, value))
    if isinstance(work, _Prefill):
        return packed_attention(module, query, key, value, mask, conversation_lengths=work.lengths, **options)
    starts, lengths = work.starts, work.lengths
    if window := options.get("sliding_window"):
        starts, lengths = starts + (lengths - window).clamp_min(0), lengths.clamp_max(window)
    # Heads that share a key head stand in for positions, so that its keys are read once.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    return _spans_attention(grouped, keys, values, starts, lengths, options["scaling"]).flatten(1, 2)[:, None], None


def _spans_attention(
    query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """`query` and the result are [slots, kv heads, group, head size]."""
    if query.is_cuda:
        from dflash_ddp.generation.decode_kernel import attend

        return attend(query, keys, values, starts, lengths, scale)
    outputs = []
    for asking, start, length in zip(query.split(1), starts.tolist(), lengths.tolist(), strict=True):
        seen = (each[None, start : start + length].transpose(1, 2) for each in (keys, values))
        outputs.append(F.scaled_dot_product_attention(asking, next(seen), next(seen), scale=scale))
    return torch.cat(outputs)


class _LinearAttention(nn.Module):
    """Runs a DeltaNet on the states of the right slots."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, hidden_states: Tensor, work: _Prefill | _Step, **_: Any) -> Tensor:
        def run(hidden: Tensor, first: int) -> Tensor:
            states = (each[first : first + len(hidden)] for each in work.cache.states[self.net])
            return self.net(hidden, cache_params=_States(self.net.layer_idx, *states))

        if isinstance(work, _Step):
            return run(hidden_states, 0)
        return torch.cat(list(map(run, hidden_states.split(work.lengths, 1), work.slots)), 1)


class _States:
    """What a DeltaNet asks of transformers' cache. It updates in place."""

    record_past = False

    def __init__(self, layer: int, convolution: Tensor, recurrent: Tensor) -> None:
        self.layers, self.conv_states, self.recurrent_states = {layer: self}, [convolution], [recurrent]

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True  # A new sequence's is zero.

    def update_conv_state(self, new: Tensor, *_: Any, **__: Any) -> Tensor:
        joined = torch.cat([self.conv_states[0], new], -1)
        self.conv_states[0].copy_(joined[..., new.shape[-1] :])
        return joined

    def update_recurrent_state(self, new: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.recurrent_states[0].copy_(new)
