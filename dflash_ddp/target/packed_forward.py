"""Making a reference model read several conversations as one sequence, with nothing passing between them.

Projections, MLPs and norms treat each token alone, and get the whole row at once. The attention modules
run once for each conversation, so there is no mask over the row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from dflash_ddp.core.vocabulary import soft_cap

ATTENTION = "each_conversation"  # transformers takes any name with "flash" in it, as ours has, for FlashAttention.
QUERIES_AT_ONCE = 512  # Where no fused kernel applies, masks and scores hold this many rows.
LARGEST_FLASH_HEAD = 256
_RECURRENT = ("linear_attn", "conv")  # What a layer of Qwen3.5 or LFM2 may have in place of attention.


class Unpackable(Exception):
    """The model does something that the packed forward does not reproduce. The message says what."""


class Packing:
    """Alters `decoder` until `undo`."""

    def __init__(self, decoder: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, packed_attention)
        self.decoder, self.stock_attention = decoder, decoder.config._attn_implementation
        decoder.set_attn_implementation(ATTENTION)
        places = [(layer, name) for layer in decoder.layers for name in _RECURRENT if hasattr(layer, name)]
        if rope_follows_length(decoder.config):
            places.append((decoder, "rotary_emb"))
        self.wrapped = {(owner, name): EachConversation(getattr(owner, name)) for owner, name in places}
        for (owner, name), wrapper in self.wrapped.items():
            setattr(owner, name, wrapper)

    def forward(self, token_ids: Tensor, position: Tensor, lengths: tuple[int, ...], **cache: Any) -> None:
        for wrapper in self.wrapped.values():
            wrapper.lengths = lengths
        self.decoder(token_ids[None], position_ids=position[None], conversation_lengths=lengths, **cache)

    def undo(self) -> None:
        self.decoder.set_attn_implementation(self.stock_attention)
        for (owner, name), wrapper in self.wrapped.items():
            setattr(owner, name, wrapper.inner)


def rope_follows_length(config: Any) -> bool:
    """Phi-3's long RoPE picks its frequencies by the longest position it is shown, which may be a neighbour's."""
    return config.rope_parameters.get("rope_type") in ("longrope", "dynamic")


class EachConversation(nn.Module):
    """Calls a module on each conversation's part of its [1, tokens, ...] tensors, and joins the results."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.lengths: tuple[int, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results, start = [], 0
        for length in self.lengths:
            span = slice(start, start + length)
            named = {name: _part(value, span) for name, value in kwargs.items()}
            results.append(self.inner(*(_part(value, span) for value in args), **named))
            start += length
        if isinstance(results[0], tuple):
            return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))
        return torch.cat(results, 1)


def _part(value: Any, span: slice) -> Any:
    return value[:, span] if isinstance(value, Tensor) else value


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """In transformers' attention interface: [1, heads, tokens, head size] in, [1, tokens, heads, head size] out."""
    lengths, config = options.get("conversation_lengths"), getattr(module, "config", None)
    if lengths is None or attention_mask is not None:
        raise Unpackable("its layers do not pass the conversations' boundaries on to attention")
    # The self-check's conversations may be too short to show that a window is missing.
    if getattr(config, "attention_chunk_size", None) or (
        getattr(config, "sliding_window", None) and "sliding_window" not in options
    ):
        raise Unpackable("it keeps its attention window in a mask")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window, cap, sinks = options.get("sliding_window"), options.get("softcap"), options.get("s_aux")
    with_cached = (lengths[0] + key.shape[2] - query.shape[2], *lengths[1:])
    conversations = zip(query.split(lengths, 2), key.split(with_cached, 2), value.split(with_cached, 2), strict=True)
    outputs = [_attend(q, k, v, scale, window, cap, sinks).transpose(1, 2) for q, k, v in conversations]
    return torch.cat(outputs, 1), None


def _causal_at_end(queries: int, keys: int) -> Tensor:
    """Given the lengths, torch would allocate 8 bytes of host memory for each pair of them, and never use those."""
    bias = causal_lower_right(0, 0)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Causal attention within one conversation. `cap` bounds the scores (Gemma 2); `sinks` take a share (gpt-oss).

    The queries are those of the last keys.
    """
    (_, heads, queries, head_size), tokens = query.shape, key.shape[2]
    window, cached, plain_softmax = window or tokens, tokens - queries, cap is None and sinks is None
    if plain_softmax and tokens <= window and head_size == value.shape[-1] <= LARGEST_FLASH_HEAD:
        causal: dict[str, Any] = {"attn_mask": _causal_at_end(queries, tokens)} if cached else {"is_causal": True}
        return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=True, **causal)
    key, value = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (key, value))
    position, outputs = torch.arange(tokens, device=query.device), []
    for start in range(cached, tokens, QUERIES_AT_ONCE):
        asking, seen = slice(start, start + QUERIES_AT_ONCE), slice(max(0, start - window + 1), start + QUERIES_AT_ONCE)
        q, k, v = query[:, :, start - cached : asking.stop - cached], key[:, :, seen], value[:, :, seen]
        distance = position[asking, None] - position[seen]
        visible = (distance >= 0) & (distance < window)
        if plain_softmax:
            outputs.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale))
            continue
        scores = soft_cap((q @ k.mT).float() * scale, cap).masked_fill_(~visible, -torch.inf)
        normalizer = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            normalizer = torch.logaddexp(normalizer, sinks.float()[:, None, None])
        outputs.append(scores.sub_(normalizer).exp_().to(v.dtype) @ v)
    return torch.cat(outputs, 2)
