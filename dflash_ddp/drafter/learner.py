"""The forward and backward pass of one row, and the totals that are counted over rows.

Training, validation, the compile warm-up and the benchmarks all run this code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.core.records import Row, Vocabulary
from dflash_ddp.drafter.blocks import Blocks, draw_anchors, even_anchors, own_anchors, place_blocks
from dflash_ddp.drafter.losses import Head, RowLoss, decaying_weights, feature_loss, for_every_slot, predicted_columns
from dflash_ddp.drafter.model import Drafter, DrafterInput
from dflash_ddp.drafter.projection import set_mode
from dflash_ddp.drafter.stages import History, TrainingStages, flat_gradients


class Learner:
    """Accumulates gradients, unnormalized and in float32, in one flat buffer for each stage of the model.

    It drives the backward pass stage by stage, so that a caller can start to reduce one stage's gradient while the
    next is computed, on this thread and in one fixed order.
    """

    def __init__(
        self, drafter: Drafter, vocabulary: Vocabulary, train: TrainSettings, compiled: bool, longest: int = 0
    ) -> None:
        """`longest` is the most tokens that a conversation in chunks may have."""
        self.drafter = drafter
        self.vocabulary = vocabulary
        self.train = train
        self.longest = longest
        self.spec = drafter.spec
        self.device = vocabulary.head.device
        self.layout = self.spec.feature_layout(train.loss, vocabulary.head.dtype)
        self.totals = Sums.zeros(self.spec.drafts, self.device)
        self.gradients = list(flat_gradients(drafter))
        set_mode(drafter, "fp8" if train.precision == "fp8" else "accumulating")

        self.head = self._new_head()
        loss_type = self.spec.rules.topk_loss if train.loss == "topk_kl" else self.spec.rules.dense_loss
        self.loss = loss_type(drafter, self.head, compiled)
        self._feature_loss = graph(feature_loss, compiled)
        on_gpu = self.device.type == "cuda"
        self._stages = TrainingStages(compiled, on_gpu)
        self._history = History(drafter, longest, compiled, on_gpu)

    def draw_blocks(self, row: Row, random: np.random.Generator, turn: int = 0) -> Blocks:
        """Chooses a row's anchors. Each `turn` of a replayed row shifts even anchors, to fall between the others'."""
        eligible = own_anchors(row, self.spec.drafts)
        count = self.train.anchors_per_row
        if self.train.anchors == "even":
            phase = (random.random() + turn / self.train.replay) % 1
            anchors = even_anchors(eligible, count, phase)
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
        """Adds a row to the gradients and the totals. `finished` gets each of `gradients` as soon as it is complete.

        `features` are laid out as `layout` says, and are only read. A row with a non-finite feature is skipped and
        counted. Validation passes `backward=False`, and so runs the very graphs that training does.
        """
        if row.start == 0:
            self._history.finish()
        if row.whole:
            self._accumulate_chunk(row, blocks, features, backward)
            if backward:
                self._finish_all(finished)
        else:
            self._accumulate_row(row, blocks, features, finished, backward)

    def accepted(self, row: Row, blocks: Blocks, features: Tensor) -> Tensor:
        """For each block, how many drafts equal their labels before the first that does not.

        If `row` is a chunk, it must be the one that was accumulated last.
        """
        on_device = blocks.to(self.device)
        drafted = self._row_loss(row, self._forward(row, on_device, features), on_device, blocks, features).drafted
        self._stages_for(row).forget()
        return ((drafted == on_device.label) & on_device.valid).cumprod(1).sum(1)

    def has_taken(self, row: Row, features: Tensor) -> bool:
        """Whether `row`, which was accumulated last, was learned from and not skipped."""
        if row.whole:
            return self._history.end > row.start
        return bool(all_finite(features))

    def clear(self) -> None:
        """Sets the gradients and the totals to zero."""
        self._history.finish()
        for tensor in (*self.gradients, self.totals):
            tensor.zero_()

    def _accumulate_row(
        self, row: Row, blocks: Blocks, features: Tensor, finished: Callable[[Tensor], None], backward: bool
    ) -> None:
        finite = all_finite(features)
        on_device = blocks.to(self.device)
        hidden = self._forward(row, on_device, features)
        if not finite:  # The host waits for the GPU here, but the layers are queued, so the GPU stays busy.
            self._stages.forget()
            Sums.viewing(self.totals).skipped_rows.add_(1)
            if backward:
                self._finish_all(finished)
            return

        loss = self._row_loss(row, hidden, on_device, blocks, features)
        del hidden  # Only `loss` holds it now, so the backward pass can free it.
        self._count(loss, on_device)
        if backward:
            self._backward_to_layers(row, blocks, features, loss)
            finished(self.gradients[0])
            for gradient in self.gradients[1:]:
                self._stages.backward_one()
                finished(gradient)
        self._stages.forget()

    def _accumulate_chunk(self, row: Row, blocks: Blocks, features: Tensor, backward: bool) -> None:
        """No gradient is complete before the conversation's last chunk. A non-finite chunk ends the conversation."""
        history = self._history
        if history.end != row.start:  # An earlier chunk has ended this conversation.
            return
        if not all_finite(features):
            Sums.viewing(self.totals).skipped_rows.add_(1)
            history.finish()
            return

        history.add(row, features)
        if blocks.real:  # A chunk without an answer is only context.
            on_device = blocks.to(self.device)
            loss = self._row_loss(row, self._forward(row, on_device, features), on_device, blocks, features)
            self._count(loss, on_device)
            if backward:
                self._backward_to_layers(row, blocks, features, loss)
                for _ in self.drafter.layers:
                    history.backward_one()
            history.forget()
        if row.goes_on:
            history.keep_latest()
        elif backward:
            history.finish()

    def _forward(self, row: Row, blocks: Blocks, features: Tensor) -> Tensor:
        """Runs the model, and returns the LM head's input."""
        position = to_device(row.position, self.device)
        anchor_token = blocks.previous[:, 0]
        given = DrafterInput(features, position, anchor_token, blocks.anchor, blocks.start, self.spec.block_size)
        if row.whole:
            given = replace(given, cached=row.start, keys=self._history.keys)
        return self.drafter(given, self.head.student, self._stages_for(row))

    def _row_loss(self, row: Row, hidden: Tensor, blocks: Blocks, host_blocks: Blocks, features: Tensor) -> RowLoss:
        final_state = self.layout.final_state(features)
        if row.whole and final_state is not None:
            final_state, first = self._history.latest(slice(-self.layout.hidden_size, None))
            blocks = replace(blocks, teacher=blocks.teacher - first)
            host_blocks = replace(host_blocks, teacher=host_blocks.teacher - first)
        return self.loss(hidden, blocks, host_blocks, final_state)

    def _count(self, loss: RowLoss, blocks: Blocks) -> None:
        # D-PACE's weights move with the drafter's skill, so its loss is divided by the number of blocks instead.
        divisor = blocks.valid.any(1).sum() if self.train.loss == "dpace" else loss.weight.sum()
        self.totals += Sums.of_row(loss.loss, divisor, loss.drafted == blocks.label, blocks.valid).vector()

    def _backward_to_layers(self, row: Row, blocks: Blocks, features: Tensor, loss: RowLoss) -> None:
        """Takes the gradients of all losses back to the layers' outputs. This uses up `loss.roots`."""
        torch.autograd.backward(list(loss.roots), list(loss.roots.values()))
        loss.roots.clear()  # This frees their memory for the layers' backward passes.
        if self.drafter.readouts:
            self._backward_feature_loss(row, blocks, features, loss.weight)

    def _backward_feature_loss(self, row: Row, blocks: Blocks, features: Tensor, weight: Tensor) -> None:
        """Adds the feature loss's gradient to the readouts and the layers' outputs. The totals leave this loss out."""
        readouts = self.drafter.readouts
        feature_scale = self.drafter.feature_scale
        places = to_device(for_every_slot(blocks.teacher, self.spec), self.device)
        weight = for_every_slot(weight.detach(), self.spec) * (self.train.feature_loss / len(readouts))
        outputs = self._stages_for(row).layer_outputs(len(readouts))
        for readout, output, columns in zip(readouts, outputs, predicted_columns(self.spec), strict=True):
            states, first = self._history.latest(columns) if row.whole else (features[:, columns], 0)
            scale = 1.0 if feature_scale is None else feature_scale[columns].clone()  # Compiled code sees no view.
            self._feature_loss(readout, output, states[places - first], scale, weight).backward()

    def _finish_all(self, finished: Callable[[Tensor], None]) -> None:
        for gradient in self.gradients:
            finished(gradient)

    def _stages_for(self, row: Row) -> TrainingStages:
        return self._history if row.whole else self._stages

    def _new_head(self) -> Head:
        in_fp8 = None
        if self.train.precision == "fp8":
            matrix = fp8.cast(self.vocabulary.head)
            in_fp8 = (matrix, matrix.transposed())
        return Head(
            teacher=self.vocabulary,
            student=self.spec.as_drafted(self.vocabulary),
            loss=self.train.loss,
            decay=decaying_weights(self.spec.drafts, self.spec.block_size, self.train.gamma).to(self.device),
            in_fp8=in_fp8,
            dpace_alpha=self.train.dpace_alpha,
        )


def all_finite(features: Tensor) -> Tensor:
    """Whether all features are finite. The result stays on their device, and no mask of their size is made."""
    return torch.stack(features.aminmax()).isfinite().all()


def accepted_drafts(
    learner: Learner, row: Row, features: Tensor, before_pass: Callable[[], None] = lambda: None
) -> dict[int, int]:
    """How many drafts the target would accept at each anchor of a row or chunk that holds its greedy answers.

    Greedy speculative decoding gives the target's own answer, whatever is drafted. So a round's result depends only on
    where in that answer it starts, and all starts can be drafted side by side, without decoding.
    """
    anchors = own_anchors(row, learner.spec.drafts)
    count = learner.train.anchors_per_row
    accepted: dict[int, int] = {}
    for first in range(0, len(anchors), count):
        before_pass()
        part = anchors[first : first + count]
        drafts = learner.accepted(row, place_blocks(row, part, count, learner.spec), features)
        accepted.update(zip(part.tolist(), drafts[: len(part)].tolist(), strict=True))
    return accepted


def walk_rounds(accepted: dict[int, int]) -> list[int]:
    """The tokens that each round of decoding gains. `accepted` has the accepted drafts by anchor, in rising order."""
    rounds = []
    next_anchor = 0
    for anchor, drafts in accepted.items():
        if anchor < next_anchor:
            continue
        answer_goes_on = anchor + drafts in accepted  # The target then adds a token of its own.
        rounds.append(drafts + 1 if answer_goes_on else drafts)
        next_anchor = anchor + drafts + 1
    return rounds


class Sums(NamedTuple):
    """The parts of `Learner.totals`, which is one float64 vector so that it adds up on the device and over ranks."""

    loss: Tensor
    weight: Tensor
    skipped_rows: Tensor
    blocks: Tensor
    accepted: Tensor  # the drafts in each block's leading run of correct ones
    decoded_tokens: Tensor  # This and `rounds` are counted only on held-out greedy answers.
    rounds: Tensor
    correct: Tensor  # [drafts]
    valid: Tensor  # [drafts]

    @staticmethod
    def zeros(drafts: int, device: torch.device) -> Tensor:
        return torch.zeros(_SCALARS + 2 * drafts, dtype=torch.float64, device=device)

    @classmethod
    def of_row(cls, loss: Tensor, weight: Tensor, correct: Tensor, valid: Tensor) -> "Sums":
        """`correct` and `valid` are [blocks, drafts]."""
        correct = correct & valid
        return cls(
            loss=loss,
            weight=weight,
            skipped_rows=torch.zeros_like(loss),
            blocks=valid.any(1).sum(),
            accepted=correct.cumprod(1).sum(),
            decoded_tokens=torch.zeros_like(loss),
            rounds=torch.zeros_like(loss),
            correct=correct.sum(0),
            valid=valid.sum(0),
        )

    @classmethod
    def viewing(cls, vector: Tensor) -> "Sums":
        """Views of the vector's parts. Changing one changes the vector."""
        return cls(*vector[:_SCALARS], *vector[_SCALARS:].chunk(2))

    def vector(self) -> Tensor:
        return torch.cat([part.double().flatten() for part in self])


_SCALARS = Sums._fields.index("correct")


@dataclass(frozen=True)
class Totals:
    """The metrics that a vector of `Sums` gives, on the host. A mean over nothing is NaN."""

    loss: float
    weight: float
    skipped_rows: int
    acceptance: float  # 1 plus the mean leading run of correct drafts, which only estimates the acceptance length
    acceptance_length: float  # the acceptance length of real greedy decoding
    accuracy: float
    accuracy_by_position: list[float]

    @classmethod
    def read(cls, vector: Tensor) -> "Totals":
        sums = Sums.viewing(vector.cpu())
        return cls(
            loss=float(sums.loss) / (float(sums.weight) or math.nan),
            weight=float(sums.weight),
            skipped_rows=int(sums.skipped_rows),
            acceptance=float(1 + sums.accepted / sums.blocks),
            acceptance_length=float(sums.decoded_tokens / sums.rounds),
            accuracy=float(sums.correct.sum() / sums.valid.sum()),
            accuracy_by_position=(sums.correct / sums.valid).tolist(),
        )
