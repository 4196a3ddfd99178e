"""Training on a long conversation chunk by chunk, with the very gradients that it would give if it were held whole.

A chunk's keys and values are leaves, which gather gradients from all the blocks that see them. Once a layer has seen
the last of a chunk, its features go through the projections again, to take those gradients back to the weights.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.mask import Mask
from dflash_ddp.drafter.model import Drafter, Layer, rotary_table
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.drafter.stages import LAYER_OPTIONS, TrainingStages


def reach(spec: DrafterSpec, window: int | None, row_tokens: int, longest: int) -> int:
    """How many tokens before a chunk its blocks may see, in a layer with this window."""
    before_last_chunk = (longest - 1) // row_tokens * row_tokens
    return before_last_chunk if window is None else min(window + spec.drafts, before_last_chunk)


def keys_values(layer: Layer, context: Tensor, table: Tensor) -> Tensor:
    return torch.stack(layer.self_attn.keys_values(context, table))


def run_layer_on(layer: Layer, slots: Tensor, table: Tensor, held: Tensor, mask: Mask) -> Tensor:
    return layer(slots, table, (held[0], held[1]), mask)


@dataclass(frozen=True)
class _Chunk:
    end: int  # in its conversation
    features: Tensor
    table: Tensor
    leaves: dict[Layer, Tensor]  # [2, row_tokens, kv_heads, head_size], for the layers that still see it


class History(TrainingStages):
    """Each layer has a fixed number of keys: its `reach`, and the latest chunk."""

    def __init__(self, drafter: Drafter, longest: int, compiled: bool, on_gpu: bool) -> None:
        super().__init__(compiled, on_gpu)
        self._drafter, self._longest = drafter, longest
        self._windows: dict[Layer, int | None] = dict(zip(drafter.layers, drafter.spec.windows, strict=True))  # type: ignore[arg-type]
        self._keys_values, self._layer_on = graph(keys_values, compiled), graph(run_layer_on, compiled, **LAYER_OPTIONS)
        self._chunks: list[_Chunk] = []

    @property
    def end(self) -> int:
        """Where the next chunk must start."""
        return self._chunks[-1].end if self._chunks else 0

    @property
    def keys(self) -> dict[int | None, int]:
        """By window."""
        spec, tokens = self._drafter.spec, len(self._chunks[-1].features)
        return {window: reach(spec, window, tokens, self._longest) + tokens for window in spec.windows}

    def add(self, row: Row, features: Tensor) -> None:
        assert row.start == self.end and row.start < self._longest
        spec = self._drafter.spec
        for chunk in self._chunks:
            passed = row.start - chunk.end
            self._release(
                chunk, [each for each in chunk.leaves if self.keys[self._windows[each]] <= passed + len(features)]
            )
        self._chunks = [chunk for chunk in self._chunks if chunk.leaves]
        table = rotary_table(to_device(row.position, features.device), spec)
        context = self._context(self._drafter, features).detach().requires_grad_()
        leaves = {each: self._keys_values(each, context, table).detach().requires_grad_() for each in self._windows}
        self._chunks.append(_Chunk(row.start + len(features), features, table, leaves))

    def keep_latest(self) -> None:
        """Copy its features, before their buffer is filled again. Until then they take no memory of their own."""
        self._chunks[-1] = replace(self._chunks[-1], features=self._chunks[-1].features.clone())

    def latest(self, columns: slice) -> tuple[Tensor, int]:
        """Of the features that the latest chunk's blocks may be taught by; and where they start in the conversation."""
        before = [chunk.features[-self._drafter.spec.drafts :, columns] for chunk in self._chunks[-2:-1]]
        joined = torch.cat([*before, self._chunks[-1].features[:, columns]])
        return joined, self.end - len(joined)

    def finish(self) -> None:
        """Take back all gradients that the leaves hold, and forget the conversation."""
        while self._chunks:
            chunk = self._chunks.pop()
            self._release(chunk, list(chunk.leaves))

    def context(self, drafter: Drafter, features: Tensor) -> Tensor:
        """`add` has done this, and the layers take no more than its length."""
        return features

    def layer(
        self, layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor:
        parts = [chunk.leaves[layer] for chunk in self._chunks if layer in chunk.leaves]
        lacking = self.keys[self._windows[layer]] - len(parts) * len(context)
        padding = parts[0].new_zeros(2, max(0, lacking), *parts[0].shape[2:])  # It lies before the conversation.
        held = torch.cat([padding, parts[0][:, max(0, -lacking) :], *parts[1:]], 1)
        return self._cut(self._layer_on(layer, slots.requires_grad_(), table, held, mask))

    def _release(self, chunk: _Chunk, layers: list[Layer]) -> None:
        gradients = {layer: gradient for layer in layers if (gradient := chunk.leaves.pop(layer).grad) is not None}
        if gradients:
            context = self._context(self._drafter, chunk.features)
            leaf = context.detach().requires_grad_()
            for layer, gradient in gradients.items():
                self._keys_values(layer, leaf, chunk.table).backward(gradient)
            context.backward(leaf.grad)
