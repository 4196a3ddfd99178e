"""A drafter at work on one request."""

from typing import cast

import torch
from torch import Tensor

from dflash_ddp.drafter.mask import dense_mask, visible_spans
from dflash_ddp.drafter.model import Drafter, Layer, rotary_table
from dflash_ddp.vocabulary import Vocabulary


class Drafting:
    """Keeps the context's keys and values between rounds. Those of a block are never kept."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary) -> None:
        self.drafter, self.vocabulary = drafter, vocabulary
        self.layers = cast(list[Layer], list(drafter.layers))
        nothing = vocabulary.head.new_empty(0, drafter.spec.kv_heads, drafter.spec.head_size)
        self.context = [(nothing, nothing) for _ in self.layers]

    @torch.no_grad()
    def logits(self, new_features: Tensor, anchor: Tensor, slots: int) -> Tensor:
        """Add the features of the tokens read since the last round, and draft the `slots - 1` tokens after `anchor`."""
        spec, known = self.drafter.spec, len(self.context[0][0])
        tokens = known + len(new_features)
        positions = torch.arange(known, tokens + slots, device=new_features.device)
        new_table, table = rotary_table(positions, spec).split([len(new_features), slots], 1)
        at = positions[-slots, None]
        masks = {
            window: dense_mask(visible_spans(at, torch.zeros_like(at), tokens, slots, window), tokens + slots)
            for window in set(spec.windows)
        }
        new_context = self.drafter.context(new_features)
        hidden = self.vocabulary.embed(self.drafter.block_tokens(anchor.view(1), slots))
        for i, (layer, window) in enumerate(zip(self.layers, spec.windows, strict=True)):
            (keys, values), (key, value) = self.context[i], layer.self_attn.keys_values(new_context, new_table)
            self.context[i] = torch.cat([keys, key]), torch.cat([values, value])
            hidden = layer(hidden, table, self.context[i], masks[window])
        return self.vocabulary.logits(self.drafter.drafts(hidden, slots))
