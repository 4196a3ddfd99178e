"""The self-check of each layer alone, on one long conversation.

Rounding adds up over the layers, so the features of a deep tap can be held only loosely. Here each layer is given the
reference model's own input instead, and one tight bound holds at any depth.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.pretrained import active_experts
from dflash_ddp.core.row import Row
from dflash_ddp.target.taps import any_length_attention, hidden_of

MOST_TOKENS, MOST_BYTES = 8192, 4 * 2**30  # of the conversation, and of its states on the host
RUN = 256  # tokens that are judged together
STREAM_SHARE = 0.1  # Adding to the residual stream rounds it, however little is added.


def layer_tolerance(dtype: torch.dtype, in_fp8: bool) -> float:
    return 0.3 if in_fp8 else 1e-3 if dtype == torch.float32 else 0.06


class LongReading:
    """What the reference `decoder` makes of a conversation, after each of its first `layers`."""

    @torch.no_grad()
    def __init__(self, decoder: Any, layers: int, token_ids: np.ndarray) -> None:
        config, embedding = decoder.config, decoder.get_input_embeddings().weight
        most = MOST_TOKENS // (2 if config._attn_implementation == "eager" else 1)  # That makes all scores at once.
        token_ids = token_ids[: min(most, MOST_BYTES // (layers * embedding[0].nbytes))]
        self.row = Row.pack([(token_ids, np.ones(len(token_ids), bool))], len(token_ids))
        # A token whose experts are nearly tied may get another one, so fewer of a mixture's tokens must agree.
        self._agreeing = 0.25 if active_experts(config) else 0.5
        self._states: list[Tensor] = []
        with ExitStack() as hooks, any_length_attention():
            for layer in decoder.layers[:layers]:
                hooks.enter_context(layer.register_forward_hook(self._keep))
            decoder(self.row.token_ids[None].to(embedding.device), use_cache=False)

    def errors(self, read: Callable[[Row, Callable[[int, Tensor], None]], None]) -> list[float]:
        """For each layer, in its worst run of tokens, as a share of what it adds to the residual stream."""
        found, before = [], torch.zeros(())

        def compare(layer: int, ours: Tensor) -> None:
            nonlocal before
            theirs = self._states[layer].to(ours.device).float()
            size = (theirs - before).norm(dim=1) + STREAM_SHARE * theirs.norm(dim=1)
            errors = ((ours - theirs).norm(dim=1) / size.clamp_min(1e-12)).cpu()
            runs = errors.tensor_split(-(-len(errors) // RUN))
            found.append(float(torch.stack([run.quantile(self._agreeing) for run in runs]).max()))
            before = theirs
            ours.copy_(theirs)

        read(self.row, compare)
        return found

    def _keep(self, _layer: Any, _inputs: Any, output: Any) -> None:
        self._states.append(hidden_of(output).to("cpu", copy=True))
