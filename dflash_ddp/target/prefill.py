"""From a row to its features.

The row goes either to the fast path in `fast.py`, or through transformers' own layers. Those layers are altered here to
read several conversations as one sequence, with nothing passing between them. Projections, MLPs and norms treat each
token alone, so they get the whole row at once. Attention runs once for each conversation, so no mask spans the row.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.core.devices import to_device
from dflash_ddp.core.records import Row, soft_cap
from dflash_ddp.core.torch_internals import causal_mask_at_end
from dflash_ddp.images.marks import has_images
from dflash_ddp.target.fast import FastLayers, FastPath
from dflash_ddp.target.image_inputs import ImageInputs, given_to
from dflash_ddp.target.layer_check import MixtureErrors
from dflash_ddp.target.taps import LayerHook, any_length_attention, decoder_of, tapped, watched
from dflash_ddp.target.vision import Vision

# The name under which our attention is registered. transformers takes any name that contains "flash", as our package's
# name does, for FlashAttention.
ATTENTION = "each_conversation"
QUERIES_AT_ONCE = 512  # Where no fused kernel applies, masks and scores are made for this many queries at a time.
LARGEST_FLASH_HEAD = 256
_RECURRENT = ("linear_attn", "conv")  # A layer of Qwen3.5 or LFM2 may have one of these modules in place of attention.


class Target:
    """The target up to its last tap. It takes `model` apart, and keeps neither the head nor the later layers.

    A tap on the last layer reads the state after the final norm, which is the state that distillation needs.
    """

    def __init__(
        self, model: Any, taps: Sequence[int], fast: FastPath | None = None, vision: Vision | None = None
    ) -> None:
        self.decoder = decoder_of(model)
        self.taps = list(taps)
        del self.decoder.layers[max(taps) + 1 :]
        self.fast = FastLayers(self.decoder, taps, fast) if fast else None
        self.packing = None if fast else Packing(self.decoder)
        self.vision = vision  # Only a target that has this reads rows with images.
        self._cache = ChunkCache(self.decoder)
        self._images: ImageInputs | None = None  # They are those of the whole row whose chunks are being read.
        self._read_ahead = torch.zeros(0)  # the features of the tokens after the last chunk, if it cut an image
        # The self-check fills in the rest.
        self.notes: list[str] = []  # Warnings for the user.
        self.errors: list[float] = []  # The relative error of the features at each tap.
        self.layer_errors: list[float] = []  # The relative error of each layer alone.
        self.mixture_errors: dict[int, MixtureErrors] = {}  # On the fast path, those of each router and its experts.
        self.feature_rms: list[float] = []  # The usual size of each column of the features.

    @torch.no_grad()
    def features(self, row: Row, out: Tensor, after_layer: LayerHook | None = None) -> None:
        """Fill `out`, [row_tokens, taps * hidden]. Padding is not read, and gets zeros. Chunks must come in order."""
        out[row.tokens :] = 0
        if not row.lengths:
            return
        if not row.start:
            self._images = self._images_of(row.whole or row)
        images = self._images and self._images.part(row.start, row.start + row.tokens)
        if self.fast:
            self.fast.features(row, out, after_layer, images)
        elif row.whole and images and images.sees_ahead is not None:
            self._read_to_end_of_image(row, out[: row.tokens], int(images.sees_ahead[-1]))
        else:
            self._run_transformers_layers(row, out[: row.tokens], after_layer, images)
        if not row.goes_on:
            self._images = None

    def stop_packing(self) -> None:
        """Read one conversation at a time from now on."""
        if self.packing:
            self.packing.undo()
        self.packing = None

    def _images_of(self, row: Row) -> ImageInputs | None:
        token_ids = row.token_ids[: row.tokens]
        if not has_images(token_ids.numpy()):
            return None
        assert self.vision, "a caller that reads images has a tower"
        return self.vision.inputs(token_ids, row.lengths)

    def _read_to_end_of_image(self, chunk: Row, out: Tensor, beyond: int) -> None:
        """Read a chunk and `beyond` more tokens, since an image's tokens see each other. Later chunks get those."""
        assert chunk.whole and self._images
        known = self._read_ahead if chunk.start else out[:0]
        start = chunk.start + len(known)
        stop = chunk.start + chunk.tokens + beyond
        new = out.new_empty(stop - start, out.shape[1])
        if len(new):
            rest = replace(chunk, position=torch.arange(start, stop), lengths=(len(new),), start=start)
            self._run_transformers_layers(rest, new, None, self._images.part(start, stop))
        own, self._read_ahead = torch.cat([known, new]).split([chunk.tokens, beyond])
        out.copy_(own)

    def _run_transformers_layers(
        self, row: Row, out: Tensor, after_layer: LayerHook | None, images: ImageInputs | None
    ) -> None:
        token_ids = to_device((images or row).token_ids[: row.tokens], out.device)
        position = to_device(row.position[: row.tokens], out.device)

        @contextmanager
        def filling(start: int, stop: int) -> Iterator[dict[str, Any]]:
            with (
                given_to(self.decoder, images and images.part(start, stop)) as for_images,
                watched(self.decoder, after_layer),
                tapped(self.decoder, self.taps, out[start:stop]),
            ):
                yield for_images

        with any_length_attention(), self._cache.reading(row) as options:
            if self.packing:
                with filling(0, row.tokens) as for_images:
                    self.packing.forward(token_ids, position, row.lengths, **options | for_images)
                return
            if row.whole:  # A chunk holds one conversation, whose positions go on from the chunk before.
                options["position_ids"] = position[None]
            for start, stop in pairwise([0, *accumulate(row.lengths)]):
                with filling(start, stop) as for_images:
                    if "sees_ahead" in for_images:
                        raise Unpackable("only our own attention lets the tokens of an image see each other")
                    self.decoder(token_ids[None, start:stop], **options | for_images)


class Unpackable(Exception):
    """The model does something that the packed forward pass does not reproduce. The message says what."""


class Packing:
    """Alters a transformers decoder so that it reads packed rows, until `undo` is called."""

    def __init__(self, decoder: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, packed_attention)
        self._decoder = decoder
        self._original_attention = decoder.config._attn_implementation
        decoder.set_attn_implementation(ATTENTION)
        self._wrappers: dict[tuple[nn.Module, str], EachConversation] = {}
        for layer in decoder.layers:
            for name in _RECURRENT:
                if hasattr(layer, name):
                    self._wrap(layer, name)
        if rope_follows_length(decoder.config):
            self._wrap(decoder, "rotary_emb")

    def forward(self, token_ids: Tensor, position: Tensor, lengths: tuple[int, ...], **options: Any) -> None:
        for wrapper in self._wrappers.values():
            wrapper.lengths = lengths
        self._decoder(token_ids[None], conversation_lengths=lengths, **{"position_ids": position[None]} | options)

    def undo(self) -> None:
        self._decoder.set_attn_implementation(self._original_attention)
        for (owner, name), wrapper in self._wrappers.items():
            setattr(owner, name, wrapper.inner)

    def _wrap(self, owner: nn.Module, name: str) -> None:
        wrapper = EachConversation(getattr(owner, name))
        self._wrappers[owner, name] = wrapper
        setattr(owner, name, wrapper)


def rope_follows_length(config: Any) -> bool:
    """Whether RoPE picks its frequencies by the longest position that it is shown, as Phi-3's does.

    In a packed row, that position could belong to another conversation.
    """
    return config.rope_parameters.get("rope_type") in ("longrope", "dynamic")


class EachConversation(nn.Module):
    """Calls a module on each conversation's part of its [1, tokens, ...] tensors, and joins the results."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.lengths: tuple[int, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = []
        start = 0
        for length in self.lengths:
            span = slice(start, start + length)
            own_args = [_slice_tokens(value, span) for value in args]
            own_kwargs = {name: _slice_tokens(value, span) for name, value in kwargs.items()}
            results.append(self.inner(*own_args, **own_kwargs))
            start += length
        if isinstance(results[0], tuple):
            return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))
        return torch.cat(results, 1)


def _slice_tokens(value: Any, span: slice) -> Any:
    return value[:, span] if isinstance(value, Tensor) else value


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each conversation. This implements transformers' attention interface.

    The inputs are [1, heads, tokens, head size], and the output is [1, tokens, heads, head size].
    """
    lengths = options.get("conversation_lengths")
    if lengths is None or attention_mask is not None:
        raise Unpackable("its layers do not pass the conversations' boundaries on to attention")
    # This is checked here, since the self-check's conversations may be too short to show that a window is missing.
    config = getattr(module, "config", None)
    window_is_missing = getattr(config, "sliding_window", None) and "sliding_window" not in options
    if window_is_missing or getattr(config, "attention_chunk_size", None):
        raise Unpackable("it keeps its attention window in a mask")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window")
    cap = options.get("softcap")
    sinks = options.get("s_aux")
    cached = key.shape[2] - query.shape[2]  # These keys come from the first conversation's earlier chunks.
    key_lengths = (lengths[0] + cached, *lengths[1:])
    sees_ahead = options.get("sees_ahead") if window else None  # Only Gemma 4's sliding layers see a whole image.
    conversations = zip(
        query.split(lengths, 2),
        key.split(key_lengths, 2),
        value.split(key_lengths, 2),
        [None] * len(lengths) if sees_ahead is None else sees_ahead.split(lengths),
        strict=True,
    )
    outputs = [_attend(q, k, v, scale, window, cap, sinks, ahead).transpose(1, 2) for q, k, v, ahead in conversations]
    return torch.cat(outputs, 1), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    sees_ahead: Tensor | None = None,
) -> Tensor:
    """Run causal attention within one conversation, whose queries belong to the last of its keys.

    `cap` bounds the scores, as in Gemma 2. `sinks` are extra logits that take a share of the softmax, as in gpt-oss.
    `sees_ahead` is as in `ImageInputs`.
    """
    _, heads, queries, head_size = query.shape
    tokens = key.shape[2]
    cached = tokens - queries
    window = window or tokens
    is_plain_softmax = cap is None and sinks is None
    most_ahead = 0 if sees_ahead is None else int(sees_ahead.max())
    if is_plain_softmax and not most_ahead and tokens <= window and head_size == value.shape[-1] <= LARGEST_FLASH_HEAD:
        if cached:
            mask = causal_mask_at_end(queries, tokens)
            return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, enable_gqa=True)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)

    key = key.repeat_interleave(heads // key.shape[1], 1)
    value = value.repeat_interleave(heads // value.shape[1], 1)
    position = torch.arange(tokens, device=query.device)
    outputs = []
    for start in range(cached, tokens, QUERIES_AT_ONCE):
        end = start + QUERIES_AT_ONCE
        in_reach = slice(max(0, start - window + 1), end + most_ahead)
        q = query[:, :, start - cached : end - cached]
        k = key[:, :, in_reach]
        v = value[:, :, in_reach]
        distance = position[start:end, None] - position[in_reach]
        ahead = 0 if sees_ahead is None else to_device(sees_ahead[start - cached : end - cached, None], query.device)
        visible = (distance >= -ahead) & (distance < window)
        if is_plain_softmax:
            outputs.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale))
            continue
        scores = soft_cap((q @ k.mT).float() * scale, cap).masked_fill_(~visible, -torch.inf)
        normalizer = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            normalizer = torch.logaddexp(normalizer, sinks.float()[:, None, None])
        outputs.append(scores.sub_(normalizer).exp_().to(v.dtype) @ v)
    return torch.cat(outputs, 2)


class ChunkCache:
    """Keeps transformers' KV cache from one chunk of a long conversation to the next."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._argument = cache_name(decoder)
        self._cache = None

    @contextmanager
    def reading(self, row: Row) -> Iterator[dict[str, Any]]:
        """Yield the decoder's cache arguments for this row. Chunks must come in order."""
        from transformers import DynamicCache

        if row.whole is None:
            yield {"use_cache": False}
            return
        cache = self._cache if row.start else DynamicCache(config=self._decoder.config)
        self._cache = cache if row.goes_on else None
        with _rope_for_length(self._decoder, row.whole.tokens):
            yield {"use_cache": True, self._argument: cache}


def cache_name(model: Any) -> str:
    """Return the name of the argument and the output that hold the KV cache. Newer transformers renamed both."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@contextmanager
def _rope_for_length(decoder: Any, tokens: int) -> Iterator[None]:
    """Give a chunk the rotary angles that it would get as part of the whole conversation of `tokens`."""
    if not rope_follows_length(decoder.config):
        yield
        return
    original = decoder.rotary_emb
    unwrapped = original.inner if isinstance(original, EachConversation) else original
    decoder.rotary_emb = _RopeForLength(unwrapped, tokens)
    try:
        yield
    finally:
        decoder.rotary_emb = original


class _RopeForLength(nn.Module):
    """Shows a RoPE module the conversation's last position too, and drops the angles that it returns for it."""

    def __init__(self, rope: nn.Module, tokens: int) -> None:
        super().__init__()
        self.rope = rope
        self.tokens = tokens

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        with_last = torch.cat([position_ids, position_ids.new_full((1, 1), self.tokens - 1)], 1)
        return tuple(each[:, :-1] for each in self.rope(x, with_last))
