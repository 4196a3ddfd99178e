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

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import to_device
from dflash_ddp.target.prefill import packed_attention, rope_follows_length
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

    def __init__(self, decoder: Any, slots: int, tokens: int, device: torch.device, in_fp8: bool = False) -> None:
        self.decoder, self.tokens, self.device = decoder, tokens, device
        self.keys_values: dict[nn.Module, Tensor] = {}  # [2, tokens, kv heads, head size]
        self.states: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # of the convolution and the delta rule, by slot
        dtype = torch.float8_e4m3fn if in_fp8 else decoder.dtype
        with device:
            for layer in decoder.layers:
                if net := getattr(layer, "linear_attn", None):
                    self.states[net] = (
                        torch.zeros(slots, net.conv_dim, net.conv_kernel_size - 1, dtype=decoder.dtype),
                        torch.zeros(slots, net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=torch.float32),
                    )
                else:
                    own = layer.self_attn
                    heads = decoder.config.num_attention_heads // own.num_key_value_groups
                    self.keys_values[own] = torch.empty(2, 1 + tokens, heads, own.head_dim, dtype=dtype)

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


def cache_bytes(decoder: Any, in_fp8: bool = False) -> tuple[int, int]:
    """For each token, and for each slot."""
    least = StaticCache(decoder, slots=1, tokens=0, device=torch.device("meta"), in_fp8=in_fp8)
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
    key, value = _store(key, keys, work.places), _store(value, values, work.places)
    if isinstance(work, _Prefill):
        key, value = key.to(query.dtype), value.to(query.dtype)  # A prompt sees itself as its answer will see it.
        return packed_attention(module, query, key, value, mask, conversation_lengths=work.lengths, **options)
    starts, lengths = work.starts, work.lengths
    if window := options.get("sliding_window"):
        starts, lengths = starts + (lengths - window).clamp_min(0), lengths.clamp_max(window)
    # Heads that share a key head stand in for positions, so that its keys are read once.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    return _spans_attention(grouped, keys, values, starts, lengths, options["scaling"]).flatten(1, 2)[:, None], None


def _store(new: Tensor, cached: Tensor, places: Tensor) -> Tensor:
    """Returns `new` as the cache holds it."""
    if cached.dtype == torch.float8_e4m3fn:
        new = fp8.saturated(new)
    # Moved as bytes where it is FP8, which not every indexing kernel takes.
    moved = torch.uint8 if cached.itemsize == 1 else cached.dtype
    cached.view(moved)[places] = new.view(moved).transpose(1, 2).flatten(0, 1)
    return new


def _spans_attention(
    query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """`query` and the result are [slots, kv heads, group, head size]."""
    if query.is_cuda:
        from dflash_ddp.generation.decode_kernel import attend

        return attend(query, keys, values, starts, lengths, scale)
    outputs = []
    for asking, start, length in zip(query.split(1), starts.tolist(), lengths.tolist(), strict=True):
        seen = (each[None, start : start + length].to(query.dtype).transpose(1, 2) for each in (keys, values))
        outputs.append(F.scaled_dot_product_attention(asking, next(seen), next(seen), scale=scale))
    return torch.cat(outputs)


class _LinearAttention(nn.Module):
    """A DeltaNet's weights, run on the states of the right slots.

    Its own forward would need a stand-in for transformers' cache, whose methods change from release to release.
    """

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, hidden_states: Tensor, work: _Prefill | _Step, **_: Any) -> Tensor:
        net, (convolution, recurrent) = self.net, work.cache.states[self.net]
        projected = net.in_proj_qkv(hidden_states)
        log_decay = -net.A_log.float().exp() * F.softplus(net.in_proj_a(hidden_states).float() + net.dt_bias)
        step_size = net.in_proj_b(hidden_states).sigmoid()
        if isinstance(work, _Step):
            slots = slice(len(hidden_states))
            output = self._recur(projected, log_decay, step_size, convolution[slots], recurrent[slots])
        else:
            parts = [each.split(work.lengths, 1) for each in (projected, log_decay, step_size)]
            states = [[each[slot : slot + 1] for slot in work.slots] for each in (convolution, recurrent)]
            output = torch.cat(list(map(self._recur, *parts, *states)), 1)
        gate = net.in_proj_z(hidden_states)
        normed = net.norm(output.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
        return net.out_proj(normed.reshape(gate.shape))

    def _recur(self, projected: Tensor, log_decay: Tensor, step_size: Tensor, earlier: Tensor, state: Tensor) -> Tensor:
        """The convolution and the delta rule, on [sequences, tokens, ...]. Both states are updated in place."""
        # These two have the signatures of fla's kernels, and call them where fla is installed.
        from transformers.models.qwen3_5.modeling_qwen3_5 import (
            torch_chunk_gated_delta_rule,
            torch_recurrent_gated_delta_rule,
        )

        net, tokens = self.net, projected.shape[1]
        joined = torch.cat([earlier, projected.mT], -1)
        earlier.copy_(joined[..., tokens:])
        convolved = F.silu(F.conv1d(joined, net.conv1d.weight, groups=net.conv_dim)).mT
        query, key, value = convolved.split([net.key_dim, net.key_dim, net.value_dim], -1)
        group = net.num_v_heads // net.num_k_heads
        query, key = (each.unflatten(2, (net.num_k_heads, -1)).repeat_interleave(group, 2) for each in (query, key))
        rule = torch_recurrent_gated_delta_rule if tokens == 1 else torch_chunk_gated_delta_rule
        output, new_state = rule(
            query,
            key,
            value.unflatten(2, (net.num_v_heads, -1)),
            g=log_decay,
            beta=step_size,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        state.copy_(new_state)
        return output
