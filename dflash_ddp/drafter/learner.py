"""Forward and backward of one row. Training, the warm-up and the benchmarks all run this."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from dflash_ddp.config.training import TrainSettings
from dflash_ddp.drafter.blocks import Blocks, draw_anchors, place_blocks, slot_weights
from dflash_ddp.drafter.head import chunk_loss, chunked_loss
from dflash_ddp.drafter.mask import block_mask, dense_mask, visible_spans
from dflash_ddp.drafter.model import Drafter, Layer, rotary_table
from dflash_ddp.row import Row
from dflash_ddp.vocabulary import Vocabulary

# What `Learner.totals` adds up over a step's rows.
TOTALS = ("loss", "weight", "correct", "slots", "skipped_rows")


def run_layer(
    layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: BlockMask | Tensor
) -> Tensor:
    return layer(slots, table, layer.self_attn.keys_values(context, context_table), mask)


class Learner:
    """Adds up gradients, unnormalised and in float32, in one flat buffer for each stage of the model.

    The backward pass is driven stage by stage from here, so that a caller can start to reduce one stage's gradient
    while the next is computed, on this thread and in one fixed order.
    """

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary, train: TrainSettings, compiled: bool) -> None:
        self.drafter, self.vocabulary, self.anchors_per_row = drafter, vocabulary, train.anchors_per_row
        self.layers = cast(list[Layer], list(drafter.layers))
        self.device = vocabulary.head.device
        self.slot_weights = slot_weights(drafter.spec.block_size, train.gamma).to(self.device)
        self.totals = torch.zeros(len(TOTALS), dtype=torch.float64, device=self.device)
        # In the order in which the backward pass finishes them.
        stages: list[list[nn.Module]] = [[layer] for layer in reversed(self.layers)]
        stages.append([drafter.fc, drafter.hidden_norm, drafter.norm])
        self.gradients = [_flat_gradient(stage) for stage in stages]

        def prepared(function: Callable[..., Any]) -> Callable[..., Any]:
            return torch.compile(function, dynamic=False, fullgraph=True) if compiled else function

        self._context, self._layer = prepared(Drafter.context), prepared(run_layer)
        self._drafts, self._chunk_loss = prepared(Drafter.drafts), prepared(chunk_loss)
        # flex_attention has no backward on a CPU, and is fast only when compiled.
        self._mask = block_mask if compiled and self.device.type == "cuda" else dense_mask

    def draw_blocks(self, row: Row, random: np.random.Generator) -> Blocks:
        anchors = draw_anchors(row, self.anchors_per_row, random)
        return place_blocks(row, anchors, self.anchors_per_row, self.drafter.spec.block_size)

    def accumulate(
        self, row: Row, blocks: Blocks, features: Tensor, finished: Callable[[Tensor], None] | None = None
    ) -> None:
        """Add a row to the gradients and the totals. `finished` gets each of `gradients` as soon as it is complete."""
        spec = self.drafter.spec
        blocks = Blocks(**{name: self._to_device(tensor) for name, tensor in vars(blocks).items()})
        # A row with a non-finite feature gets weight 0. The choice stays on the device, so nothing waits for it.
        finite = torch.stack(features.aminmax()).isfinite().all()
        features.masked_fill_(~finite, 0)
        valid = blocks.valid & finite

        positions = (blocks.anchor - blocks.start)[:, None] + torch.arange(spec.block_size, device=self.device)
        table, context_table = (
            rotary_table(positions.flatten(), spec),
            rotary_table(self._to_device(row.position), spec),
        )
        masks = {
            window: self._mask(
                visible_spans(blocks.anchor, blocks.start, len(features), spec.block_size, window),
                len(features) + positions.numel(),
            )
            for window in set(spec.windows)
        }

        context = self._context(self.drafter, features)
        shared_context = _cut(context)
        slots = _cut(self.vocabulary.embed(self.drafter.block_tokens(blocks.anchor_token, spec.block_size)))
        passes = [(context, shared_context)]
        for layer, window in zip(self.layers, spec.windows, strict=True):
            output = self._layer(layer, slots, table, shared_context, context_table, masks[window])
            slots = _cut(output)
            passes.append((output, slots))
        drafts = self._drafts(self.drafter, slots, spec.block_size)

        weight = (valid * self.slot_weights).flatten()
        loss, correct, gradient = chunked_loss(self._head, drafts.detach(), blocks.label.flatten(), weight)
        sums = loss @ weight, weight.sum(), (correct & valid.flatten()).sum(), valid.sum(), ~finite
        self.totals += torch.stack([each.double() for each in sums])

        drafts.backward(gradient)
        del drafts, gradient
        for flat in self.gradients:
            output, cut = passes.pop()
            output.backward(cut.grad)
            if finished:
                finished(flat)

    def clear(self) -> None:
        for tensor in (*self.gradients, self.totals):
            tensor.zero_()

    def _head(self, hidden: Tensor, label: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        frozen = self.vocabulary
        return self._chunk_loss(hidden, frozen.head.detach(), label, weight, frozen.logit_scale, frozen.logit_cap)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def _cut(tensor: Tensor) -> Tensor:
    """Start a new stage: its backward pass stops here, and leaves its result in `.grad`."""
    return tensor.detach().requires_grad_()


def _flat_gradient(modules: list[nn.Module]) -> Tensor:
    """One buffer, of which the `.grad` of each of the modules' parameters is a view."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, view in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = view.view_as(parameter)
    return flat
