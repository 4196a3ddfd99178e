"""The record that passes from the corpus to both roles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Row:
    """Conversations laid end to end and padded to one length, so that the step compiles once. Lives on the CPU."""

    token_ids: Tensor  # [row_tokens] int64, 0 on padding
    position: Tensor  # [row_tokens] int64, restarts at 0 in each conversation, and again where the padding starts
    trainable: Tensor  # [row_tokens] bool, true on what the target would generate
    lengths: tuple[int, ...]  # of the conversations, in order; padding fills the rest

    @property
    def tokens(self) -> int:
        """Tokens that are not padding."""
        return sum(self.lengths)

    @classmethod
    def pack(cls, conversations: Sequence[tuple[Any, Any]], row_tokens: int) -> "Row":
        """Each conversation is its token ids and its loss mask, as lists or arrays."""
        lengths = tuple(len(ids) for ids, _ in conversations)
        padding = row_tokens - sum(lengths)
        token_ids = np.concatenate([*(ids for ids, _ in conversations), np.zeros(padding, np.int64)])
        trainable = np.concatenate([*(mask for _, mask in conversations), np.zeros(padding, bool)])
        position = np.concatenate([np.arange(length) for length in (*lengths, padding)])
        return cls(torch.tensor(token_ids).long(), torch.tensor(position), torch.tensor(trainable).bool(), lengths)
