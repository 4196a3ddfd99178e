"""Forward and backward of one row. Training, validation, the warm-up and the benchmarks all run this."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dflash_ddp import fp8
from dflash_ddp.config.training import TrainSettings
from dflash_ddp.drafter.blocks import Blocks, draw_anchors, place_blocks
from dflash_ddp.drafter.head import Head, Slots, chunk_blocks, in_chunks, score_chunk
from dflash_ddp.drafter.losses import confidence_loss, decaying_weights, selector_loss
from dflash_ddp.drafter.mask import Mask, layer_masks
from dflash_ddp.drafter.model import Drafter, Layer, rotary_table
from dflash_ddp.drafter.projection import Projection
from dflash_ddp.drafter.totals import row_totals, totals_size
from dflash_ddp.layers import graph
from dflash_ddp.row import Row, to_device
from dflash_ddp.vocabulary import Vocabulary, soft_cap


def run_layer(layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask) -> Tensor:
    return layer(slots, table, layer.self_attn.keys_values(context, context_table), mask)


def added_loss(
    drafter: Drafter, frozen: Vocabulary, hidden: Tensor, codes: tuple[Tensor, ...], label: Tensor, scored: Slots
) -> tuple[Tensor, Tensor]:
    """The weighted loss of DFlash2's selector or DSpark's confidence head, and the token that each slot drafts."""
    tokens = scored["likeliest"]
    if drafter.candidate_selector is not None:
        # The candidates' logits once more, this time with a gradient. Compiled, their rows are never gathered.
        raw = (frozen.head[tokens].float() * hidden[..., None, :]).sum(-1)
        scores = soft_cap(raw * frozen.logit_scale, frozen.logit_cap) + drafter.candidate_selector(hidden, *codes)
        loss, drafted = selector_loss(scores, tokens, label)
    else:
        assert drafter.confidence_head is not None
        loss, drafted = confidence_loss(drafter.confidence_head(hidden, *codes), scored["overlap"]), tokens[..., 0]
    return (loss * scored["weight"]).sum(), drafted


class Learner:
    """Adds up gradients, unnormalised and in float32, in one flat buffer for each stage of the model.

    The backward pass is driven stage by stage from here, so that a caller can start to reduce one stage's gradient
    while the next is computed, on this thread and in one fixed order.
    """

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary, train: TrainSettings, compiled: bool) -> None:
        self.drafter, self.vocabulary, self.train = drafter, vocabulary, train
        self.spec, self.layers, self.device = drafter.spec, cast(list[Layer], drafter.layers), vocabulary.head.device
        self.totals = torch.zeros(totals_size(self.spec.drafts), dtype=torch.float64, device=self.device)
        # In the order in which the backward pass finishes them.
        start: list[nn.Module] = [drafter.fc, drafter.hidden_norm]
        ends = [child for child in drafter.children() if child not in (drafter.layers, *start)]
        stages: list[Any] = [ends, *([layer] for layer in reversed(self.layers)), start]
        self.gradients = [_flat_gradient(stage) for stage in stages]
        for module in drafter.modules():
            if isinstance(module, Projection):
                module.in_fp8 = train.precision == "fp8"
        self.read_vocabulary()
        prepared = partial(graph, compiled=compiled)
        self._context, self._drafts = prepared(Drafter.context), prepared(Drafter.drafts)
        self._layer = prepared(run_layer, realize_opcount_threshold=100)  # Or the queries' gradient is kept in float32.
        self._score_chunk, self._added_loss = prepared(score_chunk), prepared(added_loss)
        # flex_attention has no backward on a CPU, and is fast only when compiled.
        self._sparse = compiled and self.device.type == "cuda"

    def read_vocabulary(self) -> None:
        """Call it again when the vocabulary's tensors have been filled."""
        spec, frozen = self.spec, self.vocabulary
        cast_head = fp8.cast(frozen.head) if self.train.precision == "fp8" else None
        self.head = Head(
            teacher=frozen,
            student=spec.as_drafted(frozen),
            loss=self.train.loss,
            decay=decaying_weights(spec.drafts, spec.block_size, self.train.gamma).to(self.device),
            candidates=spec.candidates if spec.kind == "dflash2" else 1,
            with_overlap=spec.confidence_inputs > 0,
            in_fp8=(cast_head, cast_head.transposed()) if cast_head else None,
        )

    def draw_blocks(self, row: Row, random: np.random.Generator) -> Blocks:
        count = self.train.anchors_per_row
        return place_blocks(row, draw_anchors(row, count, random), count, self.spec)

    def accumulate(
        self,
        row: Row,
        blocks: Blocks,
        features: Tensor,
        finished: Callable[[Tensor], None] | None = None,
        backward: bool = True,
    ) -> None:
        """Add a row to the gradients and the totals. `finished` gets each of `gradients` as soon as it is complete.

        `features` is [row_tokens, taps * hidden], then the target's last state where the loss needs it. Validation
        passes `backward=False`, and so runs the very graphs that training does.
        """
        # A row with a non-finite feature gets weight 0. The choice stays on the device, so nothing waits for it.
        finite = torch.stack(features.aminmax()).isfinite().all()
        features.view(torch.int32).masked_fill_(~finite, 0)  # Wider entries are filled faster.
        context = self._context(self.drafter, features)  # First, so that the card works while the host makes the masks.

        spec, real_blocks = self.spec, int(blocks.valid.any(1).sum())
        blocks = Blocks(**{name: to_device(tensor, self.device) for name, tensor in vars(blocks).items()})
        positions = (blocks.anchor - blocks.start)[:, None] + torch.arange(spec.block_size, device=self.device)
        table = rotary_table(positions.flatten(), spec)
        context_table = rotary_table(to_device(row.position, self.device), spec)
        masks = layer_masks(spec, blocks.anchor, blocks.start, len(features), spec.block_size, self._sparse)
        shared_context = _cut(context)
        slots = _cut(self.vocabulary.embed(self.drafter.block_tokens(blocks.previous[:, 0], spec.block_size)))
        passes = [(context, shared_context)]
        for layer, mask in zip(self.layers, masks, strict=True):
            output = self._layer(layer, slots, table, shared_context, context_table, mask)
            slots = _cut(output)
            passes.append((output, slots))
        ends = self._score(self._drafts(self.drafter, slots), blocks, features, finite, real_blocks)

        for flat in self.gradients if backward else []:
            if ends:
                torch.autograd.backward([end for end, _ in ends], [slope for _, slope in ends])
                ends.clear()
            else:
                output, cut = passes.pop()
                output.backward(cut.grad)
            if finished:
                finished(flat)
        features[0, 0].masked_fill_(~finite, torch.nan)  # A replay of the row must skip it too.

    def _score(
        self, hidden: Tensor, blocks: Blocks, features: Tensor, finite: Tensor, real_blocks: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Add to the totals. Returns the tensors where the backward pass starts, each with its gradient."""
        spec, selector, markov = self.spec, self.drafter.candidate_selector, self.drafter.markov_head
        inputs = {"hidden": hidden} | ({"code": markov.code(blocks.previous).to(hidden.dtype)} if markov else {})
        slots = {name: each.detach() for name, each in inputs.items()}
        slots |= {"label": blocks.label, "valid": blocks.valid & finite}
        if features.shape[1] > spec.feature_size:
            slots["teacher"] = features[:, spec.feature_size :][blocks.teacher]
        matrix = markov.markov_w2.weight.detach().to(hidden.dtype) if markov else None

        def score(chunk: Slots) -> Slots:
            scored, of_matrix = self._score_chunk(self.head, chunk, matrix)
            if markov:
                cast(Tensor, markov.markov_w2.weight.grad).add_(of_matrix)
            return scored

        size = chunk_blocks(len(hidden), spec.drafts, spec.vocab_size, self.device)
        scored = in_chunks(score, slots, size, real_blocks)
        ends = [(each, scored.pop(name)) for name, each in inputs.items()]
        loss, drafted = (scored["loss"] * scored["weight"]).sum(), scored["likeliest"][..., 0]
        if selector or self.drafter.confidence_head:
            codes = selector.codes(blocks.previous, scored["likeliest"]) if selector else (inputs.get("code"),)
            added, drafted = self._added_loss(self.drafter, self.head.student, hidden, codes, blocks.label, scored)
            ends.append((added, torch.ones_like(added)))
            loss = loss + added.detach()
        # D-PACE's weights move with the drafter's skill, so its loss is taken over a count.
        weight = slots["valid"].any(1).sum() if self.train.loss == "dpace" else scored["weight"].sum()
        self.totals += row_totals(loss, weight, drafted == blocks.label, slots["valid"], skipped=~finite)
        return ends

    def clear(self) -> None:
        for tensor in (*self.gradients, self.totals):
            tensor.zero_()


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
