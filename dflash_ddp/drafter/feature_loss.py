"""train.feature_loss: each layer also predicts the target's hidden states at the positions that it drafts.

A token tells the drafter a few bits, and a hidden state thousands of numbers, so small data goes much further. A
layer's prediction is a linear readout of its output. The readouts are trained and saved, but never exported.
"""

import torch
from torch import Tensor

from dflash_ddp.core.ops import rms_norm
from dflash_ddp.drafter.projection import Projection, project
from dflash_ddp.drafter.spec import DrafterSpec

SHALLOWEST = 2 / 9  # The layers share out the taps from this far along them.
_EPS = 1e-6


def predicted_columns(spec: DrafterSpec) -> list[slice]:
    """For each layer, its tap among the features. A deeper layer has a deeper tap, and the last layer the last."""
    layers, last_tap = len(spec.windows), len(spec.target_layer_ids) - 1
    taps = (round(last_tap * (SHALLOWEST + (1 - SHALLOWEST) * (layer + 1) / layers)) for layer in range(layers))
    return [slice(tap * spec.hidden_size, (tap + 1) * spec.hidden_size) for tap in taps]


def for_every_slot(by_draft: Tensor, spec: DrafterSpec) -> Tensor:
    """[blocks, drafts] to [blocks, slots]. An anchor's slot that drafts nothing has the same task as the next slot."""
    return by_draft if spec.from_anchor else torch.cat([by_draft[:, :1], by_draft], 1)


def feature_loss(readout: Projection, output: Tensor, states: Tensor, scale: Tensor | float, weight: Tensor) -> Tensor:
    """The weighted sum of the slots' mean squared errors. `output` and `states` are [blocks, slots, hidden].

    `scale` evens out the states' channels. Each state then has unit size, so that no huge one takes over the loss.
    """
    (predicted,) = project(rms_norm(output, 1.0, _EPS).flatten(0, 1), [readout])
    goal = rms_norm(states.float() * scale, 1.0, _EPS)
    return ((predicted.view_as(goal) - goal).square().mean(-1) * weight).sum()
