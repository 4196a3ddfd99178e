"""Plain PyTorch in place of the fast path's GPU kernels."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from dflash_ddp.target.kernels import Bounds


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


def delta_rule_from(state, inputs, bounds):
    """Run the recurrence token by token. Return the outputs, and the state at the end of the first conversation."""
    query, key, value, log_decay, step = inputs
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1)[..., None] for each in (query, key))
    empty = torch.zeros(*key.shape[1:3], value.shape[2])
    state = empty if state is None else state
    later_starts = bounds.starts.tolist()[1:]
    states = []
    tokens = zip(key, value, log_decay.exp()[..., None, None], step[..., None], strict=True)
    for t, (k, v, decay, step_size) in enumerate(tokens):
        if t in later_starts:
            state = empty
        state = state * decay
        change = step_size * (v - (k * state).sum(1))
        state = state + k * change[:, None]
        states.append(state)
    outputs = (query * torch.stack(states)).sum(2) * query.shape[2] ** -0.5
    first_end = later_starts[0] if later_starts else len(states)
    return outputs, states[first_end - 1]


def delta_rule(inputs, bounds):
    return delta_rule_from(None, inputs, bounds)[0]


def delta_rule_and_states(inputs, bounds):
    outputs, states = [], []
    for start, end in pairwise(bounds.starts.tolist()):
        alone = [each[start:end] for each in inputs]
        output, state = delta_rule_from(None, alone, Bounds.of([end - start], torch.device("cpu")))
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs), torch.stack(states)
