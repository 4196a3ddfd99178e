"""The part of the target that a drafter borrows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    """The target's embedding and head. Both stay frozen, and neither is saved with a drafter."""

    embedding: Tensor  # [vocabulary, hidden], the raw rows
    head: Tensor  # [vocabulary, hidden]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.embedding) * self.embedding_scale

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., hidden] to float32 [..., vocabulary]."""
        return self.as_logits(F.linear(hidden, self.head))

    def logits_of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Of `tokens` [..., count] alone, in float32. Compiled, their rows of the head are never gathered."""
        return self.as_logits((self.head[tokens].float() * hidden[..., None, :]).sum(-1))

    def as_logits(self, products: Tensor) -> Tensor:
        """Products with the head's rows, scaled and capped in float32."""
        return soft_cap(products.float() * self.logit_scale, self.logit_cap)

    def checksum(self) -> str:
        """Of a sample of both matrices. Rounded to bf16, it is the same on any device."""
        sample = torch.cat([each.detach()[::97] for each in (self.embedding, self.head)]).bfloat16()
        return xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).cpu().numpy().tobytes())


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)
