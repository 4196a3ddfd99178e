"""Forward and backward of one row. Training, validation, the warm-up and the benchmarks all run this."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.core.records import Row, Vocabulary
from dflash_ddp.drafter.blocks import Blocks, draw_anchors, even_anchors, own_anchors, place_blocks
from dflash_ddp.drafter.feature_loss import feature_loss, for_every_slot, predicted_columns
from dflash_ddp.drafter.head import Head, Scores, Slots, chunk_blocks, in_chunks, score_chunk
from dflash_ddp.drafter.history import History
from dflash_ddp.drafter.losses import confidence_loss, decaying_weights, selector_loss
from dflash_ddp.drafter.model import Drafter, DrafterInput
from dflash_ddp.drafter.projection import Projection
from dflash_ddp.drafter.stages import TrainingStages, flat_gradients
from dflash_ddp.drafter.topk_loss import TopKLoss
from dflash_ddp.drafter.totals import Sums, zero_sums


class Scored(NamedTuple):
    ends: dict[Tensor, Tensor]  # the tensors where the backward pass starts, each with its gradient
    sums: Sums
    correct: Tensor  # [blocks, drafts] bool
    weight: Tensor  # [blocks, drafts]: each draft's in the loss


def all_finite(features: Tensor) -> Tensor:
    """It makes no mask of the features' size, and stays on their device."""
    return torch.stack(features.aminmax()).isfinite().all()


def added_loss(
    drafter: Drafter, frozen: Vocabulary, hidden: Tensor, codes: tuple[Tensor, ...], label: Tensor, scores: Scores
) -> tuple[Tensor, Tensor]:
    """The weighted loss of DFlash2's selector or DSpark's confidence head, and the token that each slot drafts."""
    tokens = scores.top_k
    if drafter.candidate_selector is not None:
        # The candidates' logits once more, this time with a gradient.
        logits = frozen.logits_of(hidden, tokens) + drafter.candidate_selector(hidden, *codes)
        loss, drafted = selector_loss(logits, tokens, label)
    else:
        assert drafter.confidence_head is not None and scores.overlap is not None
        loss, drafted = confidence_loss(drafter.confidence_head(hidden, *codes), scores.overlap), tokens[..., 0]
    return (loss * scores.weight).sum(), drafted


class Learner:
    """Gradient accumulation: unnormalized and in float32, in one flat buffer for each stage of the model.

    The backward pass is driven stage by stage from here, so that a caller can start to reduce one stage's gradient
    while the next is computed, on this thread and in one fixed order.
    """

    def __init__(
        self, drafter: Drafter, vocabulary: Vocabulary, train: TrainSettings, compiled: bool, longest: int = 0
    ) -> None:
        """`longest` is the most tokens in a row that comes in chunks."""
        self.drafter, self.vocabulary, self.train, self.longest = drafter, vocabulary, train, longest
        self.spec, self.device = drafter.spec, vocabulary.head.device
        self.layout = self.spec.feature_layout(train.loss, vocabulary.head.dtype)
        self.totals, self.gradients = zero_sums(self.spec.drafts, self.device), list(flat_gradients(drafter))
        for module in drafter.modules():
            if isinstance(module, Projection):
                module.in_fp8 = train.precision == "fp8"
        cast_head = fp8.cast(vocabulary.head) if train.precision == "fp8" else None
        self.head = Head(
            teacher=vocabulary,
            student=self.spec.as_drafted(vocabulary),
            loss=train.loss,
            decay=decaying_weights(self.spec.drafts, self.spec.block_size, train.gamma).to(self.device),
            candidates=self.spec.candidates if self.spec.kind == "dflash2" else 1,
            with_overlap=self.spec.confidence_inputs > 0,
            in_fp8=(cast_head, cast_head.transposed()) if cast_head else None,
            dpace_alpha=train.dpace_alpha,
        )
        self._stages = TrainingStages(compiled, on_gpu=self.device.type == "cuda")
        self._history = History(drafter, longest, compiled, on_gpu=self.device.type == "cuda")
        self._score_chunk, self._added_loss = graph(score_chunk, compiled), graph(added_loss, compiled)
        self._topk_loss, self._feature_loss = TopKLoss(drafter, self.head, compiled), graph(feature_loss, compiled)

    def draw_blocks(self, row: Row, random: np.random.Generator, turn: int = 0) -> Blocks:
        """Each `turn` of a replayed row moves even anchors on, to fall between those of its other turns."""
        eligible, count = own_anchors(row, self.spec.drafts), self.train.anchors_per_row
        if self.train.anchors == "even":
            anchors = even_anchors(eligible, count, (random.random() + turn / self.train.replay) % 1)
        else:
            anchors = draw_anchors(eligible, count, random)
        return place_blocks(row, anchors, count, self.spec)

    def accumulate(
        self,
        row: Row,
        blocks: Blocks,
        features: Tensor,
        finished: Callable[[Tensor], None] = lambda _: None,
        backward: bool = True,
    ) -> None:
        """Add a row to the gradients and the totals. `finished` gets each of `gradients` as soon as it is complete.

        `features`, in `layout`, are only read. A row with a non-finite one is skipped and counted. Validation passes
        `backward=False`, and so runs the very graphs that training does.
        """
        if not row.start:
            self._history.finish()
        if row.whole:
            self._accumulate_chunk(row, blocks, features, backward)
            for flat in self.gradients if backward else ():
                finished(flat)
            return
        finite, on_device = all_finite(features), blocks.to(self.device)
        hidden = self._hidden(row, on_device, features)
        if not finite:  # The host waits here, with the layers queued, so the GPU hardly does.
            self._stages.forget()
            Sums.viewing(self.totals).skipped_rows.add_(1)
            if backward:
                for flat in self.gradients:
                    finished(flat)
            return

        ends, sums, _, weight = self._score(hidden, blocks, on_device, self.layout.final_state(features))
        self.totals += sums.vector()
        if backward:
            torch.autograd.backward(list(ends), list(ends.values()))
            del ends, hidden  # Their memory is free for the layers.
            self._learn_features(row, blocks, features, weight)
            finished(self.gradients[0])
            for flat in self.gradients[1:]:
                self._stages.backward_one()
                finished(flat)
        self._stages.forget()

    def accepted(self, row: Row, blocks: Blocks, features: Tensor) -> Tensor:
        """[blocks]: how many drafts of each equal the labels, before the first that does not.

        A chunk must be the one that was accumulated last.
        """
        correct = self._forward(row, blocks, features).correct
        (self._history if row.whole else self._stages).forget()
        return correct.cumprod(1).sum(1)

    def has_taken(self, row: Row, features: Tensor) -> bool:
        """Whether the row that was accumulated last was not skipped."""
        return self._history.end > row.start if row.whole else bool(all_finite(features))

    def clear(self) -> None:
        self._history.finish()
        for tensor in (*self.gradients, self.totals):
            tensor.zero_()

    def _accumulate_chunk(self, row: Row, blocks: Blocks, features: Tensor, backward: bool) -> None:
        """A non-finite chunk ends its conversation. No gradient is complete before the last chunk's end."""
        history = self._history
        if history.end != row.start:
            return
        if not all_finite(features):
            Sums.viewing(self.totals).skipped_rows.add_(1)
            return history.finish()
        history.add(row, features)
        if blocks.real:  # A chunk without an answer is only context.
            ends, sums, _, weight = self._forward(row, blocks, features)
            self.totals += sums.vector()
            if backward:
                torch.autograd.backward(list(ends), list(ends.values()))
                del ends
                self._learn_features(row, blocks, features, weight)
                for _ in self.drafter.layers:
                    history.backward_one()
            history.forget()
        if row.goes_on:
            history.keep_latest()
        elif backward:
            history.finish()

    def _learn_features(self, row: Row, blocks: Blocks, features: Tensor, weight: Tensor) -> None:
        """Adds the feature loss's gradient to the readouts and the layers' outputs. The totals leave this loss out."""
        readouts, scale = self.drafter.readouts, self.drafter.feature_scale
        if not readouts:
            return
        places = to_device(for_every_slot(blocks.teacher, self.spec), self.device)
        weight = for_every_slot(weight.detach(), self.spec) * (self.train.feature_loss / len(readouts))
        outputs = (self._history if row.whole else self._stages).outputs(len(readouts))
        for readout, output, columns in zip(readouts, outputs, predicted_columns(self.spec), strict=True):
            states, first = self._history.latest(columns) if row.whole else (features[:, columns], 0)
            own_scale = 1.0 if scale is None else scale[columns].clone()  # Compiled code sees no view.
            self._feature_loss(readout, output, states[places - first], own_scale, weight).backward()

    def _forward(self, row: Row, blocks: Blocks, features: Tensor) -> Scored:
        final_state = self.layout.final_state(features)
        if row.whole and final_state is not None:
            final_state, first = self._history.latest(slice(-self.layout.hidden_size, None))
            blocks = replace(blocks, teacher=blocks.teacher - first)
        on_device = blocks.to(self.device)
        return self._score(self._hidden(row, on_device, features), blocks, on_device, final_state)

    def _hidden(self, row: Row, blocks: Blocks, features: Tensor) -> Tensor:
        position, anchor_token = to_device(row.position, self.device), blocks.previous[:, 0]
        given = DrafterInput(features, position, anchor_token, blocks.anchor, blocks.start, self.spec.block_size)
        if row.whole:
            given = replace(given, cached=row.start, keys=self._history.keys)
            return self.drafter(given, self.head.student, self._history)
        return self.drafter(given, self.head.student, self._stages)

    def _score(self, hidden: Tensor, on_host: Blocks, blocks: Blocks, final_state: Tensor | None) -> Scored:
        if self.train.loss == "topk_kl":
            teacher = self._topk_loss.teacher(on_host, cast(Tensor, final_state))
            loss, weight, drafted = self._topk_loss(hidden, blocks, teacher, on_host.real)
            ends = {loss: torch.ones_like(loss)}
        else:
            ends, loss, weight, drafted = self._dense_loss(hidden, blocks, final_state, on_host.real)
        correct = (drafted == blocks.label) & blocks.valid
        # D-PACE's weights move with the drafter's skill, so its loss is taken over a count.
        divisor = blocks.valid.any(1).sum() if self.train.loss == "dpace" else weight.sum()
        return Scored(ends, Sums.of_row(loss.detach(), divisor, correct, blocks.valid), correct, weight)

    def _dense_loss(
        self, hidden: Tensor, blocks: Blocks, final_state: Tensor | None, real_blocks: int
    ) -> tuple[dict[Tensor, Tensor], Tensor, Tensor, Tensor]:
        """Over the whole vocabulary: the backward pass's starts, the weighted loss, its weights, and the drafts."""
        spec, selector, markov = self.spec, self.drafter.candidate_selector, self.drafter.markov_head
        code = markov.code(blocks.previous).to(hidden.dtype) if markov else None
        matrix = markov.markov_w2.weight.detach().to(hidden.dtype) if markov else None
        teacher = None if final_state is None else final_state[blocks.teacher]
        slots = Slots(hidden.detach(), blocks.label, blocks.valid, teacher, None if code is None else code.detach())

        def score(chunk: Slots) -> Scores:
            scores, matrix_gradient = self._score_chunk(self.head, chunk, matrix)
            if markov:
                cast(Tensor, markov.markov_w2.weight.grad).add_(matrix_gradient)
            return scores

        scores = in_chunks(
            score, slots, chunk_blocks(len(hidden), spec.drafts, spec.vocab_size, self.device), real_blocks
        )
        ends = {hidden: scores.hidden_gradient}
        if code is not None:
            ends[code] = cast(Tensor, scores.code_gradient)
        loss, drafted = (scores.loss * scores.weight).sum(), scores.top_k[..., 0]
        if selector or self.drafter.confidence_head:
            codes = selector.codes(blocks.previous, scores.top_k) if selector else (code,)
            added, drafted = self._added_loss(self.drafter, self.head.student, hidden, codes, blocks.label, scores)
            ends[added] = torch.ones_like(added)
            loss = loss + added.detach()
        return ends, loss, scores.weight, drafted
