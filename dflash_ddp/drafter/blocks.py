"""Where a row's blocks stand, and what each slot must predict."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.row import Row


@dataclass(frozen=True)
class Blocks:
    """A fixed number of blocks, in rising order of their anchors. Spare ones come last and weigh 0."""

    anchor: Tensor  # [blocks] int64, the anchor's index in the row
    start: Tensor  # [blocks] int64, where its conversation starts; equal to `anchor` in a spare block
    anchor_token: Tensor  # [blocks] int64
    label: Tensor  # [blocks, block_size - 1] int64: slot k predicts the token at anchor + k
    valid: Tensor  # [blocks, block_size - 1] bool: that token is in the same conversation, and trained on


def draw_anchors(row: Row, count: int, random: np.random.Generator) -> Tensor:
    """Up to `count` sorted row indices, uniformly from those where it and the next token are both trained on."""
    eligible = (row.trainable[:-1] & row.trainable[1:] & (row.position[1:] > 0)).nonzero()[:, 0]
    chosen = random.choice(len(eligible), min(count, len(eligible)), replace=False)
    return eligible[torch.from_numpy(np.sort(chosen))]


def place_blocks(row: Row, anchors: Tensor, count: int, block_size: int) -> Blocks:
    # Spare blocks repeat the last anchor, so that they widen no tile of the block mask.
    anchor = F.pad(anchors, (0, count - len(anchors)), value=int(anchors[-1]) if len(anchors) else 0)
    real = torch.arange(count) < len(anchors)
    slot = torch.arange(1, block_size)
    index = (anchor[:, None] + slot).clamp(max=len(row.token_ids) - 1)
    same_conversation = row.position[index] == row.position[anchor, None] + slot
    return Blocks(
        anchor=anchor,
        start=anchor - row.position[anchor] * real,
        anchor_token=row.token_ids[anchor],
        label=row.token_ids[index],
        valid=real[:, None] & same_conversation & row.trainable[index],
    )


def slot_weights(block_size: int, gamma: float | None) -> Tensor:
    """[block_size - 1]. An early slot matters most, since a miss there wastes all later ones."""
    if gamma is None:  # The paper's 4, 5 and 7 at block sizes 8, 10 and 16, joined by lines.
        gamma = min(block_size / 2, 5 + (block_size - 10) / 3)
    return torch.exp(-torch.arange(block_size - 1) / gamma)
