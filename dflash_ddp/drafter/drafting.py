"""A drafter at work on one request."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.drafter.mask import Mask
from dflash_ddp.drafter.model import Drafter, DrafterInput, Layer


class _KVCache:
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


class Drafting:
    def __init__(self, drafter: Drafter, vocabulary: Vocabulary) -> None:
        self.drafter, self.vocabulary = drafter, drafter.spec.as_drafted(vocabulary)
        self.left_out: Tensor | float = 0.0
        if drafter.own_head:
            head, self.left_out = (each.to(vocabulary.head) for each in drafter.own_head)
            self.vocabulary = replace(self.vocabulary, head=head)
        self.cache = _KVCache()

    @torch.no_grad()
    def propose(
        self, new_features: Tensor, anchor: Tensor, count: int, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The `count` tokens after `anchor`, and the logits [count, vocabulary] that `pick` chose them from.

        `new_features` are those of the tokens read since the last round.
        """
        cached, slots = self.cache.tokens, count + (not self.drafter.spec.from_anchor)
        position = torch.arange(
            cached, cached + len(new_features) + 1, device=anchor.device
        )  # The anchor's comes last.
        at = position[-1:]
        given = DrafterInput(new_features, position[:-1], anchor.view(1), at, torch.zeros_like(at), slots, cached)
        hidden = self.drafter(given, self.vocabulary, self.cache)[0]
        logits = self.vocabulary.logits(hidden) + self.left_out
        selector, markov = self.drafter.candidate_selector, self.drafter.markov_head
        if not (selector or markov):
            return pick(logits), logits
        tokens = [anchor]
        for slot in range(count):  # From left to right, each given the one before.
            if markov:
                logits[slot] += markov.markov_w2(markov.code(tokens[-1]))
            if selector:
                best, candidates = logits[slot].topk(self.drafter.spec.candidates)
                logits[slot] = -torch.inf
                logits[slot, candidates] = best + selector(hidden[slot], *selector.codes(tokens[-1], candidates))
            tokens.append(pick(logits[slot, None])[0])
        return torch.stack(tokens[1:]), logits
