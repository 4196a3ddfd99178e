"""train.loss=topk_kl: distillation from the target's top-k tokens, weighted by what each slot adds to acceptance.

The passes over the whole vocabulary only find the top-k and sum up the tail. The loss is then worked out from the top-k
rows of the head, so FP8's rounding reaches nothing but the tail. The teacher is read once for each position, however
many blocks overlap there.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.dflash2 import Selector
from dflash_ddp.drafter.head import Head, chunk_blocks
from dflash_ddp.drafter.logits import Grouped
from dflash_ddp.drafter.losses import dpace_weights
from dflash_ddp.drafter.model import Drafter

TEACHER_TOKENS = 16
TEMPERATURE = 0.5  # of the teacher: a greedy draft counts only if it is the very first choice
AFTER_REJECTION = 0.5  # the least share of its weight that a slot keeps, for each such token before it


class Teacher(NamedTuple):
    """Each is [..., TEACHER_TOKENS]."""

    tokens: Tensor
    log_p: Tensor


class Student(NamedTuple):
    """The drafter's top-k, and what the loss needs of all other tokens."""

    tokens: Tensor  # [..., candidates]
    tail: Tensor  # [...]: the log-sum-exp of their logits
    tail_gradient: Tensor  # [..., hidden]: its gradient in the head's input


def _top_k(head: Head, hidden: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The product with the head; the top tokens; and the last of their products, [slots, 1]."""
    raw = head.product(hidden)
    tokens = Grouped.of(raw).top_k(count)
    return raw, tokens, raw.gather(1, tokens[:, -1:])


def _teacher(head: Head, final_state: Tensor) -> Teacher:
    tokens = _top_k(head, final_state, min(TEACHER_TOKENS, len(head.teacher.head)))[1]
    return Teacher(tokens, (head.teacher.logits_of(final_state, tokens) / TEMPERATURE).log_softmax(-1))


def _tail(head: Head, raw: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """`raw` is -inf at the top-k. Measured against the last of those, even a faint tail fills FP8's range."""
    frozen = head.student
    logits, top = frozen.as_logits(raw), frozen.as_logits(last)
    share = (logits - top).exp() * (raw > -torch.inf)
    total = share.sum(1, True).clamp_min(1e-30)
    if frozen.logit_cap is not None:
        share = share * (1 - (logits / frozen.logit_cap).square())
    gradient = head.transposed_product(share, within_one=True) * (frozen.logit_scale / total)
    return (top + total.log())[:, 0], gradient.to(raw.dtype)


class _Products(torch.autograd.Function):
    """Of `hidden` with the head's rows for `tokens`. The backward pass is a written-out sum, not a slow reduction."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(head, tokens)
        return (head[tokens].float() * hidden[..., None, :]).sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        head, tokens = ctx.saved_tensors
        terms = [gradient[..., k, None] * head[tokens[..., k]] for k in range(tokens.shape[-1])]
        return sum(terms[1:], terms[0]).to(head.dtype), None, None


def _loss(
    head: Head,
    selector: Selector | None,
    hidden: Tensor,
    codes: tuple[Tensor, ...],
    student: Student,
    teacher: Teacher,
    label: Tensor,
    valid: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    frozen = head.student
    # Each slot's tail, as a function of `hidden` that has the right value and gradient here.
    tail = student.tail + ((hidden - hidden.detach()).float() * student.tail_gradient).sum(-1)
    raw = _Products.apply(hidden, frozen.head, torch.cat([student.tokens, teacher.tokens], -1))
    logits = frozen.as_logits(raw)
    scores, taught = logits.split([student.tokens.shape[-1], teacher.tokens.shape[-1]], -1)
    log_q = taught - torch.logaddexp(scores.logsumexp(-1), tail)[..., None]
    p = teacher.log_p.exp()
    loss = (p * (teacher.log_p - log_q)).sum(-1)

    p_of_candidates = ((student.tokens[..., None] == teacher.tokens[..., None, :]) * p[..., None, :]).sum(-1)
    if selector is not None:
        scores = scores + selector(hidden, *codes)
        # What no candidate holds counts as a blind guess. It has no gradient, but the loss then falls with skill.
        missed = (1 - p_of_candidates.sum(-1)) * math.log(scores.shape[-1])
        loss = loss - (p_of_candidates * scores.log_softmax(-1)).sum(-1) + missed
    overlap = torch.minimum(p_of_candidates, scores.detach().softmax(-1)).sum(-1)
    weight = dpace_weights(overlap, valid, head.dpace_alpha) * on_policy(teacher, label)
    return (loss * weight).sum(), weight, student.tokens.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]


def on_policy(teacher: Teacher, label: Tensor) -> Tensor:
    """[blocks, drafts]: 1 while the labels before a slot are the target's first choices, and less the less likely.

    In other people's answers every slot still learns the target's choice. But a served drafter gains nothing from what
    follows a token that the target rejects.
    """
    against_best = (teacher.log_p - teacher.log_p.amax(-1, keepdim=True)).exp()
    followed = (against_best * (teacher.tokens == label[..., None])).sum(-1).clamp_min(AFTER_REJECTION)
    return torch.cat([torch.ones_like(followed[:, :1]), followed[:, :-1]], 1).cumprod(1)


class TopKLoss:
    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        self.spec, self.selector, self.head = drafter.spec, drafter.candidate_selector, head
        self._top_k, self._teacher = graph(_top_k, compiled), graph(_teacher, compiled)
        self._tail, self._loss = graph(_tail, compiled), graph(_loss, compiled)

    def teacher(self, blocks: Blocks, final_state: Tensor) -> Teacher:
        """For each slot. `blocks` is on the host."""
        distinct = blocks.teacher.unique(return_inverse=True)
        places, place_of_slot = (to_device(each, final_state.device) for each in distinct)
        found = _in_chunks(partial(self._teacher, self.head), final_state, places, self._chunk(blocks), len(places))
        return Teacher(*(each[place_of_slot] for each in found))

    def __call__(
        self, hidden: Tensor, blocks: Blocks, teacher: Teacher, real_blocks: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted loss; and for each slot its weight, and the token that it drafts."""
        flat = hidden.detach().flatten(0, 1)
        slots = torch.arange(max(1, real_blocks) * self.spec.drafts, device=hidden.device)
        found = _in_chunks(self._student, flat, slots, self._chunk(blocks), len(flat))
        student = Student(*(each.unflatten(0, blocks.valid.shape) for each in found))
        codes = self.selector.codes(blocks.previous, student.tokens) if self.selector else ()
        return self._loss(self.head, self.selector, hidden, codes, student, teacher, blocks.label, blocks.valid)

    def _chunk(self, blocks: Blocks) -> int:
        count, drafts = blocks.valid.shape
        return drafts * chunk_blocks(count, drafts, self.spec.vocab_size, self.head.student.head.device)

    def _student(self, hidden: Tensor) -> Student:
        raw, tokens, last = self._top_k(self.head, hidden, min(self.spec.candidates, self.spec.vocab_size))
        # Between the graphs, since within one this would copy all logits.
        return Student(tokens, *self._tail(self.head, raw.scatter_(1, tokens, -torch.inf), last))


def _in_chunks(
    function: Callable[[Tensor], tuple[Tensor, ...]], states: Tensor, index: Tensor, size: int, length: int
) -> list[Tensor]:
    """`function` of states[index], always `size` at a time. Zeros fill each result up to `length`."""
    padded = torch.cat([index, index.new_zeros(-len(index) % size)])
    results = []
    for parts in zip(*(function(states[chunk]) for chunk in padded.split(size)), strict=True):
        spare = parts[0].new_zeros(max(0, length - len(padded)), *parts[0].shape[1:])
        results.append(torch.cat([*parts, spare])[:length])
    return results
