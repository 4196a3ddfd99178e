"""Logits are the step's largest tensor. Taken in small groups, one reading gives the softmax and the best tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 128  # tokens; most vocabularies are multiples of it


class Grouped(NamedTuple):
    logits: Tensor  # [slots, vocabulary]
    groups: Tensor  # [slots, groups, GROUP]: the same, filled up with -inf
    peaks: Tensor  # [slots, groups]

    @staticmethod
    def of(logits: Tensor) -> "Grouped":
        spare = -logits.shape[1] % GROUP
        groups = (F.pad(logits, (0, spare), value=-torch.inf) if spare else logits).unflatten(1, (-1, GROUP))
        return Grouped(logits, groups, groups.amax(-1))

    def log_softmax(self) -> Tensor:
        sums = (self.groups - self.peaks[..., None]).exp().sum(-1)
        return self.logits - (self.peaks + sums.log()).logsumexp(-1, keepdim=True)

    def likeliest(self, count: int) -> Tensor:
        """[slots, count]. They lie in the `count` groups with the highest peaks, so only those are searched."""

        def best(scores: Tensor) -> Tensor:
            return scores.argmax(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1])).indices

        tokens = (best(self.peaks)[..., None] * GROUP + torch.arange(GROUP, device=self.peaks.device)).flatten(1)
        return tokens.gather(1, best(self.groups.flatten(1).gather(1, tokens)))
