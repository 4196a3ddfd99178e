"""train.loss=topk_kl: distillation from the target's top-k tokens, weighted by what each draft adds to acceptance.

The passes over the whole vocabulary only find the top-k tokens and sum up the tail. The loss is then computed from the
head's rows for those tokens, so FP8's rounding reaches nothing but the tail. The teacher is read once for each
position, however many blocks overlap there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.devices import graph, to_device
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.losses import Grouped, Head, Loss, RowLoss, dpace_weights
from dflash_ddp.drafter.model import Drafter

TEACHER_TOKENS = 16
TEACHER_TEMPERATURE = 0.5  # It is low because a greedy draft counts only if it is the target's very first choice.
AFTER_REJECTION = 0.5  # A draft keeps at least this share of its weight for each unlikely label before it.


class Teacher(NamedTuple):
    """The target's top-k tokens and their log-probabilities. Each tensor is [..., TEACHER_TOKENS]."""

    tokens: Tensor
    log_p: Tensor


class Student(NamedTuple):
    """The drafter's top-k tokens, which are its candidates, and what the loss needs of all other tokens."""

    tokens: Tensor  # [..., candidates]
    tail: Tensor  # [...]: the log-sum-exp of the other tokens' logits
    tail_gradient: Tensor  # [..., hidden]: the gradient of `tail` in the head's input


class Distilled(NamedTuple):
    loss: Tensor  # [blocks, drafts], not yet weighted
    scores: Tensor  # [blocks, drafts, candidates]: the drafter chooses among its candidates by these logits
    p: Tensor  # [blocks, drafts, candidates]: the teacher's probability of each candidate


class TopKLoss(Loss):
    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        super().__init__(drafter, head, compiled)
        self._teacher = graph(_teacher, compiled)
        self._top_k = graph(_top_k, compiled)
        self._tail = graph(_tail, compiled)
        self._loss = graph(_loss, compiled)

    def __call__(self, hidden: Tensor, blocks: Blocks, host_blocks: Blocks, final_state: Tensor | None) -> RowLoss:
        assert final_state is not None
        chunk_slots = self.chunk_blocks(len(hidden)) * self.spec.drafts
        teacher = self._read_teacher(final_state, host_blocks, chunk_slots)
        student = self._read_student(hidden, host_blocks.real, chunk_slots)
        loss, weight, drafted = self.weighted_loss(hidden, blocks, student, teacher)
        return RowLoss({loss: torch.ones_like(loss)}, loss.detach(), weight, drafted)

    def weighted_loss(
        self, hidden: Tensor, blocks: Blocks, student: Student, teacher: Teacher
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `weigh` does. A kind that scores its candidates again overrides this."""
        return self._loss(self.head, hidden, student, teacher, blocks.label, blocks.valid)

    def _read_teacher(self, final_state: Tensor, host_blocks: Blocks, chunk_slots: int) -> Teacher:
        places, place_of_slot = host_blocks.teacher.unique(return_inverse=True)
        places = to_device(places, final_state.device)
        place_of_slot = to_device(place_of_slot, final_state.device)
        by_place = _in_chunks(partial(self._teacher, self.head), final_state, places, chunk_slots, len(places))
        return Teacher(*(each[place_of_slot] for each in by_place))

    def _read_student(self, hidden: Tensor, real_blocks: int, chunk_slots: int) -> Student:
        flat = hidden.detach().flatten(0, 1)
        real_slots = torch.arange(max(1, real_blocks) * self.spec.drafts, device=hidden.device)
        by_slot = _in_chunks(self._student_of_chunk, flat, real_slots, chunk_slots, len(flat))
        return Student(*(each.unflatten(0, hidden.shape[:2]) for each in by_slot))

    def _student_of_chunk(self, hidden: Tensor) -> Student:
        products, tokens, least = self._top_k(self.head, hidden, min(self.spec.candidates, self.spec.vocab_size))
        # This runs between the two graphs, since inside one it would copy all logits.
        products.scatter_(1, tokens, -torch.inf)
        return Student(tokens, *self._tail(self.head, products, least))


def _in_chunks(
    function: Callable[[Tensor], tuple[Tensor, ...]], states: Tensor, index: Tensor, size: int, length: int
) -> list[Tensor]:
    """Applies `function` to states[index], always `size` rows at a time, and pads or cuts each result to `length`."""
    padded = torch.cat([index, index.new_zeros(-len(index) % size)])
    by_chunk = [function(states[chunk]) for chunk in padded.split(size)]
    results = []
    for parts in zip(*by_chunk, strict=True):
        spare = parts[0].new_zeros(max(0, length - len(padded)), *parts[0].shape[1:])
        results.append(torch.cat([*parts, spare])[:length])
    return results


def _top_k(head: Head, hidden: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the products with the head's rows, the top-k tokens, and the least of those tokens' products."""
    products = head.product(hidden)
    tokens = Grouped.of(products).top_k(count)
    return products, tokens, products.gather(1, tokens[:, -1:])


def _teacher(head: Head, final_state: Tensor) -> Teacher:
    _, tokens, _ = _top_k(head, final_state, min(TEACHER_TOKENS, len(head.teacher.head)))
    return Teacher(tokens, (head.teacher.logits_of(final_state, tokens) / TEACHER_TEMPERATURE).log_softmax(-1))


def _tail(head: Head, products: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a student's `tail` and `tail_gradient`. `products` is -inf at the top-k tokens.

    The tail is measured against the `least` of the top-k, so that even a faint tail fills FP8's range.
    """
    logits = head.student.as_logits(products)
    ceiling = head.student.as_logits(least)
    share = (logits - ceiling).exp() * (products > -torch.inf)
    total = share.sum(1, True).clamp_min(1e-30)
    share = head.through_cap(share, logits)
    gradient = head.transposed_product(share, within_one=True) * (head.student.logit_scale / total)
    return (ceiling + total.log())[:, 0], gradient.to(products.dtype)


def _loss(
    head: Head, hidden: Tensor, student: Student, teacher: Teacher, label: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return weigh(head, distill(head, hidden, student, teacher), student, teacher, label, valid)


def distill(head: Head, hidden: Tensor, student: Student, teacher: Teacher) -> Distilled:
    """Each draft's KL divergence from the teacher, with a gradient in `hidden`."""
    # This makes the tail a function of `hidden` that has the right value and the right gradient at this point.
    tail = student.tail + ((hidden - hidden.detach()).float() * student.tail_gradient).sum(-1)
    products = _Products.apply(hidden, head.student.head, torch.cat([student.tokens, teacher.tokens], -1))
    logits = head.student.as_logits(products)
    of_candidates, of_teachers_tokens = logits.split([student.tokens.shape[-1], teacher.tokens.shape[-1]], -1)
    log_q = of_teachers_tokens - torch.logaddexp(of_candidates.logsumexp(-1), tail)[..., None]
    p = teacher.log_p.exp()
    loss = (p * (teacher.log_p - log_q)).sum(-1)
    same_token = student.tokens[..., None] == teacher.tokens[..., None, :]
    return Distilled(loss, of_candidates, (same_token * p[..., None, :]).sum(-1))


def weigh(
    head: Head, distilled: Distilled, student: Student, teacher: Teacher, label: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weighted sum of the losses, each draft's weight, and the token that each slot drafts."""
    overlap = torch.minimum(distilled.p, distilled.scores.detach().softmax(-1)).sum(-1)
    weight = dpace_weights(overlap, valid, head.dpace_alpha) * on_policy(teacher, label)
    total = (distilled.loss * weight).sum()
    drafted = student.tokens.gather(-1, distilled.scores.argmax(-1, keepdim=True))[..., 0]
    return total, weight, drafted


def on_policy(teacher: Teacher, label: Tensor) -> Tensor:
    """A factor on each draft's weight: 1 while the labels before it are the target's first choices, and less if not.

    In answers that the target did not write, every slot still learns the target's choice. But a served drafter gains
    nothing from what follows a token that the target rejects.
    """
    against_best = (teacher.log_p - teacher.log_p.amax(-1, keepdim=True)).exp()
    followed = (against_best * (teacher.tokens == label[..., None])).sum(-1).clamp_min(AFTER_REJECTION)
    return torch.cat([torch.ones_like(followed[:, :1]), followed[:, :-1]], 1).cumprod(1)


class _Products(torch.autograd.Function):
    """The products of `hidden` with the head's rows for `tokens`.

    The backward pass writes its sum out term by term, since the reduction that autograd would use is slow.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(head, tokens)
        return (head[tokens].float() * hidden[..., None, :]).sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        head, tokens = ctx.saved_tensors
        terms = [gradient[..., k, None] * head[tokens[..., k]] for k in range(tokens.shape[-1])]
        return sum(terms[1:], terms[0]).to(head.dtype), None, None
