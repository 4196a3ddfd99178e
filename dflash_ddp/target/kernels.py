"""The fast path's GPU kernels: softmax and linear attention, each within a conversation, and the experts' matmul."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_ddp.core.fp8 import Scaled


class Bounds(NamedTuple):
    starts: Tensor  # [conversations + 1] int32 on the GPU: where each starts, then the row's length
    starts_on_host: Tensor
    longest: int


class Routes(NamedTuple):
    """A pair is a token and one of its experts. Its number is the token's times the active experts, plus its place."""

    pairs: Tensor  # [pairs], sorted by expert
    starts: Tensor  # [experts + 1] int32: where each expert's start in that, then their number


def attention(inputs: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """Causal attention of queries, keys and values, each [tokens, its heads, head size].

    There may be more keys than queries: those of the first conversation's earlier chunks.
    """
    cached = len(inputs[1]) - len(inputs[0])
    key_starts = bounds.starts + cached * bounds.starts.sign() if cached else bounds.starts
    # The operator behind torch's varlen_attn, whose own arguments differ between the versions that we support.
    flash = torch.ops.aten._flash_attention_forward
    return flash(*inputs, bounds.starts, key_starts, bounds.longest, bounds.longest + cached, 0.0, True, False)[0]


def delta_rule(inputs: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """Of unit queries and keys, values, log decay and step size, each [tokens, its heads, ...]."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    batched = (each[None] for each in inputs)
    return chunk_gated_delta_rule(*batched, cu_seqlens=bounds.starts, cu_seqlens_cpu=bounds.starts_on_host)[0][0]


def delta_rule_from(state: Tensor, inputs: Sequence[Tensor], bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The same, where the first conversation goes on from `state`, [heads, key size, value size]; and its new state."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    states = torch.cat([state[None], state.new_zeros(len(bounds.starts) - 2, *state.shape)])
    output, states = chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=bounds.starts,
        cu_seqlens_cpu=bounds.starts_on_host,
    )
    return output[0], states[0].clone()


def routes(chosen: Tensor, experts: int) -> Routes:
    """`chosen` is [tokens, active experts]. The host never learns the counts, so it does not wait."""
    ordered, pairs = chosen.flatten().short().sort()
    edges = torch.arange(experts + 1, dtype=torch.int16, device=chosen.device)
    return Routes(pairs, torch.searchsorted(ordered, edges, out_int32=True))


def grouped_matmul(x: Tensor | Scaled, weights: Tensor | Scaled, routes: Routes, gated: bool) -> Tensor:
    """[pairs, outputs]: each pair's input times its expert's matrix. `x` has a row for each token, or for each pair.

    `gated` takes the matrix's halves for a gate and an up projection, and gives their SwiGLU.
    """
    from dflash_ddp.target.grouped_kernel import multiply

    return multiply(x, weights, *routes, gated)
