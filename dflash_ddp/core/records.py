"""The records that the target and the drafter share: a row, the layout of its features, and the vocabulary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor


@dataclass(frozen=True)
class Row:
    """Conversations laid end to end and padded to one length, so that the step compiles once. It lives on the CPU.

    A conversation that exceeds that length is a long row by itself. Both the target and the drafter take a long row in
    chunks, each of which is a row of the usual length.
    """

    token_ids: Tensor  # [row_tokens] int64, 0 on padding, and negative for an image (see images/marks.py)
    position: Tensor  # [row_tokens] int64, restarts at 0 in each conversation, and again where the padding starts
    trainable: Tensor  # [row_tokens] bool, true on the tokens that the target would generate
    lengths: tuple[int, ...]  # The conversations' lengths, in order. Padding fills the rest of the row.
    whole: "Row | None" = None  # For a chunk, the long row that it is part of.
    start: int = 0  # For a chunk, where it starts in the long row.

    @classmethod
    def pack(cls, conversations: Sequence[tuple[Any, Any]], row_tokens: int) -> "Row":
        """Make a row. Each conversation is a pair of token ids and loss mask, as lists or arrays."""
        lengths = tuple(len(ids) for ids, _ in conversations)
        padding = max(0, row_tokens - sum(lengths))
        token_ids = np.concatenate([*(ids for ids, _ in conversations), np.zeros(padding, np.int64)])
        trainable = np.concatenate([*(mask for _, mask in conversations), np.zeros(padding, bool)])
        position = np.concatenate([np.arange(length) for length in (*lengths, padding)])
        return cls(torch.tensor(token_ids).long(), torch.tensor(position), torch.tensor(trainable).bool(), lengths)

    @property
    def tokens(self) -> int:
        """The number of tokens that are not padding."""
        return sum(self.lengths)

    @property
    def goes_on(self) -> bool:
        """Whether another chunk follows this one."""
        return self.whole is not None and self.start + self.tokens < self.whole.tokens

    def chunk(self, number: int, row_tokens: int) -> "Row":
        """Return one chunk of a long row. A row that is not long is its own only chunk."""
        if len(self.token_ids) <= row_tokens:
            return self
        start = number * row_tokens
        span = slice(start, start + row_tokens)
        part = Row.pack([(self.token_ids[span].numpy(), self.trainable[span].numpy())], row_tokens)
        return replace(part, position=torch.arange(start, start + row_tokens), whole=self, start=start)

    def chunks(self, row_tokens: int) -> list["Row"]:
        count = math.ceil(len(self.token_ids) / row_tokens)
        return [self.chunk(number, row_tokens) for number in range(count)]


@dataclass(frozen=True)
class FeatureLayout:
    """The columns of a row's features, [tokens, width]: the tapped hidden states, and then perhaps the final one."""

    taps: tuple[int, ...]  # Tap i is the output of target layer i.
    final_layer: int | None  # The target's last layer, if its state after the final norm follows the taps.
    hidden_size: int
    dtype: torch.dtype

    @property
    def layers(self) -> list[int]:
        """The layers that the target reads out, in the order of the columns."""
        if self.final_layer is None:
            return list(self.taps)
        return [*self.taps, self.final_layer]

    @property
    def width(self) -> int:
        return len(self.layers) * self.hidden_size

    def final_state(self, features: Tensor) -> Tensor | None:
        """Return the [tokens, hidden] columns from which the head gives the target's own logits, if there are any."""
        if self.final_layer is None:
            return None
        return features[:, -self.hidden_size :]

    def buffer(self, tokens: int, device: torch.device) -> Tensor:
        return torch.zeros(tokens, self.width, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Vocabulary:
    """The target's embedding and head, which a drafter borrows. Both stay frozen, and no drafter saves them."""

    embedding: Tensor  # [vocabulary, hidden], before `embedding_scale`
    head: Tensor  # [vocabulary, hidden]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.embedding) * self.embedding_scale

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [..., hidden] to float32 logits, [..., vocabulary]."""
        return self.as_logits(F.linear(hidden, self.head))

    def logits_of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return the float32 logits of `tokens`, [..., count], alone. Compiled, this copies no rows of the head."""
        return self.as_logits((self.head[tokens].float() * hidden[..., None, :]).sum(-1))

    def as_logits(self, products: Tensor) -> Tensor:
        """Scale and cap products with the head's rows, in float32."""
        return soft_cap(products.float() * self.logit_scale, self.logit_cap)

    def checksum(self) -> str:
        """Hash a sample of both matrices. The sample is rounded to bf16, so the hash is the same on any device."""
        sample = torch.cat([each.detach()[::97] for each in (self.embedding, self.head)]).bfloat16()
        return xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).cpu().numpy().tobytes())


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)
