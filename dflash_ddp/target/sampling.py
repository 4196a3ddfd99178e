"""Sampling tokens, and verifying drafts so that the target's distribution is kept (Leviathan et al., 2023)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

STRETCH = 128  # tokens of the vocabulary


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 means greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 means no limit.
    generator: torch.Generator | None = None

    def probabilities(self, logits: Tensor) -> Tensor:
        """Apply the temperature, then top-k, and then top-p, over the last axis."""
        # The best token's score is 0, so that a tiny temperature cannot overflow.
        scores = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, torch.finfo(logits.dtype).tiny)
        if 0 < self.top_k < scores.shape[-1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[..., -1:], -torch.inf)
        if self.top_p < 1:
            ranked, order = scores.softmax(-1).sort(descending=True)
            past_top_p = ranked.cumsum(-1) - ranked >= self.top_p
            scores = scores.masked_fill(past_top_p.scatter(-1, order, past_top_p), -torch.inf)
        return scores.softmax(-1)

    def pick(self, logits: Tensor) -> Tensor:
        """Choose [n] tokens from [n, vocabulary] logits."""
        if self.temperature == 0:
            return logits.argmax(-1)
        return self._draw(self.probabilities(logits))

    def pick_by(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Sample [n] tokens with the given random numbers, `draws` [n], which are uniform in [0, 1)."""
        probabilities = self.probabilities(logits)
        # A stretch of the vocabulary is picked first, since a running sum over all of it would take milliseconds.
        stretches = F.pad(probabilities, (0, -logits.shape[-1] % STRETCH)).unflatten(-1, (-1, STRETCH))
        stretch, rest_of_draws = _pick_in_proportion(stretches.sum(-1), draws)
        token, _ = _pick_in_proportion(stretches[torch.arange(len(draws), device=draws.device), stretch], rest_of_draws)
        return stretch * STRETCH + token

    def verify(
        self, drafts: Tensor, draft_logits: Tensor, target_logits: Tensor, by: "Sampler | None" = None
    ) -> Tensor:
        """Return the drafts that are accepted, followed by one token of the target's own.

        `drafts` [n] were picked from `draft_logits` [n, vocabulary], by the sampler `by` or else by this sampler.
        `target_logits` is [n + 1, vocabulary].
        """
        if self.temperature == 0:
            best = target_logits.argmax(-1)
            return best[: _count_leading(drafts == best[:-1]) + 1]
        p = self.probabilities(target_logits)
        q = (by or self).probabilities(draft_logits)
        slots = torch.arange(len(drafts), device=drafts.device)
        chance = torch.rand(len(drafts), device=drafts.device, generator=self.generator)
        accepted = _count_leading(chance * q[slots, drafts] < p[slots, drafts])
        weights = p[accepted]
        if accepted < len(drafts):  # After a rejection, the target's token comes from the residual distribution.
            residual = (weights - q[accepted]).clamp_min(0)
            weights = torch.where(residual.sum() > 0, residual, weights)
        return torch.cat([drafts[:accepted], self._draw(weights[None])])

    def _draw(self, weights: Tensor) -> Tensor:
        return torch.multinomial(weights, 1, generator=self.generator)[:, 0]


def _pick_in_proportion(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the place in `weights` [n, places] that each draw falls on, and how far into that place it falls."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = draws[:, None].clamp(0, 1 - 1e-12) * ends[:, -1:]
    places = torch.searchsorted(ends, points, right=True)
    return places[:, 0], 1 - ((ends.gather(1, places) - points) / weights.gather(1, places))[:, 0]


def _count_leading(flags: Tensor) -> int:
    """Count the true values before the first false one."""
    return int(flags.cumprod(0).sum())
