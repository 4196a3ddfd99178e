"""The objectives. Each gives a slot's loss together with its gradient in the logits, so no logits are kept."""

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_OVERLAP = 1e-5


def objective(name: str, log_q: Tensor, log_p: Tensor | None, label: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Loss [slots, 1], gradient [slots, vocabulary], and the chance that a sampled draft is accepted, [slots, 1].

    `log_q` is the drafter's distribution and `log_p` the target's. KL is their Kullback-Leibler divergence, and TV
    their total variation distance. Compiling drops whatever `name` does not use.
    """
    q = log_q.exp()
    is_label = torch.arange(q.shape[1], device=label.device, dtype=torch.int32) == label[:, None].int()
    # A sum rather than a look-up: the gradient then joins its kernel, which reads each slot's own numbers only once.
    ce, ce_gradient = -torch.where(is_label, log_q, 0).sum(1, True), q - is_label.float()
    if log_p is None:
        return ce, ce_gradient, None
    p = log_p.exp()
    overlap, lesser_q = torch.minimum(p, q).sum(1, True), q * (q < p)
    tv, tv_gradient = 1 - overlap, q * lesser_q.sum(1, True) - lesser_q
    if name in ("ce", "dpace"):
        return ce, ce_gradient, overlap
    if name == "tv":
        return tv, tv_gradient, overlap
    if name == "dspark":  # 0.1 of cross-entropy and 0.9 of the L1 distance, which is twice TV.
        return 0.1 * ce + 1.8 * tv, 0.1 * ce_gradient + 1.8 * tv_gradient, overlap
    if name == "lk":  # The LK losses (arXiv 2602.23881) train for the acceptance rate itself; this is its negative log.
        floored = overlap.clamp_min(LEAST_OVERLAP)
        return -floored.log(), tv_gradient * ((overlap > LEAST_OVERLAP) / floored), overlap
    kl, kl_gradient = (p * (log_p - log_q)).sum(1, True), q - p
    if name == "kl":
        return kl, kl_gradient, overlap
    assert name == "lk_hybrid", name
    # KL while few drafts are accepted, where TV's gradient vanishes; TV, which is the rejection rate, once many are.
    share = torch.exp(-3 * overlap)
    return share * kl + (1 - share) * tv, share * kl_gradient + (1 - share) * tv_gradient, overlap


def decaying_weights(drafts: int, block_size: int, gamma: float | None) -> Tensor:
    """[drafts]. An early slot matters most, since a miss there wastes all later ones."""
    if gamma is None:  # The papers' 4, 4, 5 and 7 at 7 shifted slots and at block sizes 8, 10 and 16, joined by lines.
        gamma = min((drafts + 1) / 2, 5 + (block_size - 10) / 3)
    return torch.exp(-torch.arange(drafts) / gamma)


def dpace_weights(chance: Tensor, valid: Tensor, alpha: float) -> Tensor:
    """D-PACE (arXiv 2605.18810): a slot weighs the expected length that hangs on it.

    The tensors are [blocks, drafts]. `chance` is that of each draft being accepted, and `alpha` smooths it towards 1.
    """
    smoothed = (1 - alpha) * chance + alpha
    reached = torch.where(valid, smoothed, 1).log().cumsum(1).exp() * valid
    return valid * reached.flip(1).cumsum(1).flip(1)


def selector_loss(scores: Tensor, candidates: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy among the candidates, and the token chosen. A label that is no candidate teaches nothing."""
    loss = -(scores.log_softmax(-1) * (candidates == label[..., None])).sum(-1)
    return loss, candidates.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]


def confidence_loss(log_odds: Tensor, overlap: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(log_odds, overlap, reduction="none")
