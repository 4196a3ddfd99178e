"""The record that passes from the corpus to both roles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Row:
    """Conversations laid end to end and padded to one length, so that the step compiles once. Lives on the CPU.

    A conversation that is longer than that is a long row by itself. Both roles take it in chunks of the usual length.
    """

    token_ids: Tensor  # [row_tokens] int64, 0 on padding
    position: Tensor  # [row_tokens] int64, restarts at 0 in each conversation, and again where the padding starts
    trainable: Tensor  # [row_tokens] bool, true on what the target would generate
    lengths: tuple[int, ...]  # of the conversations, in order; padding fills the rest
    whole: "Row | None" = None  # of a chunk: its long row
    start: int = 0  # and where it starts there

    @property
    def tokens(self) -> int:
        """Tokens that are not padding."""
        return sum(self.lengths)

    @property
    def goes_on(self) -> bool:
        """Whether another chunk follows."""
        return self.whole is not None and self.start + self.tokens < self.whole.tokens

    def chunk(self, number: int, row_tokens: int) -> "Row":
        """A row that is not long is its own only chunk."""
        if len(self.token_ids) <= row_tokens:
            return self
        start = number * row_tokens
        span = slice(start, start + row_tokens)
        part = Row.pack([(self.token_ids[span].numpy(), self.trainable[span].numpy())], row_tokens)
        return replace(part, position=torch.arange(start, start + row_tokens), whole=self, start=start)

    def chunks(self, row_tokens: int) -> list["Row"]:
        return [self.chunk(number, row_tokens) for number in range(-(-len(self.token_ids) // row_tokens))]

    @classmethod
    def pack(cls, conversations: Sequence[tuple[Any, Any]], row_tokens: int) -> "Row":
        """Each conversation is its token ids and its loss mask, as lists or arrays."""
        lengths = tuple(len(ids) for ids, _ in conversations)
        padding = max(0, row_tokens - sum(lengths))
        token_ids = np.concatenate([*(ids for ids, _ in conversations), np.zeros(padding, np.int64)])
        trainable = np.concatenate([*(mask for _, mask in conversations), np.zeros(padding, bool)])
        position = np.concatenate([np.arange(length) for length in (*lengths, padding)])
        return cls(torch.tensor(token_ids).long(), torch.tensor(position), torch.tensor(trainable).bool(), lengths)
