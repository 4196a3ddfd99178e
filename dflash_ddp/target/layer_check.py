"""The self-check of each layer alone, on a short conversation and a long one in the same row.

Rounding adds up over the layers, so the features of a deep tap can be held only loosely. Here each layer is given the
reference model's own input instead, and one tight bound holds at any depth.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.pretrained import active_experts
from dflash_ddp.core.row import Row
from dflash_ddp.target.taps import any_length_attention, watched

MOST_TOKENS, MOST_BYTES = 8192, 4 * 2**30  # of the conversation, and of its states on the host
RUN, SHORT = 256, 64  # tokens that are judged together, and those of the short conversation
LOOP_TOKENS, LOOP_DISTINCT = 16, 4  # So many tokens are a loop if no more than so many of them differ.
STREAM_SHARE = 0.1  # Adding to the residual stream rounds it, however little is added.


def layer_tolerance(dtype: torch.dtype, in_fp8: bool) -> float:
    return 0.3 if in_fp8 else 1e-3 if dtype == torch.float32 else 0.06


def _without_loops(token_ids: np.ndarray, vocabulary: int) -> np.ndarray:
    """Random tokens replace the loops. If a repeated token's experts are nearly tied, all its copies flip together."""
    varied, draw = np.array(token_ids, np.int64), np.random.default_rng(0)
    for start in range(0, len(varied), LOOP_TOKENS):
        part = varied[start : start + LOOP_TOKENS]
        if len(np.unique(part)) <= LOOP_DISTINCT:
            part[:] = draw.integers(vocabulary, size=len(part))
    return varied


class LongReading:
    """What the reference `decoder` makes of a conversation and of its start, after each of its first `layers`."""

    @torch.no_grad()
    def __init__(self, decoder: Any, layers: int, token_ids: np.ndarray, room: int | None) -> None:
        config, embedding = decoder.config, decoder.get_input_embeddings().weight
        most = MOST_TOKENS // (2 if config._attn_implementation == "eager" else 1)  # That makes all scores at once.
        most = min(most, MOST_BYTES // (layers * embedding[0].nbytes), room or most)
        self.mixture, self._layers = bool(active_experts(config)), layers
        if self.mixture:
            token_ids = _without_loops(token_ids[:most], len(embedding))
        short = token_ids[: min(SHORT, most // 2)]
        both = short, token_ids[: most - len(short)]
        self.row = Row.pack([(ids, np.ones(len(ids), bool)) for ids in both], sum(map(len, both)))
        self._states: list[Tensor] = []  # of the short one after each layer, then of the long one
        with any_length_attention(), watched(decoder, self._keep):
            for ids in self.row.token_ids.to(embedding.device).split(self.row.lengths):
                decoder(ids[None], use_cache=False)

    def errors(self, read: Callable[[Row, Callable[[int, Tensor], None]], None]) -> list[float]:
        """For each layer, in its worst run of tokens, as a share of what it adds to the residual stream."""
        errors: list[list[Tensor]] = [[] for _ in range(self._layers)]
        before = torch.zeros(())

        def compare(layer: int, ours: Tensor) -> None:
            """`ours` is of the row's next tokens, however many."""
            nonlocal before
            done = sum(map(len, errors[layer]))
            theirs = torch.cat(self._states[layer :: self._layers])[done : done + len(ours)].to(ours.device)
            added = theirs.float() - (before if layer else 0)
            size = added.norm(dim=1) + STREAM_SHARE * theirs.float().norm(dim=1)
            errors[layer].append(((ours.float() - theirs).norm(dim=1) / size.clamp_min(1e-12)).cpu())
            before = theirs
            ours.copy_(theirs)

        read(self.row, compare)
        return [self._worst_run(torch.cat(parts)) for parts in errors]

    def _worst_run(self, errors: Tensor) -> float:
        """A token whose experts are nearly tied may get another one, so fewer of a mixture's tokens must agree.

        That would let a wrong expert pass, which is why there is `mixture_check`.
        """
        runs = [run for part in errors.split(self.row.lengths) for run in part.tensor_split(-(-len(part) // RUN))]
        return float(torch.stack([run.quantile(0.25 if self.mixture else 0.5) for run in runs]).max())

    def _keep(self, layer: int, state: Tensor) -> None:
        if layer < self._layers:
            self._states.append(state.to("cpu", copy=True))
