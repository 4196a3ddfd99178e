"""Where a row's blocks stand, and what each slot must predict."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.core.devices import to_device
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.spec import DrafterSpec


@dataclass(frozen=True)
class Blocks:
    """A fixed number of blocks, in rising order of their anchors. Spare ones come last and weigh 0."""

    anchor: Tensor  # [blocks] int64, the anchor's index in the row; for a chunk, in its long row
    start: Tensor  # [blocks] int64, where its conversation starts; equal to `anchor` in a spare block
    label: Tensor  # [blocks, drafts] int64: draft k, from 1, predicts the token at anchor + k
    previous: Tensor  # [blocks, drafts] int64: the token before each label, so first of all the anchor's
    teacher: Tensor  # [blocks, drafts] int64: where that token is; the target's state there predicts the label
    valid: Tensor  # [blocks, drafts] bool: the label is in the same conversation, and trained on

    @property
    def real(self) -> int:
        """How many are not spare."""
        return int(self.valid.any(1).sum())

    def to(self, device: torch.device) -> "Blocks":
        return Blocks(**{name: to_device(tensor, device) for name, tensor in vars(self).items()})


def eligible_anchors(row: Row) -> Tensor:
    """The row's indices where that token and the next are both trained on."""
    return (row.trainable[:-1] & row.trainable[1:] & (row.position[1:] > 0)).nonzero()[:, 0]


def own_anchors(row: Row, drafts: int) -> Tensor:
    """The eligible ones. A block that reaches into the next chunk is that chunk's, since it needs its features."""
    if row.whole is None:
        return eligible_anchors(row)
    anchors = eligible_anchors(row.whole)
    end = row.start + row.tokens - drafts * row.goes_on
    return anchors[(row.start - drafts <= anchors) & (anchors < end)]


def draw_anchors(eligible: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Up to `count` of them, drawn uniformly and then sorted."""
    chosen = random.choice(len(eligible), min(count, len(eligible)), replace=False)
    return eligible[torch.from_numpy(np.sort(chosen))]


def even_anchors(eligible: Tensor, count: int, phase: float) -> Tensor:
    """Up to `count` of them at equal distances, so that all tokens are trained on about equally often.

    `phase`, from 0 to 1, is how far into the first of those distances they begin.
    """
    if len(eligible) <= count:
        return eligible
    return eligible[(torch.arange(count) * len(eligible) + int(phase * len(eligible))) // count]


def place_blocks(row: Row, anchors: Tensor, count: int, spec: DrafterSpec) -> Blocks:
    row = row.whole or row
    # Spare blocks repeat the last anchor, so that they widen no tile of the block mask.
    anchor = F.pad(anchors, (0, count - len(anchors)), value=int(anchors[-1]) if len(anchors) else 0)
    real = torch.arange(count) < len(anchors)
    ahead = torch.arange(spec.drafts + 1)
    index = (anchor[:, None] + ahead).clamp(max=len(row.token_ids) - 1)
    same_conversation = row.position[index] == row.position[anchor, None] + ahead
    valid = (real[:, None] & same_conversation & row.trainable[index])[:, 1:]
    return Blocks(
        anchor=anchor,
        start=anchor - row.position[anchor] * real,
        label=row.token_ids[index[:, 1:]],
        previous=row.token_ids[index[:, :-1]],
        teacher=index[:, :-1].contiguous(),
        valid=valid.cumprod(1).bool() if spec.kind == "dspark" else valid.contiguous(),
    )
