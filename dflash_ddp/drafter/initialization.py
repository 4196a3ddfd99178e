"""train.initialization=target: first weights that are taken from the target, and sized for it."""

from collections.abc import Callable, Collection
from typing import cast

import torch
from torch import Tensor

from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.model import Attention, Drafter, Layer
from dflash_ddp.drafter.projection import STD, Projection

CODE_STD = 0.3  # of the selector's tables
PASSING_ON = 0.7  # the correlation of each head's output matrix with its values' matrix, transposed
_CHUNK = 8192  # rows of the head in float32 at a time
_GATE, _UP, _DOWN = (f"mlp.{name}_proj.weight" for name in ("gate", "up", "down"))

# From a target layer's index, and names within a layer, to those matrices that it has.
ReadLayer = Callable[[int, Collection[str]], dict[str, Tensor]]


@torch.no_grad()
def start_from_target(drafter: Drafter, vocabulary: Vocabulary, feature_rms: Tensor, read_layer: ReadLayer) -> int:
    """`feature_rms` has each column of the features. Returns how many of the target's matrices fitted the layers."""
    spec, head = drafter.spec, vocabulary.head
    cast(Tensor, drafter.feature_scale).copy_(1 / feature_rms[: spec.feature_size])
    # The context starts as the sum of the taps, beside a random mix of half that size.
    by_tap = drafter.fc.weight.mul_(0.5).unflatten(1, (-1, spec.hidden_size))
    by_tap.diagonal(dim1=0, dim2=2).add_(STD * spec.hidden_size**0.5)

    mean = head.mean(0, dtype=torch.float32)
    covariance = torch.zeros(len(mean), len(mean), device=head.device)
    for rows in head.split(_CHUNK):
        covariance.addmm_((rows - mean).T, rows - mean, alpha=1 / len(head))
    # A random state then gives logits with a spread of 1.
    drafter.norm.weight.fill_(1 / (spec.as_drafted(vocabulary).logit_scale * covariance.trace().sqrt()))
    if selector := drafter.candidate_selector:
        codes = CODE_STD * _principal_components(head, mean, covariance, spec.rank)
        selector.predecessor_codebook.copy_(codes)
        selector.successor_codebook.copy_(codes)
        selector.hidden_projection.weight.zero_()
    copied = _copy_layers(drafter, read_layer)
    for layer in drafter.layers:
        _pass_values_on(cast(Layer, layer).self_attn, spec.heads // spec.kv_heads)
    return copied


def _pass_values_on(attention: Attention, heads_in_group: int) -> None:
    """A head then adds a part of what it attends to, unchanged. A drafter copies much, and is slow to learn how."""
    values = attention.v_proj.weight.unflatten(0, (-1, attention.head_size))
    by_head = values.repeat_interleave(heads_in_group, 0).flatten(0, 1)
    attention.o_proj.weight.mul_((1 - PASSING_ON**2) ** 0.5).add_(by_head.T, alpha=PASSING_ON)


def _principal_components(head: Tensor, mean: Tensor, covariance: Tensor, count: int) -> Tensor:
    """[vocabulary, count], each of unit variance. A head that has too few repeats them."""
    variances, directions = torch.linalg.eigh(covariance)
    leading = -1 - torch.arange(count, device=head.device) % len(mean)
    whitening = directions[:, leading] / variances[leading].clamp_min(1e-6 * variances[-1]).sqrt()
    return torch.cat([(rows - mean) @ whitening for rows in head.split(_CHUNK)])


def _copy_layers(drafter: Drafter, read_layer: ReadLayer) -> int:
    """From evenly spaced depths that end at the last layer, and at the size of a new matrix."""
    copied = 0
    for number, layer in enumerate(drafter.layers, 1):
        depth = max(0, round(number * drafter.spec.target_layers / len(drafter.layers)) - 1)
        ours = {f"{name}.weight": each.weight for name, each in layer.named_modules() if isinstance(each, Projection)}
        for name, matrix in _with_narrower_mlp(read_layer(depth, ours), drafter.spec.mlp_size).items():
            if matrix.shape == ours[name].shape:
                ours[name].copy_(matrix).mul_(STD / ours[name].std().clamp_min(1e-12))
                copied += 1
    return copied


def _with_narrower_mlp(matrices: dict[str, Tensor], size: int) -> dict[str, Tensor]:
    """Of an MLP that is wider than `size`, the neurons with the largest weights in and out."""
    if not {_GATE, _UP, _DOWN} <= matrices.keys() or len(matrices[_UP]) <= size:
        return matrices
    gate, up, down = matrices[_GATE], matrices[_UP], matrices[_DOWN]
    kept = (up.float().norm(dim=1) * down.float().norm(dim=0)).topk(size).indices
    return matrices | {_GATE: gate[kept], _UP: up[kept], _DOWN: down[:, kept]}
