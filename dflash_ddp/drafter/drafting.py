"""A drafter at work on one request."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.logits import Grouped
from dflash_ddp.drafter.mask import Mask
from dflash_ddp.drafter.model import Drafter, DrafterInput, Layer


class KVCache:
    """Stages that keep the context's keys and values between rounds. Those of a block are never kept."""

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
        if kept := self._kept.get(layer):
            keys, values = torch.cat([kept[0], keys]), torch.cat([kept[1], values])
        self._kept[layer] = keys, values
        return layer(slots, table, (keys, values), mask)

    def drafts(self, drafter: Drafter, slots: Tensor) -> Tensor:
        return drafter.drafts(slots)


def _in_place_of(table: Tensor, own: Tensor) -> Tensor:
    """The target's table, with the drafter's own rows first. Most are copies of the target's, and are not kept."""
    own = own.to(table)
    return table if own.equal(table[: len(own)]) else torch.cat([own, table[len(own) :]])


class Drafting:
    def __init__(self, drafter: Drafter, vocabulary: Vocabulary) -> None:
        self.drafter, self.vocabulary = drafter, drafter.spec.as_drafted(vocabulary)
        self.left_out: Tensor | float = 0.0
        if drafter.left_out is not None:
            self.left_out = torch.where(drafter.left_out, -torch.inf, 0.0).to(vocabulary.head.device)
        if drafter.own_head is not None:
            self.vocabulary = replace(self.vocabulary, head=_in_place_of(vocabulary.head, drafter.own_head))
        if drafter.own_embedding is not None:
            embedding = _in_place_of(vocabulary.embedding, drafter.own_embedding)
            self.vocabulary = replace(self.vocabulary, embedding=embedding)
        self.cache = KVCache()

    @torch.no_grad()
    def propose(
        self, new_features: Tensor, anchor: Tensor, count: int, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The `count` tokens after `anchor`, and the logits [count, vocabulary] that `pick` chose them from.

        `new_features` are those of the tokens read since the last round.
        """
        cached, slots = self.cache.tokens, count + (not self.drafter.spec.from_anchor)
        position = torch.arange(cached, cached + len(new_features) + 1, device=anchor.device)
        at = position[-1:]  # the anchor's
        given = DrafterInput(new_features, position[:-1], anchor.view(1), at, torch.zeros_like(at), slots, cached)
        hidden = self.drafter(given, self.vocabulary, self.cache)[0]
        logits = self.logits(hidden)
        if not (self.drafter.candidate_selector or self.drafter.markov_head):
            return pick(logits), logits
        tokens = [anchor.view(1)]
        for slot in (slice(at, at + 1) for at in range(count)):  # From left to right, each given the one before.
            logits[slot] = self.conditioned(logits[slot], hidden[slot], tokens[-1])
            tokens.append(pick(logits[slot]))
        return torch.cat(tokens[1:]), logits

    def logits(self, hidden: Tensor) -> Tensor:
        """[slots, hidden] to [slots, vocabulary]."""
        return self.vocabulary.logits(hidden) + self.left_out

    def conditioned(self, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        """Those logits, once the token before each slot is known."""
        if markov := self.drafter.markov_head:
            return logits + markov.markov_w2(markov.code(previous))
        if selector := self.drafter.candidate_selector:
            candidates = Grouped.of(logits).top_k(self.drafter.spec.candidates)
            scores = logits.gather(1, candidates) + selector(hidden, *selector.codes(previous, candidates))
            return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)
        return logits
