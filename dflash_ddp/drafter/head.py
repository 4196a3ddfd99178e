"""Cross-entropy through the frozen head, a chunk of slots at a time, so that all logits never exist at once."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.vocabulary import soft_cap


def chunk_loss(
    hidden: Tensor, head: Tensor, label: Tensor, weight: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's cross-entropy, whether its likeliest token is the label, and d(sum of weight * loss) / d(hidden)."""
    logits = soft_cap(F.linear(hidden, head).float() * scale, cap)
    normaliser = logits.logsumexp(-1, keepdim=True)
    is_label = torch.arange(len(head), device=label.device) == label[:, None]
    slope = (logits - normaliser).exp() - is_label.float()
    if cap is not None:
        slope = slope * (1 - (logits / cap).square())
    gradient = (slope.to(head.dtype) @ head) * (weight * scale)[:, None]
    loss = (normaliser - logits.gather(1, label[:, None]))[:, 0]
    return loss, logits.argmax(-1) == label, gradient.to(hidden.dtype)


def chunk_slots(slots: int, device: torch.device) -> int:
    """Equal chunks, so that one shape compiles: large enough for a fast matmul, small beside the activations."""
    most = min(4096, max(512, math.ceil(slots / 8))) if device.type == "cuda" else 256
    return math.ceil(slots / math.ceil(slots / most))


def chunked_loss(
    one_chunk: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]],
    hidden: Tensor,
    label: Tensor,
    weight: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """`chunk_loss` of all slots. `one_chunk` takes hidden states, labels and weights."""
    slots = len(hidden)
    size = chunk_slots(slots, hidden.device)
    results = torch.empty_like(weight), torch.empty_like(label, dtype=torch.bool), torch.empty_like(hidden)
    for start in range(0, slots, size):
        end = min(start + size, slots)
        chunk = slice(end - size, end)  # A short last chunk reaches back, and so keeps the shape.
        # Copies, since compiled code specialises on where a view starts in its storage.
        parts = one_chunk(hidden[chunk].clone(), label[chunk].clone(), weight[chunk].clone())
        for result, part in zip(results, parts, strict=True):
            result[chunk] = part
    return results
