"""Who may attend to whom. Keys are the row's context tokens, followed by the slots of all blocks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

TILE = 128


class Spans(NamedTuple):
    """Each query sees two runs of keys, [from, to). Stating the rule as data lets all layers share one graph."""

    context_from: Tensor  # [queries] int32, and so are the others
    context_to: Tensor
    block_from: Tensor
    block_to: Tensor

    def may_attend(self, query: Tensor, key: Tensor) -> Tensor:
        in_context = (self.context_from[query] <= key) & (key < self.context_to[query])
        in_block = (self.block_from[query] <= key) & (key < self.block_to[query])
        return in_context | in_block


def visible_spans(anchor: Tensor, start: Tensor, context_tokens: int, block_size: int, window: int | None) -> Spans:
    """A full layer sees its whole block; a sliding one is causal there, and sees `window` positions in all."""
    query = torch.arange(len(anchor) * block_size, device=anchor.device)
    block, slot = query // block_size, query % block_size
    # The context ends before the anchor: when decoding, the target has not read that token yet.
    context_from, context_to = start[block], anchor[block]
    block_from = context_tokens + block * block_size
    block_to = block_from + block_size
    if window is not None:
        context_from = (context_to + slot - window + 1).clamp(context_from, context_to)
        block_from, block_to = block_from + (slot - window + 1).clamp(min=0), block_from + slot + 1
    return Spans(context_from.int(), context_to.int(), block_from.int(), block_to.int())


def dense_mask(spans: Spans, keys: int) -> Tensor:
    """[queries, keys] bool."""
    device = spans.block_to.device
    return spans.may_attend(
        torch.arange(len(spans.block_to), device=device)[:, None], torch.arange(keys, device=device)
    )


def block_mask(spans: Spans, keys: int) -> BlockMask:
    """The tiles come from the spans' ends, so the rule is never evaluated on all pairs."""
    queries, device = len(spans.block_to), spans.block_to.device
    # [query tiles, TILE]; a ragged last tile repeats its last query.
    tiled = torch.arange(queries + -queries % TILE, device=device).clamp(max=queries - 1).view(-1, TILE)
    first_key = torch.arange(0, keys, TILE, device=device)

    def touched(begin: Tensor, end: Tensor) -> Tensor:
        return (begin[tiled].amin(1, True) < first_key + TILE) & (first_key < end[tiled].amax(1, True))

    def covered(begin: Tensor, end: Tensor) -> Tensor:
        return (begin[tiled].amax(1, True) <= first_key) & (first_key + TILE <= end[tiled].amin(1, True))

    full = covered(spans.context_from, spans.context_to)
    partial = (touched(spans.context_from, spans.context_to) | touched(spans.block_from, spans.block_to)) & ~full
    return BlockMask.from_kv_blocks(
        *_listed(partial),
        *_listed(full),
        BLOCK_SIZE=TILE,
        mask_mod=lambda batch, head, query, key: spans.may_attend(query, key),
        seq_lengths=(queries, keys),
    )


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a boolean grid, how many tiles are set, and their columns first."""
    grid = tiles.int()[None, None]
    return grid.sum(-1).int(), grid.argsort(dim=-1, descending=True, stable=True).int()
