"""From a row to its features."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.devices import to_device
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.row import Row
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.target.checking import (
    PACKED_SAMPLES,
    Reading,
    Sample,
    chunk_errors,
    feature_errors,
    feature_rms,
    foreign_answers_note,
    leaks,
    read_alone,
    tolerance,
)
from dflash_ddp.target.chunk_cache import ChunkCache
from dflash_ddp.target.fast import FastLayers, FastPath
from dflash_ddp.target.layer_check import MOST_TOKENS, LongReading, layer_tolerance
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.mixture_check import MixtureErrors, MixtureReading, mixture_fault
from dflash_ddp.target.packed_forward import Packing, Unpackable
from dflash_ddp.target.taps import any_length_attention, decoder_of, tapped, watched


class Target:
    """The target up to its last tap. It takes `model` apart, and keeps neither the head nor the later layers.

    A tap on the last layer reads it after the final norm: that is the state which distillation needs.
    """

    def __init__(self, model: Any, taps: Sequence[int], fast: FastPath | None = None) -> None:
        self.decoder, self.taps = decoder_of(model), list(taps)
        del self.decoder.layers[max(taps) + 1 :]
        self.fast = FastLayers(self.decoder, taps, fast) if fast else None
        self.packing = None if fast else Packing(self.decoder)
        self._cache = ChunkCache(self.decoder)
        self.notes: list[str] = []  # warnings for the user
        self.errors: list[float] = []  # for each tap, the relative error that the self-check found
        self.layer_errors: list[float] = []  # and for each layer alone
        self.mixture_errors: dict[int, MixtureErrors] = {}  # and for each layer's router and experts, on the fast path
        self.feature_rms: list[float] = []  # for each column, as the self-check's conversations have it

    @torch.no_grad()
    def features(self, row: Row, out: Tensor, after_layer: Callable[[int, Tensor], None] | None = None) -> None:
        """Fill `out`, [row_tokens, taps * hidden]. Padding is not read, and gets zeros. Chunks must come in order."""
        out[row.tokens :] = 0
        if not row.lengths:
            return
        if self.fast:
            return self.fast.features(row, out, after_layer)
        out = out[: row.tokens]
        token_ids, position = (to_device(part[: row.tokens], out.device) for part in (row.token_ids, row.position))
        with any_length_attention(), watched(self.decoder, after_layer), self._cache.reading(row) as cache:
            if self.packing:
                with tapped(self.decoder, self.taps, out):
                    self.packing.forward(token_ids, position, row.lengths, **cache)
                return
            for ids, part in zip(token_ids.split(row.lengths), out.split(row.lengths), strict=True):
                with tapped(self.decoder, self.taps, part):
                    self.decoder(ids[None], **cache, **{"position_ids": position[None]} if row.whole else {})

    def hold_to(self, readings: Sequence[Reading], long: LongReading, mixtures: MixtureReading | None) -> None:
        """Stop packing if that gives other features than the reference's; refuse the model if they still differ."""
        family = self.decoder.config.model_type
        if (fault := self._fault(readings, long, mixtures)) and self.packing:
            self.packing.undo()
            self.packing = None
            self.notes.append(
                f"This {family} target failed the self-check on packed rows: {fault}. It will read one conversation "
                "at a time, which is correct, but several times slower on a GPU when conversations are short."
            )
            fault = self._fault(readings, long, mixtures)
        if fault and self.fast:
            raise UserError(
                f"The self-check failed: on the fast path, in target.precision={self.fast.path.precision}, {fault}. "
                "target.fast=false with target.precision=bf16 runs transformers' own layers instead."
            )
        if fault:
            raise UserError(
                f"The self-check failed: target.name is a {family} model, and even on one conversation at a time "
                f"{fault}. docs/targets.md lists the families that work."
            )

    def hold_chunks_to(self, reading: Reading, mixture: bool) -> None:
        """Refuse the model if a conversation comes out otherwise when it is read in parts."""
        room, in_fp8 = (self.fast.path.row_tokens, self.fast.path.precision == "fp8") if self.fast else (None, False)
        for tap, error in zip(self.taps, chunk_errors(self.features, reading, room).tolist(), strict=True):
            if not error <= tolerance(reading.features.dtype, tap + 1, in_fp8, mixture):
                raise UserError(
                    f"The self-check failed: read in chunks, this {self.decoder.config.model_type} target's features "
                    f"after layer {tap} differ from the reference model's by {error:.2%}. "
                    "Lower data.max_length to data.row_tokens."
                )

    def _fault(self, readings: Sequence[Reading], long: LongReading, mixtures: MixtureReading | None) -> str | None:
        room, in_fp8 = (self.fast.path.row_tokens, self.fast.path.precision == "fp8") if self.fast else (None, False)
        readings = [reading.shortened(room and max(1, room // PACKED_SAMPLES)) for reading in readings]
        try:
            if leaks(self.features, self.decoder.get_input_embeddings(), readings[0]):
                return "one conversation leaks into the next"
            self.errors = feature_errors(self.features, readings).tolist()
        except Unpackable as reason:
            return str(reason)
        for tap, error in zip(self.taps, self.errors, strict=True):
            if not error <= tolerance(readings[0].features.dtype, tap + 1, in_fp8, long.mixture):
                return f"its features after layer {tap} differ from the reference model's by {error:.2%}"
        like = readings[0].features.flatten(1)
        self.layer_errors = long.errors(
            lambda row, after_layer: self.features(row, like.new_empty(row.tokens, like.shape[1]), after_layer)
        )
        for layer, error in enumerate(self.layer_errors):
            if not error <= layer_tolerance(like.dtype, in_fp8):
                return (
                    f"its layer {layer} differs from the reference model's by {error:.2%} on {long.row.tokens} tokens"
                )
        if self.fast and mixtures:
            self.mixture_errors = mixtures.errors(self.fast.mixture_alone)
        return mixture_fault(self.mixture_errors, like.dtype, in_fp8)


def checked_target(
    model: Any,
    facts: TargetFacts,
    taps: Sequence[int],
    samples: Sequence[Sample],
    fast: FastPath | None = None,
    in_chunks: bool = False,
) -> tuple[Target, Vocabulary]:
    """`samples` are a few real conversations, for the self-check. The longest of them is read at length."""
    assert samples, "the self-check needs a conversation"
    vocabulary = vocabulary_of(model, facts)
    readings = read_alone(model, vocabulary, taps, samples)
    longest = max((ids for ids, _ in samples), key=len)
    long, first = LongReading(decoder_of(model), max(taps) + 1, longest, fast.row_tokens if fast else None), fast
    # FP8's own error would hide a small fault, so the same layers are first held to the reference model without it.
    if fast and fast.precision == "fp8":
        first = FastPath(min(fast.row_tokens, MOST_TOKENS), compiled=False)
    mixtures = None
    if first:  # The reference path routes with transformers' own code.
        text = np.concatenate([ids for ids, _ in samples])
        mixtures = MixtureReading(decoder_of(model), max(taps) + 1, text, first.row_tokens)
    target = Target(model, taps, first)
    target.hold_to(readings, long, mixtures)
    if fast and target.fast and first is not fast:
        target.fast.follow(fast)
        target.hold_to(readings, long, mixtures)
    if in_chunks:
        target.hold_chunks_to(max(readings, key=lambda each: len(each.features)), long.mixture)
    target.feature_rms = feature_rms(readings).tolist()
    if note := foreign_answers_note(readings):
        target.notes.append(note)
    return target, vocabulary
