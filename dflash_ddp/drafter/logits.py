"""Logits are the step's largest tensor. Taken in small groups, one reading gives the softmax and the best tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 128  # tokens; most vocabularies are multiples of it


class Grouped(NamedTuple):
    logits: Tensor  # [slots, vocabulary]
    # Flat, since the compiler would pad the rows of [slots, groups] and then choose a kernel three times as slow.
    groups: Tensor  # [slots * groups, GROUP]: the same, each slot's filled up with -inf
    peaks: Tensor  # [slots * groups]

    @staticmethod
    def of(logits: Tensor) -> "Grouped":
        spare = -logits.shape[1] % GROUP
        groups = (F.pad(logits, (0, spare), value=-torch.inf) if spare else logits).reshape(-1, GROUP)
        return Grouped(logits, groups, groups.amax(-1))

    def log_softmax(self) -> Tensor:
        sums = (self.groups - self.peaks[:, None]).exp().sum(-1)
        return self.logits - self._by_slot(self.peaks + sums.log()).logsumexp(-1, keepdim=True)

    def top_k(self, count: int) -> Tensor:
        """[slots, count]. They lie in the `count` groups with the highest peaks, so only those are searched."""

        def best(scores: Tensor) -> Tensor:
            return scores.argmax(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1])).indices

        starts = best(self._by_slot(self.peaks)) * GROUP
        tokens = (starts[..., None] + torch.arange(GROUP, device=starts.device)).flatten(1)
        return tokens.gather(1, best(self._by_slot(self.groups).gather(1, tokens)))

    def _by_slot(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.logits), -1)
