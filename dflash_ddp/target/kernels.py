"""The fast path's GPU kernels: softmax and linear attention, each within a conversation, and the experts' matmul.

fla and Triton are imported only when their kernels are called, so this module imports without them.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.devices import to_device
from dflash_ddp.core.fp8 import Scaled
from dflash_ddp.core.torch_internals import causal_flash_attention


class Bounds(NamedTuple):
    """The boundaries of the conversations in a row."""

    starts: Tensor  # [conversations + 1] int32 on the GPU: where each conversation starts, and then the row's length
    starts_on_host: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Bounds":
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(to_device(starts, device), starts, max(lengths))


class Routes(NamedTuple):
    """Which tokens each expert serves.

    A pair is a token and one of its chosen experts. A token's pairs have consecutive numbers, in the order of choice.
    """

    pairs: Tensor  # [pairs]: their numbers, sorted by expert
    starts: Tensor  # [experts + 1] int32: where each expert's pairs start in `pairs`, and then the number of pairs


def attention(inputs: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """Run causal attention. The inputs are queries, keys and values, each [tokens, its heads, head size].

    There may be more keys than queries. The extra keys come from the first conversation's earlier chunks.
    """
    query, key, value = inputs
    cached = len(key) - len(query)
    key_starts = bounds.starts
    if cached:
        key_starts = bounds.starts + cached * bounds.starts.sign()  # Every boundary moves but the first, which is 0.
    return causal_flash_attention(query, key, value, bounds.starts, key_starts, bounds.longest, bounds.longest + cached)


def delta_rule(
    inputs: Sequence[Tensor], bounds: Bounds, first_state: Tensor | None = None, keep_states: bool = False
) -> tuple[Tensor, Any]:
    """Run the gated delta rule. Return its output, and with `keep_states` each conversation's last state.

    The inputs are queries and keys of unit length, values, log decays and step sizes, each [tokens, its heads, ...].
    A state is [heads, key size, value size]. The first conversation goes on from `first_state`, if that is given.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    states = None
    if first_state is not None:
        other_conversations = len(bounds.starts) - 2
        states = torch.cat([first_state[None], first_state.new_zeros(other_conversations, *first_state.shape)])
    output, states = chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=states,
        output_final_state=keep_states,
        cu_seqlens=bounds.starts,
        cu_seqlens_cpu=bounds.starts_on_host,
    )
    return output[0], states


def routes(chosen: Tensor, experts: int) -> Routes:
    """Sort `chosen`, [tokens, active experts], by expert. The host never learns the counts, so it does not wait."""
    sorted_experts, pairs = chosen.flatten().short().sort()
    edges = torch.arange(experts + 1, dtype=torch.int16, device=chosen.device)
    return Routes(pairs, torch.searchsorted(sorted_experts, edges, out_int32=True))


def grouped_matmul(x: Tensor | Scaled, weights: Tensor | Scaled, routes: Routes, gated: bool) -> Tensor:
    """Multiply each pair's input by its expert's matrix, giving [pairs, outputs].

    `x` has one vector for each token, or one for each pair. With `gated`, the two halves of a matrix are a gate and an
    up projection, and the result is their SwiGLU.
    """
    from dflash_ddp.target.grouped_kernel import multiply

    return multiply(x, weights, routes.pairs, routes.starts, gated)
