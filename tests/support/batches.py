"""Driving one of our own engine's batches."""

from collections import deque

import numpy as np
import torch

from dflash_ddp.generation.batches import Request

STOPS = range(30, 40)


def answer_all(batch, requests):
    """In the order in which they ended."""
    waiting, ended = deque(requests), []
    while len(ended) < len(requests):
        ended += batch.advance(waiting)
    return ended


def requests_of(sizes):
    draw = np.random.default_rng(0)
    return [Request(draw.integers(4, 260, prompt).tolist(), most) for prompt, most in sizes]


@torch.no_grad()
def shortfalls(model, requests):
    """By how much each token's logit is below the best. All zero means that a plain greedy loop says the same."""
    gaps = []
    for request in requests:
        *before, last = request.answer
        assert not set(before) & set(STOPS) and len(before) < request.most
        assert last in STOPS or len(request.answer) == request.most
        tokens = torch.tensor(request.prompt + request.answer, device=model.device)
        logits = model(tokens[None, :-1], use_cache=False).logits[0, len(request.prompt) - 1 :].float()
        gaps.append(logits.amax(1) - logits.gather(1, tokens[len(request.prompt) :, None])[:, 0])
    return torch.cat(gaps)


@torch.no_grad()
def mean_shortfall(model, requests):
    """Of the answers' logits below the best, as a share of what tokens drawn at random would fall short by."""
    ours, at_random = 0, 0
    for request in requests:
        tokens = torch.tensor(request.prompt + request.answer, device=model.device)
        logits = model(tokens[None, :-1], use_cache=False).logits[0, len(request.prompt) - 1 :].float()
        gaps = logits.amax(1, keepdim=True) - logits
        ours += gaps.gather(1, tokens[len(request.prompt) :, None]).sum()
        at_random += gaps.mean(1).sum()
    return float(ours / at_random)
