"""What DSpark adds to the model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.drafter.projection import small_linear
from dflash_ddp.drafter.spec import DrafterSpec


class MarkovHead(nn.Module):
    """A low-rank term on all logits, from the token before. Both matrices are [vocabulary, rank]."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = (
            small_linear(spec.vocab_size, spec.rank),
            small_linear(spec.vocab_size, spec.rank),
        )

    def code(self, previous: Tensor) -> Tensor:
        return F.embedding(previous, self.markov_w1.weight)


class ConfidenceHead(nn.Module):
    """The log-odds that a draft is accepted, by which an engine may shorten a block."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.proj = small_linear(1, spec.confidence_inputs, bias=True)

    def forward(self, hidden: Tensor, code: Tensor | None) -> Tensor:
        with_code = code is not None and self.proj.in_features > hidden.shape[-1]
        inputs = torch.cat([hidden, code], -1) if with_code else hidden  # type: ignore[list-item]
        return (inputs.float() * self.proj.weight[0]).sum(-1) + self.proj.bias
