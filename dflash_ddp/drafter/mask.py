"""Who may attend to whom. Keys are the row's context tokens, followed by the slots of all blocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dflash_ddp.drafter.spec import DrafterSpec

TILE = 128
# The kernels' own tiles on GPUs with 99 KB of shared memory (RTX 4090, RTX PRO 6000). Inductor's choice may need more.
SMALL_TILES = {
    **{"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_stages": 2, "fwd_num_warps": 8},
    **{"bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 32},
    **{"bwd_num_stages": 2, "bwd_num_warps": 4},
}


class Mask(NamedTuple):
    visible: BlockMask | Tensor  # In a BlockMask, a slot is one query for each of the heads that share their keys.
    tiles: Any = None  # options for flex_attention's kernels
    gap: int = 0  # unseen keys between context and slots, so that the slots start a tile and no tile is ragged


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


def layer_masks(
    spec: DrafterSpec,
    anchor: Tensor,
    start: Tensor,
    context_tokens: int,
    block_size: int,
    sparse: bool,
    held: Mapping[int | None, int] | None = None,
) -> list[Mask]:
    """One for each layer. `anchor` and `start` are [blocks]: where each block and its conversation begin.

    `held` says, by window, how many keys a layer has for the context. They end where that ends.
    """
    masks = {}
    for window in set(spec.windows):
        context_keys = held[window] if held else context_tokens
        gap, first = -context_keys % TILE if sparse else 0, context_tokens - context_keys
        places = (anchor - first, start - first) if first else (anchor, start)
        spans = visible_spans(*places, context_keys + gap, block_size, window, spec.is_causal(window))
        keys = context_keys + gap + len(anchor) * block_size
        if sparse:
            for_each_head = Spans(*(each.repeat_interleave(spec.heads // spec.kv_heads) for each in spans))
            masks[window] = Mask(block_mask(for_each_head, keys), tiles(anchor.device), gap)
        else:
            masks[window] = Mask(dense_mask(spans, keys))
    return [masks[window] for window in spec.windows]


def tiles(device: torch.device) -> dict[str, int] | None:
    gpu: Any = torch.cuda.get_device_properties(device)
    return None if gpu.shared_memory_per_block_optin > 128 * 1024 else SMALL_TILES


def visible_spans(
    anchor: Tensor, start: Tensor, context_tokens: int, block_size: int, window: int | None, causal: bool
) -> Spans:
    """A slot sees keys less than `window` positions away, and if `causal` no later slot of its block."""
    query = torch.arange(len(anchor) * block_size, device=anchor.device)
    block, slot = query // block_size, query % block_size
    # The context ends before the anchor: when decoding, the target has not read that token yet.
    context_from, context_to = start[block], anchor[block]
    reach = block_size if window is None else window
    first, last = (slot - reach + 1).clamp(min=0), slot if causal else (slot + reach - 1).clamp(max=block_size - 1)
    if window is not None:
        context_from = (context_to + slot - window + 1).clamp(context_from, context_to)
    own_block = context_tokens + block * block_size
    return Spans(context_from.int(), context_to.int(), (own_block + first).int(), (own_block + last + 1).int())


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
    least, most = (Spans(*each) for each in torch.stack(spans)[:, tiled].aminmax(dim=-1, keepdim=True))
    first = torch.arange(0, keys, TILE, device=device)  # of each tile's keys
    last = first + (TILE - 1)
    full = (most.context_from <= first) & (last < least.context_to)
    in_context = (least.context_from <= last) & (first < most.context_to)
    partial = (in_context & ~full) | ((least.block_from <= last) & (first < most.block_to))
    # Listed by key as well, for the backward pass. BlockMask.from_kv_blocks would keep the GPU waiting for that.
    return BlockMask(
        (queries, keys),
        *_listed(partial),
        *_listed(full),
        *_listed(partial.T),
        *_listed(full.T),
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=lambda batch, head, query, key: spans.may_attend(query, key),
    )


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a boolean grid, how many tiles are set, and their columns first."""
    grid = tiles.contiguous()[None, None].view(torch.uint8)
    return grid.sum(-1, dtype=torch.int32), grid.argsort(dim=-1, descending=True, stable=True).int()
