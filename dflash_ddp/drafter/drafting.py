"""A drafter at work on one request."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from dflash_ddp.drafter.mask import layer_masks
from dflash_ddp.drafter.model import Drafter, Layer, rotary_table
from dflash_ddp.vocabulary import Vocabulary


class Drafting:
    """Keeps the context's keys and values between rounds. Those of a block are never kept."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary) -> None:
        self.drafter, self.vocabulary = drafter, drafter.spec.as_drafted(vocabulary)
        self.left_out: Tensor | float = 0.0
        if drafter.own_head:
            head, self.left_out = (each.to(vocabulary.head) for each in drafter.own_head)
            self.vocabulary = replace(self.vocabulary, head=head)
        self.layers = cast(list[Layer], list(drafter.layers))
        nothing = vocabulary.head.new_empty(0, drafter.spec.kv_heads, drafter.spec.head_size)
        self.context = [(nothing, nothing) for _ in self.layers]

    @torch.no_grad()
    def propose(
        self, new_features: Tensor, anchor: Tensor, count: int, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The `count` tokens after `anchor`, and the logits [count, vocabulary] that `pick` chose them from.

        `new_features` are those of the tokens read since the last round.
        """
        hidden = self._hidden(new_features, anchor, count + (not self.drafter.spec.from_anchor))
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

    def _hidden(self, new_features: Tensor, anchor: Tensor, slots: int) -> Tensor:
        spec, known = self.drafter.spec, len(self.context[0][0])
        tokens = known + len(new_features)
        positions = torch.arange(known, tokens + slots, device=new_features.device)
        new_table, table = rotary_table(positions, spec).split([len(new_features), slots], 1)
        at = positions[-slots, None]
        masks = layer_masks(spec, at, torch.zeros_like(at), tokens, slots, sparse=False)
        new_context = self.drafter.context(new_features)
        hidden = self.vocabulary.embed(self.drafter.block_tokens(anchor.view(1), slots))
        for i, (layer, mask) in enumerate(zip(self.layers, masks, strict=True)):
            (keys, values), (key, value) = self.context[i], layer.self_attn.keys_values(new_context, new_table)
            self.context[i] = torch.cat([keys, key]), torch.cat([values, value])
            hidden = layer(hidden, table, self.context[i], mask)
        return self.drafter.drafts(hidden)[0]
