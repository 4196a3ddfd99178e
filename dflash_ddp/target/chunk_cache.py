"""What transformers' own layers keep from one chunk of a long conversation to the next."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dflash_ddp.core.row import Row
from dflash_ddp.target.packed_forward import EachConversation, rope_follows_length


def cache_name(model: Any) -> str:
    """Of the argument and the output that hold its KV cache. Newer versions of transformers have renamed both."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class ChunkCache:
    def __init__(self, decoder: Any) -> None:
        self._decoder, self._cache = decoder, None
        self._argument = cache_name(decoder)

    @contextmanager
    def reading(self, row: Row) -> Iterator[dict[str, Any]]:
        """Yields the decoder's arguments for this row. Chunks must come in order."""
        from transformers import DynamicCache

        if row.whole is None:
            yield {"use_cache": False}
            return
        decoder, cache = self._decoder, self._cache if row.start else DynamicCache(config=self._decoder.config)
        self._cache = cache if row.goes_on else None
        if rope := decoder.rotary_emb if rope_follows_length(decoder.config) else None:
            decoder.rotary_emb = _ForLength(
                rope.inner if isinstance(rope, EachConversation) else rope, row.whole.tokens
            )
        try:
            yield {"use_cache": True, self._argument: cache}
        finally:
            if rope:
                decoder.rotary_emb = rope


class _ForLength(nn.Module):
    """Rotary angles that depend on the last position, as the whole conversation would get them."""

    def __init__(self, rope: nn.Module, tokens: int) -> None:
        super().__init__()
        self.rope, self.tokens = rope, tokens

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        with_last = torch.cat([position_ids, position_ids.new_full((1, 1), self.tokens - 1)], 1)
        return tuple(each[:, :-1] for each in self.rope(x, with_last))
