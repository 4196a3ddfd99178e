"""train.loss=topk_kl: distillation from the target's top-k tokens, weighted by what each slot adds to acceptance.

The passes over the whole vocabulary only find the top-k and sum up the tail. The loss is then worked out from the top-k
rows of the head, so FP8's rounding reaches nothing but the tail. The teacher is read once for each position, however
many blocks overlap there.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.devices import to_device
from dflash_ddp.core.ops import graph
from dflash_ddp.core.vocabulary import Vocabulary, soft_cap
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.dflash2 import Selector
from dflash_ddp.drafter.head import Head, chunk_blocks
from dflash_ddp.drafter.logits import Grouped
from dflash_ddp.drafter.losses import dpace_weights
from dflash_ddp.drafter.model import Drafter

TEACHER_TOKENS = 16
TEMPERATURE = 0.5  # of the teacher: a greedy draft counts only if it is the very first choice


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
    logits, top = (soft_cap(each.float() * frozen.logit_scale, frozen.logit_cap) for each in (raw, last))
    share = (logits - top).exp() * (raw > -torch.inf)
    total = share.sum(1, True).clamp_min(1e-30)
    if frozen.logit_cap is not None:
        share = share * (1 - (logits / frozen.logit_cap).square())
    gradient = head.transposed_product(share, within_one=True) * (frozen.logit_scale / total)
    return (top + total.log())[:, 0], gradient.to(raw.dtype)


def _loss(
    frozen: Vocabulary,
    selector: Selector | None,
    hidden: Tensor,
    codes: tuple[Tensor, ...],
    student: Student,
    teacher: Teacher,
    label: Tensor,
    valid: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    # Each slot's tail, as a function of `hidden` that has the right value and gradient here.
    tail = student.tail + ((hidden - hidden.detach()).float() * student.tail_gradient).sum(-1)
    scores = frozen.logits_of(hidden, student.tokens)
    log_q = frozen.logits_of(hidden, teacher.tokens) - torch.logaddexp(scores.logsumexp(-1), tail)[..., None]
    p = teacher.log_p.exp()
    loss = (p * (teacher.log_p - log_q)).sum(-1)

    p_of_candidates = ((student.tokens[..., None] == teacher.tokens[..., None, :]) * p[..., None, :]).sum(-1)
    if selector is not None:
        scores = scores + selector(hidden, *codes)
        loss = loss - (p_of_candidates * scores.log_softmax(-1)).sum(-1)
    overlap = torch.minimum(p_of_candidates, scores.detach().softmax(-1)).sum(-1)
    weight = dpace_weights(overlap, valid) * on_policy(teacher, label)
    return (loss * weight).sum(), weight.sum(), student.tokens.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]


def on_policy(teacher: Teacher, label: Tensor) -> Tensor:
    """[blocks, drafts]: 1 while the labels before a slot are the target's first choices, and less the less likely.

    A served drafter is never asked what follows a token that the target rejects. The rejected slot itself still learns
    the target's choice, so other people's answers teach up to each such token.
    """
    against_best = (teacher.log_p - teacher.log_p.amax(-1, keepdim=True)).exp()
    followed = (against_best * (teacher.tokens == label[..., None])).sum(-1)
    return torch.cat([torch.ones_like(followed[:, :1]), followed[:, :-1]], 1).cumprod(1)


class TopKLoss:
    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        self.spec, self.selector, self.head = drafter.spec, drafter.candidate_selector, head
        self._top_k, self._teacher = graph(_top_k, compiled), graph(_teacher, compiled)
        self._tail, self._loss = graph(_tail, compiled), graph(_loss, compiled)

    def __call__(self, hidden: Tensor, blocks: Blocks, final_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted loss, the sum of the weights, and the token that each slot drafts. `blocks` is on the host."""
        device, drafts = hidden.device, self.spec.drafts
        size = drafts * chunk_blocks(len(hidden), drafts, self.spec.vocab_size, device)
        places, place_of_slot = blocks.teacher.unique(return_inverse=True)
        places, place_of_slot, blocks_there = (
            to_device(places, device),
            to_device(place_of_slot, device),
            blocks.to(device),
        )

        taught = _in_chunks(lambda part: self._teacher(self.head, part), final_state, places, size, len(places))
        teacher = Teacher(*(each[place_of_slot] for each in taught))
        slots = torch.arange(max(1, blocks.real) * drafts, device=device)
        found = _in_chunks(self._student, hidden.detach().flatten(0, 1), slots, size, len(hidden) * drafts)
        student = Student(*(each.unflatten(0, (-1, drafts)) for each in found))
        codes = self.selector.codes(blocks_there.previous, student.tokens) if self.selector else ()
        label, valid = blocks_there.label, blocks_there.valid
        return self._loss(self.head.student, self.selector, hidden, codes, student, teacher, label, valid)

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
