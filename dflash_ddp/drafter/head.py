"""The loss through the frozen head, a chunk of blocks at a time, so that all logits never exist at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_ddp import fp8
from dflash_ddp.drafter.logits import Grouped
from dflash_ddp.drafter.losses import dpace_weights, objective
from dflash_ddp.vocabulary import Vocabulary, soft_cap

Slots = dict[str, Tensor]  # each [blocks, drafts, ...]


@dataclass(frozen=True)
class Head:
    teacher: Vocabulary
    student: Vocabulary  # the same matrix, with the scale and cap that engines apply to this kind of drafter
    loss: str
    decay: Tensor  # [drafts], each slot's weight
    candidates: int  # how many of the likeliest tokens to report
    with_overlap: bool = False  # whether to report each slot's chance of being accepted
    in_fp8: tuple[fp8.Scaled, fp8.Scaled] | None = None  # the matrix and its transpose


def score_chunk(head: Head, slots: Slots, markov: Tensor | None) -> tuple[Slots, Tensor | None]:
    """Loss and gradient in one pass.

    `slots` holds `hidden`, `label` and `valid`; for distillation the target's last state, `teacher`; and for DSpark
    `code`, the input of the matrix `markov`. The result holds each slot's `loss`, `weight` and `likeliest` tokens,
    and under `hidden` and `code` the gradients of the weighted sum. That of `markov` comes beside it.
    """
    flat, frozen = {name: each.flatten(0, 1) for name, each in slots.items()}, head.student
    hidden, dtype = flat["hidden"], frozen.head.dtype
    raw = hidden @ frozen.head.T if head.in_fp8 is None else fp8.matmul(fp8.cast(hidden), head.in_fp8[0], dtype)
    logits = soft_cap(raw.float() * frozen.logit_scale, frozen.logit_cap)
    if markov is not None:
        logits = logits + flat["code"] @ markov.T
    ours = Grouped.of(logits)
    log_p = Grouped.of(head.teacher.logits(flat["teacher"])).log_softmax() if "teacher" in flat else None
    loss, slope, overlap = objective(head.loss, ours.log_softmax(), log_p, flat["label"])

    valid = slots["valid"]
    weight = (dpace_weights(loss.view_as(valid), valid) if head.loss == "dpace" else valid * head.decay).view(-1, 1)
    result = {"loss": loss[:, 0], "weight": weight[:, 0], "likeliest": ours.likeliest(head.candidates)}
    if frozen.logit_cap is not None:
        slope = slope * (1 - (logits / frozen.logit_cap).square())
    if head.in_fp8 is not None:
        # A difference of two distributions needs no pass to find its scale; TV's slope can be tiny throughout.
        scaled = fp8.cast_within_one(slope) if head.loss in ("ce", "dpace", "kl") else fp8.cast(slope, by_row=True)
        pulled = fp8.matmul(scaled, head.in_fp8[1], dtype, fast=False)
    else:
        pulled = slope.to(dtype) @ frozen.head
    result["hidden"], of_markov = (pulled * weight * frozen.logit_scale).to(dtype), None
    if markov is not None:
        result["code"] = ((slope.to(dtype) @ markov) * weight).to(dtype)
        of_markov = slope.to(dtype).T @ (flat["code"] * weight).to(dtype)
    if overlap is not None and head.with_overlap:
        result["overlap"] = overlap[:, 0]
    return {name: each.unflatten(0, valid.shape) for name, each in result.items()}, of_markov


def chunk_blocks(blocks: int, drafts: int, vocab_size: int, device: torch.device) -> int:
    """Equal chunks, so that one shape compiles: large enough for a fast matmul, and small beside the card."""
    slots = 256
    if device.type == "cuda":
        fitting = torch.cuda.get_device_properties(device).total_memory // (80 * vocab_size)
        slots = min(4096, fitting, max(512, math.ceil(blocks / 8) * drafts))
    return math.ceil(blocks / math.ceil(blocks / max(1, slots // drafts)))


def in_chunks(score: Callable[[Slots], Slots], slots: Slots, size: int, real_blocks: int) -> Slots:
    """`score` of all blocks. Chunks past the real ones carry no loss: they are skipped, and get zeros."""
    blocks, results = len(slots["valid"]), {}
    for start in range(0, max(1, real_blocks), size):
        # Gathered rather than sliced: a short last chunk keeps the shape, and compiled code sees no view.
        index = torch.arange(start, start + size, device=slots["valid"].device)
        chunk = {name: each[index.clamp(max=blocks - 1)] for name, each in slots.items()}
        chunk["valid"] &= index[:, None] < blocks
        for name, part in score(chunk).items():
            if name not in results:
                results[name] = part.new_zeros(blocks, *part.shape[1:])
            results[name][start : start + size] = part[: blocks - start]
    return results
