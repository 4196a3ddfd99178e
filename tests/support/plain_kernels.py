"""Plain PyTorch in place of the fast path's GPU kernels."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def attention(inputs, bounds):
    query, key, value = (each.transpose(0, 1) for each in inputs)
    cached = key.shape[1] - query.shape[1]
    outputs = []
    for start, end in pairwise(bounds.starts.tolist()):
        seen = slice(start + cached if start else 0, end + cached)  # Cached keys belong to the first conversation.
        visible = torch.arange(seen.start, seen.stop) <= torch.arange(start, end)[:, None] + cached
        outputs.append(
            F.scaled_dot_product_attention(query[:, start:end], key[:, seen], value[:, seen], visible, enable_gqa=True)
        )
    return torch.cat(outputs, 1).transpose(0, 1)


def delta_rule(inputs, bounds, first_state=None, keep_states=False):
    """Run the recurrence token by token."""
    query, key, value, log_decay, step = inputs
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1)[..., None] for each in (query, key))
    empty = torch.zeros(*key.shape[1:3], value.shape[2])
    state = empty if first_state is None else first_state
    ends = bounds.starts.tolist()[1:]
    states = []
    tokens = zip(key, value, log_decay.exp()[..., None, None], step[..., None], strict=True)
    for t, (k, v, decay, step_size) in enumerate(tokens):
        if t in ends:
            state = empty
        state = state * decay
        change = step_size * (v - (k * state).sum(1))
        state = state + k * change[:, None]
        states.append(state)
    outputs = (query * torch.stack(states)).sum(2) * query.shape[2] ** -0.5
    return outputs, torch.stack([states[end - 1] for end in ends]) if keep_states else None
