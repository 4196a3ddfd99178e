"""How the forward pass runs in training, for a packed row and for a long conversation that comes in chunks.

The stages are the context's projection, each layer, and the final norm. Each is one compiled graph. The autograd graph
is cut between them, so that each stage's backward pass can run by itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.blocks import Mask
from dflash_ddp.drafter.model import Drafter, Layer, rotary_table
from dflash_ddp.drafter.spec import DrafterSpec

_LAYER_OPTIONS = {"realize_opcount_threshold": 100}  # Without this, inductor keeps the queries' gradient in float32.


def flat_gradients(drafter: Drafter) -> Iterator[Tensor]:
    """Yields a buffer for each stage, in the backward pass's order. Each parameter's `.grad` becomes a view of one."""
    before_layers: list[nn.Module] = [drafter.fc, drafter.hidden_norm]
    after_layers = [child for child in drafter.children() if child not in (drafter.layers, *before_layers)]
    stages = [after_layers, *([layer] for layer in reversed(drafter.layers)), before_layers]
    for modules in stages:
        parameters = [parameter for module in modules for parameter in module.parameters()]
        sizes = [parameter.numel() for parameter in parameters]
        flat = parameters[0].new_zeros(sum(sizes))
        for parameter, view in zip(parameters, flat.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        yield flat


def run_layer(layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask) -> Tensor:
    return layer(slots, table, layer.self_attn.keys_values(context, context_table), mask)


class TrainingStages:
    """The stages for a packed row, whose whole context is at hand."""

    def __init__(self, compiled: bool, on_gpu: bool) -> None:
        self.sparse = compiled and on_gpu  # flex_attention has no backward on a CPU, and is fast only when compiled.
        self._context = graph(Drafter.context, compiled)
        self._layer = graph(run_layer, compiled, **_LAYER_OPTIONS)
        self._drafts = graph(Drafter.drafts, compiled)
        self._cuts: list[tuple[Tensor, Tensor]] = []  # each stage's output, and the leaf that later stages read

    def context(self, drafter: Drafter, features: Tensor) -> Tensor:
        return self._cut(self._context(drafter, features))

    def layer(
        self, layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor:
        # The embeddings ask for a gradient too, so that the first layer shares the other layers' graph.
        return self._cut(self._layer(layer, slots.requires_grad_(), table, context, context_table, mask))

    def drafts(self, drafter: Drafter, slots: Tensor) -> Tensor:
        return self._drafts(drafter, slots)

    def layer_outputs(self, count: int) -> list[Tensor]:
        """The last `count` layers' outputs. `backward_one` passes on any gradient that has reached one of them."""
        return [leaf for _, leaf in self._cuts[-count:]]

    def backward_one(self) -> None:
        """Runs the backward pass of the last stage that has not had it. All that read its output must be done."""
        output, leaf = self._cuts.pop()
        output.backward(leaf.grad)

    def forget(self) -> None:
        """Drops what is left of the forward pass."""
        self._cuts.clear()

    def _cut(self, output: Tensor) -> Tensor:
        leaf = output.detach().requires_grad_()
        self._cuts.append((output, leaf))
        return leaf


def reach(spec: DrafterSpec, window: int | None, row_tokens: int, longest: int) -> int:
    """How many tokens before a chunk its blocks may see, in a layer with this window."""
    before_last_chunk = (longest - 1) // row_tokens * row_tokens
    return before_last_chunk if window is None else min(window + spec.drafts, before_last_chunk)


def _stacked_keys_values(layer: Layer, context: Tensor, table: Tensor) -> Tensor:
    return torch.stack(layer.self_attn.keys_values(context, table))


def _run_layer_on_held(layer: Layer, slots: Tensor, table: Tensor, held: Tensor, mask: Mask) -> Tensor:
    return layer(slots, table, (held[0], held[1]), mask)


@dataclass
class _Chunk:
    end: int  # the position in its conversation at which the chunk ends
    features: Tensor
    table: Tensor  # its rotary angles
    leaves: dict[Layer, Tensor]  # its keys and values, [2, row_tokens, kv_heads, head_size], in the layers that see it


class History(TrainingStages):
    """The stages for a long conversation in chunks. They give the very gradients that the whole conversation would.

    A chunk's keys and values are autograd leaves, which gather gradients from all the blocks that see them. Once a
    layer sees a chunk no more, the chunk's features go through the projections again, to take those gradients back to
    the weights. Each layer attends to a fixed number of keys: its `reach`, and the latest chunk.
    """

    def __init__(self, drafter: Drafter, longest: int, compiled: bool, on_gpu: bool) -> None:
        super().__init__(compiled, on_gpu)
        self._drafter = drafter
        self._longest = longest
        self._windows = dict(zip(cast(list[Layer], drafter.layers), drafter.spec.windows, strict=True))
        self._keys_values = graph(_stacked_keys_values, compiled)
        self._layer_on_held = graph(_run_layer_on_held, compiled, **_LAYER_OPTIONS)
        self._chunks: list[_Chunk] = []

    @property
    def end(self) -> int:
        """The position at which the next chunk must start."""
        return self._chunks[-1].end if self._chunks else 0

    @property
    def keys(self) -> dict[int | None, int]:
        """How many context keys a layer attends to, by its window."""
        spec = self._drafter.spec
        tokens = len(self._chunks[-1].features)
        return {window: reach(spec, window, tokens, self._longest) + tokens for window in spec.windows}

    def add(self, row: Row, features: Tensor) -> None:
        """Computes the next chunk's keys and values, and releases those that a layer no longer sees."""
        assert row.start == self.end and row.start < self._longest
        end = row.start + len(features)
        for chunk in self._chunks:
            out_of_sight = [layer for layer in chunk.leaves if self.keys[self._windows[layer]] <= end - chunk.end]
            self._release(chunk, out_of_sight)
        self._chunks = [chunk for chunk in self._chunks if chunk.leaves]

        table = rotary_table(to_device(row.position, features.device), self._drafter.spec)
        context = self._context(self._drafter, features).detach().requires_grad_()
        leaves = {layer: self._keys_values(layer, context, table).detach().requires_grad_() for layer in self._windows}
        self._chunks.append(_Chunk(end, features, table, leaves))

    def keep_latest(self) -> None:
        """Copies the latest chunk's features before their buffer is filled again. Until then they take no memory."""
        self._chunks[-1].features = self._chunks[-1].features.clone()

    def latest(self, columns: slice) -> tuple[Tensor, int]:
        """These columns of the features that can teach the latest chunk's blocks, and the position of their first row.

        They begin a few tokens before the chunk, since its first blocks have their anchors in the chunk before.
        """
        before = [chunk.features[-self._drafter.spec.drafts :, columns] for chunk in self._chunks[-2:-1]]
        joined = torch.cat([*before, self._chunks[-1].features[:, columns]])
        return joined, self.end - len(joined)

    def finish(self) -> None:
        """Takes all gradients that the leaves hold back to the weights, and forgets the conversation."""
        while self._chunks:
            chunk = self._chunks.pop()
            self._release(chunk, list(chunk.leaves))

    def context(self, drafter: Drafter, features: Tensor) -> Tensor:
        """`add` has projected the context already, and the layers need only its length."""
        return features

    def layer(
        self, layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor:
        parts = [chunk.leaves[layer] for chunk in self._chunks if layer in chunk.leaves]
        # Too few keys are padded with zeros that lie before the conversation. Of too many, the oldest are cut off.
        lacking = self.keys[self._windows[layer]] - len(parts) * len(context)
        padding = parts[0].new_zeros(2, max(0, lacking), *parts[0].shape[2:])
        held = torch.cat([padding, parts[0][:, max(0, -lacking) :], *parts[1:]], 1)
        return self._cut(self._layer_on_held(layer, slots.requires_grad_(), table, held, mask))

    def _release(self, chunk: _Chunk, layers: list[Layer]) -> None:
        """Drops the chunk's keys and values in these layers, and takes their gradients back to the weights."""
        gradients = {layer: chunk.leaves.pop(layer).grad for layer in layers}
        gradients = {layer: gradient for layer, gradient in gradients.items() if gradient is not None}
        if not gradients:
            return
        context = self._context(self._drafter, chunk.features)
        leaf = context.detach().requires_grad_()
        for layer, gradient in gradients.items():
            self._keys_values(layer, leaf, chunk.table).backward(gradient)
        context.backward(leaf.grad)
