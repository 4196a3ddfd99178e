"""train.initialization=target: first weights that are taken from the target, and sized for it."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.projection import STD, Projection

CODE_STD = 0.3  # of the selector's tables
_CHUNK = 8192  # rows of the head in float32 at a time


@torch.no_grad()
def start_from_target(
    drafter: Drafter, vocabulary: Vocabulary, feature_rms: Tensor, read_layer: Callable[[int], Mapping[str, Tensor]]
) -> int:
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
        variances, directions = torch.linalg.eigh(covariance)
        leading = -1 - torch.arange(spec.rank, device=head.device) % len(mean)
        whitening = directions[:, leading] * CODE_STD / variances[leading].clamp_min(1e-6 * variances[-1]).sqrt()
        codes = torch.cat([(rows - mean) @ whitening for rows in head.split(_CHUNK)])
        selector.predecessor_codebook.copy_(codes)
        selector.successor_codebook.copy_(codes)
        selector.hidden_projection.weight.zero_()

    copied = 0
    for number, layer in enumerate(drafter.layers, 1):
        theirs = read_layer(max(0, round(number * spec.target_layers / len(drafter.layers)) - 1))
        for name, module in layer.named_modules():
            matrix = theirs.get(f"{name}.weight")
            if isinstance(module, Projection) and matrix is not None and matrix.shape == module.weight.shape:
                module.weight.copy_(matrix)
                module.weight.mul_(STD / module.weight.std())
                copied += 1
    return copied
