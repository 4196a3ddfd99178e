"""The blocks of a row: where they stand, what each slot must predict, and which keys each slot may attend to.

The keys are the row's context tokens, followed by the slots of all blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dflash_ddp.core.devices import to_device
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.spec import DrafterSpec

TILE = 128  # A block mask is a grid of tiles, each of this many queries and keys.
# flex_attention's kernels get these options on GPUs with 99 KB of shared memory, such as the RTX 4090 and the
# RTX PRO 6000. The options that inductor would choose may need more. These compile to at most 64 KB for both
# architectures, but have not been run on either.
SMALL_TILES = {
    "fwd_BLOCK_M": 128,
    "fwd_BLOCK_N": 64,
    "fwd_num_stages": 2,
    "fwd_num_warps": 8,
    "bwd_BLOCK_M1": 32,
    "bwd_BLOCK_N1": 64,
    "bwd_BLOCK_M2": 64,
    "bwd_BLOCK_N2": 32,
    "bwd_num_stages": 2,
    "bwd_num_warps": 4,
}


@dataclass(frozen=True)
class Blocks:
    """A fixed number of blocks, in rising order of their anchors. Spare blocks pad the end, and have no valid draft."""

    anchor: Tensor  # [blocks] int64: the anchor's index in the row, or for a chunk in its long row
    start: Tensor  # [blocks] int64: where the anchor's conversation starts; it equals `anchor` in a spare block
    label: Tensor  # [blocks, drafts] int64: draft k, counted from 1, predicts the token at anchor + k
    previous: Tensor  # [blocks, drafts] int64: the token before each label, of which the first is the anchor's
    teacher: Tensor  # [blocks, drafts] int64: that token's index, where the target's state predicts the label
    valid: Tensor  # [blocks, drafts] bool: whether the label is in the anchor's conversation, and is trained on

    @property
    def real(self) -> int:
        """How many of the blocks are not spare."""
        return int(self.valid.any(1).sum())

    def to(self, device: torch.device) -> "Blocks":
        return Blocks(**{name: to_device(tensor, device) for name, tensor in vars(self).items()})


def eligible_anchors(row: Row) -> Tensor:
    """The indices at which a token and the next one are in the same conversation, and are both trained on."""
    return (row.trainable[:-1] & row.trainable[1:] & (row.position[1:] > 0)).nonzero()[:, 0]


def own_anchors(row: Row, drafts: int) -> Tensor:
    """The eligible anchors that belong to this row or chunk.

    A block that reaches into the next chunk belongs to that chunk, since it needs that chunk's features.
    """
    if row.whole is None:
        return eligible_anchors(row)
    anchors = eligible_anchors(row.whole)
    end = row.start + row.tokens
    if row.goes_on:
        end -= drafts
    return anchors[(row.start - drafts <= anchors) & (anchors < end)]


def draw_anchors(eligible: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Up to `count` of the eligible anchors, drawn uniformly and then sorted."""
    chosen = random.choice(len(eligible), min(count, len(eligible)), replace=False)
    return eligible[torch.from_numpy(np.sort(chosen))]


def even_anchors(eligible: Tensor, count: int, phase: float) -> Tensor:
    """Up to `count` of the eligible anchors at equal distances, so that all tokens are trained on about equally often.

    `phase`, from 0 to 1, says how far into the first of those distances they begin.
    """
    if len(eligible) <= count:
        return eligible
    return eligible[(torch.arange(count) * len(eligible) + int(phase * len(eligible))) // count]


def place_blocks(row: Row, anchors: Tensor, count: int, spec: DrafterSpec) -> Blocks:
    """A block at each of the sorted `anchors`, and spare blocks up to `count`."""
    row = row.whole or row
    # Spare blocks repeat the last anchor, so that they widen no tile of the block mask.
    last_anchor = int(anchors[-1]) if len(anchors) else 0
    anchor = F.pad(anchors, (0, count - len(anchors)), value=last_anchor)
    real = torch.arange(count) < len(anchors)
    ahead = torch.arange(spec.drafts + 1)
    index = (anchor[:, None] + ahead).clamp(max=len(row.token_ids) - 1)
    same_conversation = row.position[index] == row.position[anchor, None] + ahead
    trainable = real[:, None] & same_conversation & row.trainable[index]
    token_ids = row.token_ids[index].clamp_min(0)  # A block may run on into an image, where no draft is valid.
    return Blocks(
        anchor=anchor,
        start=torch.where(real, anchor - row.position[anchor], anchor),
        label=token_ids[:, 1:].contiguous(),
        previous=token_ids[:, :-1].contiguous(),
        teacher=index[:, :-1].contiguous(),
        valid=spec.rules.valid_drafts(trainable[:, 1:]).contiguous(),
    )


class Mask(NamedTuple):
    """One layer's attention mask."""

    visible: BlockMask | Tensor  # In a BlockMask, a slot is one query for each of the heads that share their keys.
    tiles: Any = None  # the options of flex_attention's kernels
    gap: int = 0  # This many unseen keys follow the context, so that the slots start a tile and no tile is ragged.


class Spans(NamedTuple):
    """The two runs of keys, [from, to), that each query sees. As the rule is data, all layers share one graph."""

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
    """A mask for each layer. `anchor` and `start` are [blocks], and say where each block and its conversation begin.

    `held` says, by window, how many of the context's last keys a layer holds. Without it, a layer holds them all.
    """

    def mask_for(window: int | None) -> Mask:
        context_keys = held[window] if held else context_tokens
        first_held = context_tokens - context_keys
        places = (anchor - first_held, start - first_held) if first_held else (anchor, start)
        gap = -context_keys % TILE if sparse else 0
        spans = visible_spans(*places, context_keys + gap, block_size, window, spec.is_causal(window))
        keys = context_keys + gap + len(anchor) * block_size
        if not sparse:
            return Mask(dense_mask(spans, keys))
        for_each_head = Spans(*(ends.repeat_interleave(spec.heads // spec.kv_heads) for ends in spans))
        return Mask(block_mask(for_each_head, keys), kernel_tiles(anchor.device), gap)

    masks = {window: mask_for(window) for window in set(spec.windows)}
    return [masks[window] for window in spec.windows]


def visible_spans(
    anchor: Tensor, start: Tensor, context_tokens: int, block_size: int, window: int | None, causal: bool
) -> Spans:
    """A slot sees the keys that are less than `window` positions away. If `causal`, it sees no later slot."""
    query = torch.arange(len(anchor) * block_size, device=anchor.device)
    block = query // block_size
    slot = query % block_size

    context_from = start[block]
    context_to = anchor[block]  # The anchor is left out: when decoding, the target has not read that token yet.
    if window is not None:
        context_from = (context_to + slot - window + 1).clamp(context_from, context_to)

    reach = block_size if window is None else window
    first_slot = (slot - reach + 1).clamp(min=0)
    last_slot = slot if causal else (slot + reach - 1).clamp(max=block_size - 1)
    block_start = context_tokens + block * block_size
    block_from = block_start + first_slot
    block_to = block_start + last_slot + 1
    return Spans(context_from.int(), context_to.int(), block_from.int(), block_to.int())


def dense_mask(spans: Spans, keys: int) -> Tensor:
    """The mask as a [queries, keys] bool tensor."""
    device = spans.block_to.device
    query = torch.arange(len(spans.block_to), device=device)
    return spans.may_attend(query[:, None], torch.arange(keys, device=device))


def block_mask(spans: Spans, keys: int) -> BlockMask:
    """The mask for flex_attention. Its tiles come from the spans' ends, so the rule is never evaluated on all pairs."""
    queries = len(spans.block_to)
    device = spans.block_to.device
    # This is [query tiles, TILE]. A ragged last tile repeats its last query.
    tiled = torch.arange(queries + -queries % TILE, device=device).clamp(max=queries - 1).view(-1, TILE)
    least, most = (Spans(*ends) for ends in torch.stack(spans)[:, tiled].aminmax(dim=-1, keepdim=True))
    first_key = torch.arange(0, keys, TILE, device=device)
    last_key = first_key + (TILE - 1)
    full = (most.context_from <= first_key) & (last_key < least.context_to)
    touches_context = (least.context_from <= last_key) & (first_key < most.context_to)
    touches_block = (least.block_from <= last_key) & (first_key < most.block_to)
    partial = (touches_context & ~full) | touches_block
    # The backward pass needs the tiles listed by key too. BlockMask.from_kv_blocks would keep the GPU waiting for that.
    return BlockMask(
        (queries, keys),
        *_tile_lists(partial),
        *_tile_lists(full),
        *_tile_lists(partial.T),
        *_tile_lists(full.T),
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=lambda batch, head, query, key: spans.may_attend(query, key),
    )


def _tile_lists(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a boolean grid: how many tiles are set, and all column numbers with the set ones first."""
    grid = tiles.contiguous()[None, None].view(torch.uint8)
    return grid.sum(-1, dtype=torch.int32), grid.argsort(dim=-1, descending=True, stable=True).int()


def kernel_tiles(device: torch.device) -> dict[str, int] | None:
    """The options that flex_attention's kernels need on this device. None lets inductor choose."""
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    return None if gpu.shared_memory_per_block_optin > 128 * 1024 else SMALL_TILES
