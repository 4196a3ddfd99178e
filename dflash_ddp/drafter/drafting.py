"""A drafter at work on one request, as in speculative decoding."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.blocks import Mask
from dflash_ddp.drafter.model import Drafter, DrafterInput, Layer


class Drafting:
    """Proposes a block of drafts in each round. `vocabulary` is the target's embedding and head."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary) -> None:
        self.drafter = drafter
        self.cache = KVCache()
        self.vocabulary = drafter.spec.as_drafted(vocabulary)
        if drafter.own_head is not None:
            self.vocabulary = replace(self.vocabulary, head=_with_own_rows(vocabulary.head, drafter.own_head))
        if drafter.own_embedding is not None:
            embedding = _with_own_rows(vocabulary.embedding, drafter.own_embedding)
            self.vocabulary = replace(self.vocabulary, embedding=embedding)
        self._logit_bias: Tensor | float = 0.0
        if drafter.left_out is not None:
            self._logit_bias = torch.where(drafter.left_out, -torch.inf, 0.0).to(vocabulary.head.device)

    @torch.no_grad()
    def propose(
        self, new_features: Tensor, anchor: Tensor, count: int, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the `count` tokens after `anchor`, and the logits [count, vocabulary] that `pick` chose them from.

        `new_features` are those of the tokens that the target has read since the last round.
        """
        spec = self.drafter.spec
        cached = self.cache.tokens
        position = torch.arange(cached, cached + len(new_features) + 1, device=anchor.device)
        given = DrafterInput(
            features=new_features,
            position=position[:-1],
            anchor_token=anchor.view(1),
            anchor=position[-1:],
            start=position.new_zeros(1),
            slots=count if spec.from_anchor else count + 1,
            cached=cached,
        )
        hidden = self.drafter(given, self.vocabulary, self.cache)[0]
        logits = self.logits(hidden)
        tokens = spec.rules.choose_tokens(self.drafter, logits, hidden, anchor, pick)
        return tokens, logits

    def logits(self, hidden: Tensor) -> Tensor:
        """Turns [slots, hidden] into [slots, vocabulary]. A token that the drafter cannot draft gets -inf."""
        return self.vocabulary.logits(hidden) + self._logit_bias

    def conditioned(self, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        """The logits that each slot drafts from, once the token before it is known."""
        return self.drafter.spec.rules.condition(self.drafter, logits, hidden, previous)


def _with_own_rows(table: Tensor, own: Tensor) -> Tensor:
    """The target's table, with its first rows replaced by the drafter's own. A mere copy of them is not kept."""
    own = own.to(table)
    if own.equal(table[: len(own)]):
        return table
    return torch.cat([own, table[len(own) :]])


class KVCache:
    """The model's `Stages` for decoding. They keep the context's keys and values between rounds, but not a block's."""

    sparse = False

    def __init__(self) -> None:
        self.tokens = 0
        self._kept: dict[Layer, tuple[Tensor, Tensor]] = {}

    def context(self, drafter: Drafter, features: Tensor) -> Tensor:
        self.tokens += len(features)
        return drafter.context(features)

    def layer(
        self, layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor:
        keys, values = layer.self_attn.keys_values(context, context_table)
        if layer in self._kept:
            kept_keys, kept_values = self._kept[layer]
            keys = torch.cat([kept_keys, keys])
            values = torch.cat([kept_values, values])
        self._kept[layer] = keys, values
        return layer(slots, table, (keys, values), mask)

    def drafts(self, drafter: Drafter, slots: Tensor) -> Tensor:
        return drafter.drafts(slots)
