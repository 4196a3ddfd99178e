"""The self-check of a mixture's routers and experts, each alone.

Rounding flips experts that are nearly tied, so `layer_check` must let many of a mixture's tokens differ, and would miss
a wrong expert. Here each router gets the reference model's own input, and both models' experts get the same routing.
No flip is then left to excuse, and nearly every token must agree.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.target.taps import any_length_attention

TOKENS, AGREEING = 1024, 0.995  # how many are read, and the share of them that must be within a bound
CHOICE_TOLERANCE, WEIGHT_TOLERANCE = 0.1, 0.03


class Routing(NamedTuple):
    chosen: Tensor  # [tokens, active] integers
    weights: Tensor  # [tokens, active]


class MixtureErrors(NamedTuple):
    choice: float  # how far an expert that was left out outscores a chosen one, as a share of the scores' size
    weights: float  # the share of a token's weight that is misplaced
    experts: float  # the relative error of their weighted sum


# From a layer's number, its residual stream after attention and a given routing, to our router's routing and the
# weighted sum of our experts under the given one. The first is None where the router is transformers' own.
Mix = Callable[[int, Tensor, Routing], tuple[Routing | None, Tensor]]


def experts_tolerance(dtype: torch.dtype, in_fp8: bool) -> float:
    return 0.2 if in_fp8 else 1e-3 if dtype == torch.float32 else 0.05


def mlp_of(layer: Any) -> Any:
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def router_of(mlp: Any) -> Any:
    return mlp.gate if hasattr(mlp, "gate") else mlp.router


class MixtureReading:
    """What the routers and experts in the first `layers` of the reference `decoder` do. A dense model has none.

    The routers must weigh experts by a softmax of their scores, as all do that we run in code of our own.
    """

    @torch.no_grad()
    def __init__(self, decoder: Any, layers: int, token_ids: np.ndarray, room: int = TOKENS) -> None:
        """A short text is repeated."""
        self._device = decoder.get_input_embeddings().weight.device
        self._seen: dict[int, dict[str, Tensor]] = {}  # by layer, on the host
        with ExitStack() as hooks, any_length_attention():
            for index, layer in enumerate(decoder.layers[:layers]):
                if hasattr(mlp := mlp_of(layer), "experts"):
                    seen = self._seen[index] = {}
                    norm, keep = layer.post_attention_layernorm, partial(_keep_experts, seen, router_of(mlp))
                    hooks.enter_context(norm.register_forward_pre_hook(partial(_keep_stream, seen)))
                    hooks.enter_context(mlp.experts.register_forward_pre_hook(keep))
            if self._seen:
                text = torch.tensor(np.resize(token_ids, min(TOKENS, room)), dtype=torch.int64, device=self._device)
                decoder(text[None], use_cache=False)

    @torch.no_grad()
    def errors(self, mix: Mix) -> dict[int, MixtureErrors]:
        """By layer."""
        errors = {}
        for layer, on_host in self._seen.items():
            seen = {name: each.to(self._device) for name, each in on_host.items()}
            theirs, expected = Routing(seen["chosen"], seen["weights"]), seen["output"].float()
            ours, output = mix(layer, seen["stream"], Routing(seen["given"], theirs.weights))
            of_output = (output.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-12)
            errors[layer] = MixtureErrors(
                choice=float(_choice_errors(ours, theirs, seen["scores"]).quantile(AGREEING)) if ours else 0.0,
                weights=float(_weight_errors(ours, theirs, seen["scores"]).mean()) if ours else 0.0,
                experts=float(of_output.quantile(AGREEING)),
            )
        return errors


def mixture_fault(errors: dict[int, MixtureErrors], dtype: torch.dtype, in_fp8: bool) -> str | None:
    for layer, error in errors.items():
        if not error.choice <= CHOICE_TOLERANCE:
            return f"the router of its layer {layer} chooses other experts than the reference model's, and not on ties"
        if not error.weights <= WEIGHT_TOLERANCE:
            return f"the routing weights of its layer {layer} differ from the reference model's by {error.weights:.2%}"
        if not error.experts <= experts_tolerance(dtype, in_fp8):
            return f"the experts of its layer {layer} differ from the reference model's by {error.experts:.2%}"
    return None


def _choice_errors(ours: Routing, theirs: Routing, scores: Tensor) -> Tensor:
    """[tokens]: 0 for the best experts, and little more where a near-tie fell the other way."""
    used = torch.zeros_like(scores).scatter_add(1, ours.chosen.long(), ours.weights.float()) > 0
    best_left_out = scores.masked_fill(used, -torch.inf).amax(1)
    worst_used = scores.masked_fill(~used, torch.inf).amin(1)
    gap = (best_left_out - worst_used).clamp_min(0) / scores.square().mean(1).sqrt().clamp_min(1e-12)
    return torch.where(used.sum(1) == (theirs.weights > 0).sum(1), gap, 1.0)


def _weight_errors(ours: Routing, theirs: Routing, scores: Tensor) -> Tensor:
    """[tokens]: against the weights that the reference model would give to our choice, so a flip is no error."""
    weights = theirs.weights.float()
    per_share = weights.sum(1, True) / scores.softmax(1).gather(1, theirs.chosen).sum(1, True)
    expected = per_share * scores.softmax(1).gather(1, ours.chosen.long())
    return (ours.weights - expected).abs().sum(1) / weights.sum(1)


def _keep_stream(seen: dict[str, Tensor], _norm: Any, inputs: tuple[Tensor]) -> None:
    seen["stream"] = inputs[0][0].cpu()


def _keep_experts(seen: dict[str, Tensor], router: Any, experts: Any, inputs: Any) -> None:
    """Every second token is sent to other experts than its own, so that the rarely chosen ones are checked too."""
    normed, chosen, weights = inputs
    scores = (normed @ router.weight.T).float()
    shift = torch.zeros_like(chosen)
    shift[1::2] = torch.arange(len(chosen) // 2, device=chosen.device)[:, None]
    given = (chosen + shift) % len(router.weight)
    output = experts.forward(normed, given, weights)
    seen.update(scores=scores.cpu(), chosen=chosen.cpu(), weights=weights.cpu(), given=given.cpu(), output=output.cpu())
