"""train.initialization=target: first weights that are copied from the target, or scaled to suit it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import cast

import torch
from torch import Tensor

from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.model import Attention, Drafter, Layer
from dflash_ddp.drafter.projection import STD, Projection

VALUE_CORRELATION = 0.7  # how much each head's output matrix starts like the transpose of its value matrix
_CHUNK_ROWS = 8192  # The LM head is cast to float32 this many rows at a time.
_GATE = "mlp.gate_proj.weight"
_UP = "mlp.up_proj.weight"
_DOWN = "mlp.down_proj.weight"

# It takes a target layer's index and names within a layer, and returns those of the matrices that the layer has.
ReadLayer = Callable[[int, Collection[str]], dict[str, Tensor]]


@torch.no_grad()
def start_from_target(drafter: Drafter, vocabulary: Vocabulary, feature_rms: Tensor, read_layer: ReadLayer) -> int:
    """Sets a new drafter's weights, and returns how many of the target's matrices fitted its layers.

    `feature_rms` is the root mean square of each column of the features.
    """
    spec = drafter.spec
    cast(Tensor, drafter.feature_scale).copy_(1 / feature_rms[: spec.feature_size])

    # The context starts as the sum of the taps, plus a random mix of half that size.
    drafter.fc.weight.mul_(0.5)
    by_tap = drafter.fc.weight.unflatten(1, (-1, spec.hidden_size))
    by_tap.diagonal(dim1=0, dim2=2).add_(STD * spec.hidden_size**0.5)

    # With this final norm, a random hidden state gives logits whose standard deviation is 1.
    mean, covariance = _mean_and_covariance(vocabulary.head)
    drafter.norm.weight.fill_(1 / (spec.as_drafted(vocabulary).logit_scale * covariance.trace().sqrt()))
    spec.rules.start_heads(drafter, partial(_principal_components, vocabulary.head, mean, covariance))

    copied = _copy_layers(drafter, read_layer)
    for layer in drafter.layers:
        _pass_values_on(cast(Layer, layer).self_attn, spec.heads // spec.kv_heads)
    return copied


@torch.no_grad()
def even_out_features(drafter: Drafter) -> None:
    """Moves the sizes of the columns of a trained `fc` into the features' scale. The drafter computes the same.

    An export has that scale folded in, so the columns that read the target's largest channels are tiny. The optimizer
    moves every weight about equally far, and would soon swamp them.
    """
    if drafter.feature_scale is None:
        return
    matrices = [each.weight for each in drafter.layers.modules() if isinstance(each, Projection)]
    usual = torch.stack([matrix.square().mean().sqrt() for matrix in matrices]).median()
    columns = drafter.fc.weight.square().mean(0).sqrt()
    drafter.feature_scale.copy_(torch.where(columns > 0, columns / usual, 1))
    drafter.fc.weight.div_(drafter.feature_scale)


def _mean_and_covariance(head: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of the LM head's rows, in float32."""
    mean = head.mean(0, dtype=torch.float32)
    covariance = torch.zeros(len(mean), len(mean), device=head.device)
    for rows in head.split(_CHUNK_ROWS):
        covariance.addmm_((rows - mean).T, rows - mean, alpha=1 / len(head))
    return mean, covariance


def _principal_components(head: Tensor, mean: Tensor, covariance: Tensor, count: int) -> Tensor:
    """The LM head's leading components, [vocabulary, count], each of unit variance. A narrow head repeats them."""
    variances, directions = torch.linalg.eigh(covariance)
    leading = -1 - torch.arange(count, device=head.device) % len(mean)
    whitening = directions[:, leading] / variances[leading].clamp_min(1e-6 * variances[-1]).sqrt()
    return torch.cat([(rows - mean) @ whitening for rows in head.split(_CHUNK_ROWS)])


def _copy_layers(drafter: Drafter, read_layer: ReadLayer) -> int:
    """Copies the matrices that fit from evenly spaced target layers, which end with the last, and counts them.

    Each copy is scaled to the size of a new matrix.
    """
    copied = 0
    for number, layer in enumerate(drafter.layers, 1):
        depth = max(0, round(number * drafter.spec.target_layers / len(drafter.layers)) - 1)
        ours = {f"{name}.weight": each.weight for name, each in layer.named_modules() if isinstance(each, Projection)}
        for name, matrix in _with_narrower_mlp(read_layer(depth, ours), drafter.spec.mlp_size).items():
            weight = ours[name]
            if matrix.shape == weight.shape:
                weight.copy_(matrix)
                weight.mul_(STD / weight.std().clamp_min(1e-12))
                copied += 1
    return copied


def _with_narrower_mlp(matrices: dict[str, Tensor], size: int) -> dict[str, Tensor]:
    """Cuts an MLP that is wider than `size` down to the neurons with the largest weights in and out."""
    if not {_GATE, _UP, _DOWN} <= matrices.keys() or len(matrices[_UP]) <= size:
        return matrices
    strength = matrices[_UP].float().norm(dim=1) * matrices[_DOWN].float().norm(dim=0)
    kept = strength.topk(size).indices
    return matrices | {_GATE: matrices[_GATE][kept], _UP: matrices[_UP][kept], _DOWN: matrices[_DOWN][:, kept]}


def _pass_values_on(attention: Attention, heads_in_group: int) -> None:
    """Makes each head add a part of what it attends to, unchanged. A drafter copies much, and is slow to learn how."""
    values = attention.v_proj.weight.unflatten(0, (-1, attention.head_size))
    by_head = values.repeat_interleave(heads_in_group, 0).flatten(0, 1)
    attention.o_proj.weight.mul_((1 - VALUE_CORRELATION**2) ** 0.5)
    attention.o_proj.weight.add_(by_head.T, alpha=VALUE_CORRELATION)
