"""The target's side of one speculative request: it reads tokens, and can take the last ones back."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dflash_ddp.target.chunk_cache import cache_name
from dflash_ddp.target.taps import decoder_of, last_places, tapped

MOST_REREAD = 48  # Tokens. With a block of 16 a pass then fits one 64-token chunk of the delta rule.


class Verifier:
    """Keys and values are cut back after a rejection, but a hybrid's recurrent state cannot be.

    It returns to a copy made before the block, and the tokens that were accepted since are read again in front of the
    next block, which spares them a pass of their own.
    """

    cache: Any = None

    def __init__(self, model: Any, taps: Sequence[int], prompt: Tensor) -> None:
        self.model, self.decoder, self.taps = model, decoder_of(model), taps
        self._cache_name = cache_name(model)
        self.prompt_logits, self.prompt_features = self._forward(prompt, logits=1, features=len(prompt))
        self.recurrent = not self.cache.is_croppable or any(hasattr(each, "conv_states") for each in self.cache.layers)
        if not self.recurrent:
            self.cache.activate_past_recording()  # Sliding layers would drop keys that a rejection needs again.
        self.unread = prompt[:0]

    def read(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [tokens, vocabulary] and features [tokens, taps * hidden]. `take_back` must follow."""
        tokens = block
        if self.recurrent:
            if len(self.unread) > MOST_REREAD:
                self._forward(self.unread, logits=1, features=1)
                self.unread = block[:0]
            self.cache_before = copy.deepcopy(self.cache)
            tokens = self.unread = torch.cat([self.unread, block])
        return self._forward(tokens, logits=len(block), features=len(block))

    def take_back(self, tokens: int) -> None:
        if not self.recurrent:
            self.cache.crop(-tokens)
        elif tokens:
            self.cache, self.unread = self.cache_before, self.unread[:-tokens]
        else:
            self.unread = self.unread[:0]

    def _forward(self, tokens: Tensor, logits: int, features: int) -> tuple[Tensor, Tensor]:
        """`logits` and `features` say for how many of the last tokens each is wanted."""
        embedding = self.model.get_input_embeddings().weight
        out = embedding.new_empty(features, len(self.taps) * embedding.shape[1])
        kept = last_places(tokens, logits)
        with tapped(self.decoder, self.taps, out):
            output = self.model(tokens[None], **{self._cache_name: self.cache}, use_cache=True, logits_to_keep=kept)
        self.cache = getattr(output, self._cache_name)
        return output.logits[0, -logits:].float(), out
