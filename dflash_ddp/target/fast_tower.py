"""Faster parts for Qwen's vision tower. They need no compiling, so images of any size may come.

transformers rotates the queries and keys in many float32 passes, asks the GPU for the images' lengths in every layer,
and embeds patches by a slow convolution. The self-check compares our result with that of the unchanged tower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@contextmanager
def with_faster_parts(tower: Any, patches: list[int]) -> Iterator[None]:
    """Inside this block, the tower takes images that have these numbers of patches."""
    convolution = tower.patch_embed.proj  # Its kernel is one whole patch.
    forwards = {block.attn: partial(_attend, block.attn, patches) for block in tower.blocks}
    forwards[tower.patch_embed] = partial(F.linear, weight=convolution.weight.flatten(1), bias=convolution.bias)
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _attend(
    module: Any, patches: list[int], hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> Tensor:
    projected = module.qkv(hidden).view(len(hidden), 3, module.num_heads, -1)
    query, key = _rotated(projected[:, :2], *position_embeddings).unbind(1)
    by_image = (each.transpose(0, 1)[None].split(patches, 2) for each in (query, key, projected[:, 2]))
    mixed = [F.scaled_dot_product_attention(*each)[0].transpose(0, 1) for each in zip(*by_image, strict=True)]
    return module.proj(torch.cat(mixed).flatten(1))


def _rotated(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`vectors` is [patches, 2, heads, size], and the others are [patches, size]."""
    cos, sin = (each.to(vectors.dtype)[:, None, None].chunk(2, -1)[0] for each in (cos, sin))
    rotated = torch.empty_like(vectors, memory_format=torch.contiguous_format)
    (first, second), (new_first, new_second) = vectors.chunk(2, -1), rotated.chunk(2, -1)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-1)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin)
    return rotated
