"""The losses over the whole vocabulary, and the loss on the target's hidden states.

Logits are the largest tensor of a step. So the frozen LM head takes a chunk of blocks at a time, and each objective
gives its gradient together with its loss. All logits then never exist at once, and none is kept for the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph
from dflash_ddp.core.ops import rms_norm
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.projection import Projection, project
from dflash_ddp.drafter.spec import DrafterSpec

LEAST_OVERLAP = 1e-5  # The LK loss takes the logarithm of nothing smaller.
GROUP = 128  # Logits are read in groups of this many tokens. Most vocabularies are multiples of it.
SHALLOWEST_TAP = 2 / 9  # In the feature loss, the layers share out the taps that lie past this share of them.
_FEATURE_NORM_EPS = 1e-6


@dataclass(frozen=True)
class Head:
    """The target's frozen LM head, and the settings of the loss that is taken through it."""

    teacher: Vocabulary
    student: Vocabulary  # the same matrices, with the drafter's own scales and cap
    loss: str  # the value of train.loss
    decay: Tensor  # [drafts]: each draft's weight
    in_fp8: tuple[fp8.Scaled, fp8.Scaled] | None = None  # the head's matrix and its transpose, to train in FP8
    dpace_alpha: float = 0.5

    def product(self, hidden: Tensor) -> Tensor:
        """Turns [slots, hidden] into [slots, vocabulary], before any scale or cap."""
        if self.in_fp8 is None:
            return hidden @ self.student.head.T
        return fp8.matmul(fp8.cast(hidden), self.in_fp8[0], self.student.head.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        """The drafter's logits in float32, [slots, vocabulary]."""
        return self.student.as_logits(self.product(hidden))

    def transposed_product(self, gradient: Tensor, within_one: bool) -> Tensor:
        """Turns [slots, vocabulary] into [slots, hidden]. For entries within ±1, FP8 needs no pass to find a scale."""
        matrix = self.student.head
        if self.in_fp8 is None:
            return gradient.to(matrix.dtype) @ matrix
        scaled = fp8.cast_within_one(gradient) if within_one else fp8.cast(gradient, True, torch.float8_e5m2)
        return fp8.matmul(scaled, self.in_fp8[1], matrix.dtype, fast=False)

    def through_cap(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """Takes a gradient in the capped `logits` back through the soft cap, if there is one."""
        if self.student.logit_cap is None:
            return gradient
        return gradient * (1 - (logits / self.student.logit_cap).square())


class RowLoss(NamedTuple):
    """A row's loss, ready for the backward pass."""

    roots: dict[Tensor, Tensor]  # the tensors at which the backward pass starts, each with its gradient
    loss: Tensor  # the weighted sum over all drafts, detached
    weight: Tensor  # [blocks, drafts]: each draft's weight in that sum
    drafted: Tensor  # [blocks, drafts] int64: the token that each slot would draft

    def plus(self, added: Tensor) -> "RowLoss":
        """A copy with a further weighted loss, whose gradient autograd will compute."""
        return self._replace(roots=self.roots | {added: torch.ones_like(added)}, loss=self.loss + added.detach())


class Loss:
    """What the learner calls for each row. A kind of drafter subclasses `DenseLoss` or `TopKLoss` to add its part."""

    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        self.spec = drafter.spec
        self.head = head
        matrix = head.student.head
        self.most_chunk_slots = 256
        if matrix.is_cuda:  # A chunk's logits stay small beside the GPU's memory.
            memory = torch.cuda.get_device_properties(matrix.device).total_memory
            self.most_chunk_slots = min(4096, memory // (80 * self.spec.vocab_size))

    def __call__(self, hidden: Tensor, blocks: Blocks, host_blocks: Blocks, final_state: Tensor | None) -> RowLoss:
        """`hidden` is [blocks, drafts, hidden], and `final_state` is the target's, [tokens, hidden], if it is needed.

        `host_blocks` is a copy of `blocks` that can be read without waiting for the GPU.
        """
        raise NotImplementedError

    def chunk_blocks(self, blocks: int) -> int:
        """How many blocks a chunk has. Chunks are equal, so that one shape compiles, and large for a fast matmul."""
        drafts = self.spec.drafts
        slots = min(self.most_chunk_slots, max(512, math.ceil(blocks / 8) * drafts))
        chunks = math.ceil(blocks / max(1, slots // drafts))
        return math.ceil(blocks / chunks)


class Slots(NamedTuple):
    """What the head is given. Each tensor is [blocks, drafts, ...]."""

    hidden: Tensor
    label: Tensor
    valid: Tensor
    teacher: Tensor | None = None  # the target's final state, for distillation

    @classmethod
    def of(cls, hidden: Tensor, blocks: Blocks, final_state: Tensor | None) -> "Slots":
        teacher = None if final_state is None else final_state[blocks.teacher]
        return cls(hidden.detach(), blocks.label, blocks.valid, teacher)


class Scores(NamedTuple):
    """What the head makes of its slots. Each tensor is [blocks, drafts, ...]."""

    loss: Tensor
    weight: Tensor
    top_k: Tensor  # the drafter's best tokens, with the very best first
    hidden_gradient: Tensor  # the gradient of the weighted loss

    def row_loss(self, hidden: Tensor) -> RowLoss:
        return RowLoss({hidden: self.hidden_gradient}, (self.loss * self.weight).sum(), self.weight, self.top_k[..., 0])


class DenseLoss(Loss):
    """Any `objective` over the whole vocabulary, which is every train.loss but topk_kl."""

    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        super().__init__(drafter, head, compiled)
        self._score_chunk = graph(score_chunk, compiled)

    def __call__(self, hidden: Tensor, blocks: Blocks, host_blocks: Blocks, final_state: Tensor | None) -> RowLoss:
        return self.score(Slots.of(hidden, blocks, final_state), host_blocks.real, top_k=1).row_loss(hidden)

    def score(self, slots: Slots, real_blocks: int, top_k: int) -> Scores:
        def score_one(chunk: Slots, _: Tensor) -> Scores:
            return self._score_chunk(self.head, chunk, top_k)

        return Scores(*in_chunks(score_one, slots, self.chunk_blocks(len(slots.valid)), real_blocks))


def in_chunks(
    score: Callable[[Slots, Tensor], Sequence[Tensor | None]], slots: Slots, size: int, real_blocks: int
) -> list[Any]:
    """Calls `score` with `size` blocks at a time and with their indices, and joins each of its results over the chunks.

    Chunks that hold only spare blocks carry no loss. They are skipped, and their results are zeros. A result that is
    None stays None.
    """
    blocks = len(slots.valid)

    def score_from(start: int) -> Sequence[Tensor | None]:
        # Blocks are gathered, not sliced, so that a short last chunk keeps the shape and compiled code sees no view.
        wanted = torch.arange(start, start + size, device=slots.valid.device)
        index = wanted.clamp(max=blocks - 1)
        teacher = None if slots.teacher is None else slots.teacher[index]
        valid = slots.valid[index] & (wanted[:, None] < blocks)
        return score(Slots(slots.hidden[index], slots.label[index], valid, teacher), index)

    results: list[Any] = []
    for start in range(0, max(1, real_blocks), size):
        parts = score_from(start)
        if not results:
            results = [None if part is None else part.new_zeros(blocks, *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if part is not None:
                result[start : start + size] = part[: blocks - start]
    return results


def score_chunk(head: Head, slots: Slots, top_k: int) -> Scores:
    return score_logits(head, slots, head.logits(slots.hidden.flatten(0, 1)), top_k).scores


class ScoredLogits(NamedTuple):
    scores: Scores
    gradient: Tensor  # [slots, vocabulary]: the gradient of each slot's unweighted loss in its logits, before the cap
    overlap: Tensor | None  # [slots, 1], as `objective` gives it


def score_logits(head: Head, slots: Slots, logits: Tensor, top_k: int) -> ScoredLogits:
    """The loss and its gradient in one pass over `logits`, which are [blocks * drafts, vocabulary]."""
    student = Grouped.of(logits)
    log_p = None
    if slots.teacher is not None:
        log_p = Grouped.of(head.teacher.logits(slots.teacher.flatten(0, 1))).log_softmax()
    loss, gradient, overlap = objective(head.loss, student.log_softmax(), log_p, slots.label.flatten(0, 1))

    if head.loss == "dpace":
        weight = dpace_weights(torch.exp(-loss.view_as(slots.valid)), slots.valid, head.dpace_alpha)
    else:
        weight = slots.valid * head.decay
    weight = weight.view(-1, 1)
    best = student.top_k(top_k)

    gradient = head.through_cap(gradient, logits)
    # For these three the gradient is a difference of two distributions. With TV it can be tiny throughout.
    through_head = head.transposed_product(gradient, within_one=head.loss in ("ce", "dpace", "kl"))
    hidden_gradient = (through_head * weight * head.student.logit_scale).to(head.student.head.dtype)
    by_slot = (loss[:, 0], weight[:, 0], best, hidden_gradient)
    return ScoredLogits(Scores(*(each.unflatten(0, slots.valid.shape) for each in by_slot)), gradient, overlap)


def objective(name: str, log_q: Tensor, log_p: Tensor | None, label: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the loss [slots, 1], its gradient in the logits [slots, vocabulary], and the overlap [slots, 1].

    `log_q` is the drafter's distribution and `log_p` the target's. Their overlap is the chance that a sampled draft is
    accepted. KL is their Kullback-Leibler divergence, and TV their total variation distance. Compiling drops whatever
    `name` does not use.
    """
    q = log_q.exp()
    is_label = torch.arange(q.shape[1], device=label.device, dtype=torch.int32) == label[:, None].int()
    # This is a sum rather than a look-up, so that the gradient joins its kernel, which reads each logit only once.
    ce = -torch.where(is_label, log_q, 0).sum(1, True)
    ce_gradient = q - is_label.float()
    if log_p is None:
        return ce, ce_gradient, None

    p = log_p.exp()
    overlap = torch.minimum(p, q).sum(1, True)
    if name in ("ce", "dpace"):
        return ce, ce_gradient, overlap

    q_below_p = q * (q < p)
    tv = 1 - overlap
    tv_gradient = q * q_below_p.sum(1, True) - q_below_p
    if name == "tv":
        return tv, tv_gradient, overlap
    if name == "dspark":  # Any kind can take this mix: 0.1 of cross-entropy and 0.9 of the L1 distance, twice TV.
        return 0.1 * ce + 1.8 * tv, 0.1 * ce_gradient + 1.8 * tv_gradient, overlap
    if name == "lk":  # The LK losses (arXiv 2602.23881) train for the acceptance rate itself. This is its negative log.
        floored = overlap.clamp_min(LEAST_OVERLAP)
        return -floored.log(), tv_gradient * ((overlap > LEAST_OVERLAP) / floored), overlap

    kl = (p * (log_p - log_q)).sum(1, True)
    kl_gradient = q - p
    if name == "kl":
        return kl, kl_gradient, overlap
    assert name == "lk_hybrid", name
    # KL leads while few drafts are accepted, where TV's gradient vanishes. TV, the rejection rate, takes over later.
    share = torch.exp(-3 * overlap)
    return share * kl + (1 - share) * tv, share * kl_gradient + (1 - share) * tv_gradient, overlap


def decaying_weights(drafts: int, block_size: int, gamma: float | None) -> Tensor:
    """Each draft's weight, [drafts]. An early draft matters most, since a miss there wastes all later ones."""
    if gamma is None:
        # The papers have 4 for DSpark's block of 7, and 4, 5 and 7 for blocks of 8, 10 and 16. Two lines join those.
        gamma = min((drafts + 1) / 2, 5 + (block_size - 10) / 3)
    return torch.exp(-torch.arange(drafts) / gamma)


def dpace_weights(chance: Tensor, valid: Tensor, alpha: float) -> Tensor:
    """D-PACE's weights (arXiv 2605.18810): each draft weighs the expected acceptance length that depends on it.

    The tensors are [blocks, drafts]. `chance` is that of each draft being accepted, and `alpha` smooths it towards 1.
    """
    smoothed = (1 - alpha) * chance + alpha
    reached = torch.where(valid, smoothed, 1).log().cumsum(1).exp() * valid
    return valid * reached.flip(1).cumsum(1).flip(1)


class Grouped(NamedTuple):
    """Logits in small groups, so that one reading of them gives both the softmax and the top-k tokens."""

    logits: Tensor  # [slots, vocabulary]
    # These are flat, since inductor would pad the rows of [slots, groups] and then choose a kernel three times as slow.
    groups: Tensor  # [slots * groups, GROUP]: the same logits, with each slot's last group filled up with -inf
    peaks: Tensor  # [slots * groups]: the highest logit of each group

    @staticmethod
    def of(logits: Tensor) -> "Grouped":
        spare = -logits.shape[1] % GROUP
        padded = F.pad(logits, (0, spare), value=-torch.inf) if spare else logits
        groups = padded.reshape(-1, GROUP)
        return Grouped(logits, groups, groups.amax(-1))

    def log_softmax(self) -> Tensor:
        sums = (self.groups - self.peaks[:, None]).exp().sum(-1)
        return self.logits - self._by_slot(self.peaks + sums.log()).logsumexp(-1, keepdim=True)

    def top_k(self, count: int) -> Tensor:
        """The best tokens, [slots, count]. Only the `count` groups with the highest peaks need a search."""

        def best(scores: Tensor) -> Tensor:
            return scores.argmax(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1])).indices

        starts = best(self._by_slot(self.peaks)) * GROUP
        tokens = (starts[..., None] + torch.arange(GROUP, device=starts.device)).flatten(1)
        return tokens.gather(1, best(self._by_slot(self.groups).gather(1, tokens)))

    def _by_slot(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.logits), -1)


def feature_loss(readout: Projection, output: Tensor, states: Tensor, scale: Tensor | float, weight: Tensor) -> Tensor:
    """train.feature_loss for one layer: a linear readout of its `output` must predict the target's hidden `states`.

    A token tells the drafter a few bits, and a hidden state thousands of numbers, so small data goes much further.
    Both tensors are [blocks, slots, hidden], and the loss is the weighted sum of the slots' mean squared errors.
    `scale` evens out the states' channels. Each state is then normalized, so that no huge one takes over the loss.
    """
    (predicted,) = project(rms_norm(output, 1.0, _FEATURE_NORM_EPS).flatten(0, 1), [readout])
    goal = rms_norm(states.float() * scale, 1.0, _FEATURE_NORM_EPS)
    return ((predicted.view_as(goal) - goal).square().mean(-1) * weight).sum()


def predicted_columns(spec: DrafterSpec) -> list[slice]:
    """The columns of the tap that each layer predicts. A deeper layer has a deeper tap, and the last layer the last."""
    layers = len(spec.windows)
    last_tap = len(spec.target_layer_ids) - 1
    columns = []
    for layer in range(layers):
        tap = round(last_tap * (SHALLOWEST_TAP + (1 - SHALLOWEST_TAP) * (layer + 1) / layers))
        columns.append(slice(tap * spec.hidden_size, (tap + 1) * spec.hidden_size))
    return columns


def for_every_slot(by_draft: Tensor, spec: DrafterSpec) -> Tensor:
    """Turns [blocks, drafts] into [blocks, slots]. An anchor's slot that drafts nothing copies the next slot."""
    return by_draft if spec.from_anchor else torch.cat([by_draft[:, :1], by_draft], 1)
