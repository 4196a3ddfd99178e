"""The loss through the frozen head, a chunk of blocks at a time, so that all logits never exist at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dflash_ddp.core import fp8
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.logits import Grouped
from dflash_ddp.drafter.losses import dpace_weights, objective


class Slots(NamedTuple):
    """What the head is given. Each is [blocks, drafts, ...]."""

    hidden: Tensor
    label: Tensor
    valid: Tensor
    teacher: Tensor | None = None  # for distillation: the target's final state
    code: Tensor | None = None  # for DSpark: the input of the Markov matrix


class Scores(NamedTuple):
    """What it makes of them. Each is [blocks, drafts, ...], and the gradients are those of the weighted loss."""

    loss: Tensor
    weight: Tensor
    top_k: Tensor
    hidden_gradient: Tensor
    code_gradient: Tensor | None
    overlap: Tensor | None  # the chance that a sampled draft is accepted


Record = TypeVar("Record", Slots, Scores)


@dataclass(frozen=True)
class Head:
    teacher: Vocabulary
    student: Vocabulary  # the same matrices, with the drafter's own scales and cap
    loss: str
    decay: Tensor  # [drafts], each slot's weight
    candidates: int  # how many of the top tokens to report
    with_overlap: bool = False  # whether to report each slot's chance of being accepted
    in_fp8: tuple[fp8.Scaled, fp8.Scaled] | None = None  # the matrix and its transpose
    dpace_alpha: float = 0.5

    def product(self, hidden: Tensor) -> Tensor:
        """[slots, vocabulary], before any scale or cap."""
        matrix = self.student.head
        return hidden @ matrix.T if self.in_fp8 is None else fp8.matmul(fp8.cast(hidden), self.in_fp8[0], matrix.dtype)

    def transposed_product(self, gradient: Tensor, within_one: bool) -> Tensor:
        """[slots, hidden]. Entries that are known to lie within 1 need no pass to find their scale."""
        matrix = self.student.head
        if self.in_fp8 is None:
            return gradient.to(matrix.dtype) @ matrix
        scaled = fp8.cast_within_one(gradient) if within_one else fp8.cast(gradient, True, torch.float8_e5m2)
        return fp8.matmul(scaled, self.in_fp8[1], matrix.dtype, fast=False)


def score_chunk(head: Head, slots: Slots, markov: Tensor | None) -> tuple[Scores, Tensor | None]:
    """Loss and gradient in one pass. The gradient of DSpark's matrix `markov` comes beside the scores."""
    flat, frozen, valid = _each(slots, lambda each: each.flatten(0, 1)), head.student, slots.valid
    dtype = frozen.head.dtype
    logits = frozen.as_logits(head.product(flat.hidden))
    if markov is not None and flat.code is not None:
        logits = logits + flat.code @ markov.T
    ours = Grouped.of(logits)
    log_p = None if flat.teacher is None else Grouped.of(head.teacher.logits(flat.teacher)).log_softmax()
    loss, gradient, overlap = objective(head.loss, ours.log_softmax(), log_p, flat.label)

    weight = valid * head.decay
    if head.loss == "dpace":
        weight = dpace_weights(torch.exp(-loss.view_as(valid)), valid, head.dpace_alpha)
    weight = weight.view(-1, 1)
    top_k = ours.top_k(head.candidates)
    if frozen.logit_cap is not None:
        gradient = gradient * (1 - (logits / frozen.logit_cap).square())
    # These three give a difference of two distributions. TV's gradient can be tiny throughout.
    through_head = head.transposed_product(gradient, within_one=head.loss in ("ce", "dpace", "kl"))
    hidden_gradient = (through_head * weight * frozen.logit_scale).to(dtype)
    code_gradient = markov_gradient = None
    if markov is not None and flat.code is not None:
        code_gradient = ((gradient.to(dtype) @ markov) * weight).to(dtype)
        markov_gradient = gradient.to(dtype).T @ (flat.code * weight).to(dtype)
    reported = overlap[:, 0] if overlap is not None and head.with_overlap else None
    scores = Scores(loss[:, 0], weight[:, 0], top_k, hidden_gradient, code_gradient, reported)
    return _each(scores, lambda each: each.unflatten(0, valid.shape)), markov_gradient


def chunk_blocks(blocks: int, drafts: int, vocab_size: int, device: torch.device) -> int:
    """Equal chunks, so that one shape compiles: large enough for a fast matmul, and small beside the GPU."""
    slots = 256
    if device.type == "cuda":
        fitting = torch.cuda.get_device_properties(device).total_memory // (80 * vocab_size)
        slots = min(4096, fitting, max(512, math.ceil(blocks / 8) * drafts))
    return math.ceil(blocks / math.ceil(blocks / max(1, slots // drafts)))


def in_chunks(score: Callable[[Slots], Scores], slots: Slots, size: int, real_blocks: int) -> Scores:
    """`score` of all blocks. Chunks past the real ones carry no loss: they are skipped, and get zeros."""
    blocks = len(slots.valid)

    def scores_from(start: int) -> Scores:
        # Gathered rather than sliced: a short last chunk keeps the shape, and compiled code sees no view.
        index = torch.arange(start, start + size, device=slots.valid.device)
        inside = index.clamp(max=blocks - 1)
        chunk = _each(slots, lambda each: each[inside])
        chunk.valid.logical_and_(index[:, None] < blocks)
        return score(chunk)

    for start in range(0, max(1, real_blocks), size):
        scores = scores_from(start)
        if start == 0:
            results = _each(scores, lambda each: each.new_zeros(blocks, *each.shape[1:]))
        for whole, part in zip(results, scores, strict=True):
            if whole is not None and part is not None:
                whole[start : start + size] = part[: blocks - start]
    return results


def _each(record: Record, change: Callable[[Tensor], Tensor]) -> Record:
    changed: list[Any] = [None if each is None else change(each) for each in record]
    return type(record)(*changed)
