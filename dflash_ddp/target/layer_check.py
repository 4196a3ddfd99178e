"""The part of the self-check that tests each layer alone, and in a mixture also each router and its experts.

Rounding adds up over the layers, so the features of a deep tap can be bounded only loosely. `LongReading` gives each
layer the reference model's own input instead, and then one tight bound holds at any depth.

Rounding also flips experts that are nearly tied. So that check must let many of a mixture's tokens differ, and it would
miss one wrong expert. `MixtureReading` gives each router the reference model's input, and both models' experts the same
routing. No flip is then left to excuse, and nearly every token must agree.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.pretrained import active_experts
from dflash_ddp.core.records import Row
from dflash_ddp.target.taps import LayerHook, any_length_attention, mlp_of, router_of, watched

# The check of whole layers.
MOST_TOKENS = 8192  # The longest row that is read.
MOST_BYTES = 4 * 2**30  # The most host memory that the reference model's states may take.
SHORT_TOKENS = 64  # The length of the short conversation, which comes first in the row.
RUN_TOKENS = 256  # This many neighbouring tokens are judged together.
LOOP_TOKENS = 16
LOOP_DISTINCT = 4  # A stretch of LOOP_TOKENS is a loop if it has no more than this many different tokens.
STREAM_SHARE = 0.1  # Adding to the residual stream rounds it, however little is added, so the stream's size counts too.

# The check of routers and experts.
TOKENS = 1024  # This many tokens are read.
AGREEING = 0.995  # This share of them must be within a bound.
# The bounds come from granite-3.1-1b-a400m-instruct on an H200. Its worst healthy layer had errors of 0.7% in the
# choice, 0.6% in the weights and 1.3% in the experts' sum (13% in FP8). The mildest faults had 138%, 23% and 36%.
CHOICE_TOLERANCE = 0.1
WEIGHT_TOLERANCE = 0.03


def layer_tolerance(dtype: torch.dtype, in_fp8: bool) -> float:
    """Return the bound on a layer's relative error. SmolLM2's worst layer has 1.6% in bf16 and 7% in FP8."""
    if in_fp8:
        return 0.3
    return 1e-3 if dtype == torch.float32 else 0.06


class LongReading:
    """The reference decoder's states after each of its first `layers`, for a long conversation and for its start.

    `row` packs both, with the short one first. It has at most `room` tokens.
    """

    @torch.no_grad()
    def __init__(self, decoder: Any, layers: int, token_ids: np.ndarray, room: int | None) -> None:
        embedding = decoder.get_input_embeddings().weight
        self.mixture = bool(active_experts(decoder.config))
        self._layers = layers

        most = MOST_TOKENS
        if decoder.config._attn_implementation == "eager":  # Eager attention holds all of its scores at once.
            most //= 2
        most = min(most, MOST_BYTES // (layers * embedding[0].nbytes), room or most)
        if self.mixture:
            token_ids = _with_loops_replaced(token_ids[:most], len(embedding))
        short = token_ids[: min(SHORT_TOKENS, most // 2)]
        long = token_ids[: most - len(short)]
        self.row = Row.pack([(ids, np.ones(len(ids), bool)) for ids in (short, long)], len(short) + len(long))

        self._states: list[list[Tensor]] = [[] for _ in range(layers)]  # by layer and then conversation, on the host
        with any_length_attention(), watched(decoder, self._keep):
            for ids in self.row.token_ids.to(embedding.device).split(self.row.lengths):
                decoder(ids[None], use_cache=False)

    def errors(self, read: Callable[[Row, LayerHook], None]) -> list[float]:
        """Return each layer's error in its worst run of tokens, as a share of what it adds to the residual stream.

        `read` runs the layers that are under test on a row, and calls the hook after each layer.
        """
        errors: list[list[Tensor]] = [[] for _ in range(self._layers)]
        layer_input = torch.zeros(())

        def compare(layer: int, ours: Tensor) -> None:
            """`ours` is the layer's output for the row's next tokens, however many there are."""
            nonlocal layer_input
            done = sum(len(part) for part in errors[layer])
            theirs = torch.cat(self._states[layer])[done : done + len(ours)].to(ours.device)
            added = theirs.float() - layer_input if layer > 0 else theirs.float()
            size = added.norm(dim=1) + STREAM_SHARE * theirs.float().norm(dim=1)
            errors[layer].append(((ours.float() - theirs).norm(dim=1) / size.clamp_min(1e-12)).cpu())
            layer_input = theirs
            ours.copy_(theirs)  # The next layer gets the reference model's input.

        read(self.row, compare)
        return [self._worst_run(torch.cat(parts)) for parts in errors]

    def _worst_run(self, errors: Tensor) -> float:
        # A token whose experts are nearly tied may get another expert, so fewer of a mixture's tokens must agree.
        agreeing = 0.25 if self.mixture else 0.5
        by_run = []
        for conversation in errors.split(self.row.lengths):
            runs = conversation.tensor_split(math.ceil(len(conversation) / RUN_TOKENS))
            by_run += [run.quantile(agreeing) for run in runs]
        return float(torch.stack(by_run).max())

    def _keep(self, layer: int, state: Tensor) -> None:
        if layer < self._layers:
            self._states[layer].append(state.to("cpu", copy=True))


def _with_loops_replaced(token_ids: np.ndarray, vocab_size: int) -> np.ndarray:
    """Replace loops with random tokens. If a repeated token's experts are nearly tied, all its copies flip together."""
    varied = np.array(token_ids, np.int64)
    generator = np.random.default_rng(0)
    for start in range(0, len(varied), LOOP_TOKENS):
        part = varied[start : start + LOOP_TOKENS]
        if len(np.unique(part)) <= LOOP_DISTINCT:
            part[:] = generator.integers(vocab_size, size=len(part))
    return varied


class Routing(NamedTuple):
    """The experts that each token is sent to, and their weights."""

    chosen: Tensor  # [tokens, active experts] integers
    weights: Tensor  # [tokens, active experts]


class MixtureErrors(NamedTuple):
    choice: float  # How far an expert that was left out outscores a chosen one, as a share of the scores' size.
    weights: float  # The share of a token's routing weight that is misplaced.
    experts: float  # The relative error of the experts' weighted sum.


# A mixture under test. It takes a layer's index, its residual stream after attention, and a routing. It returns its own
# router's routing, or None if the router is transformers' own, and its experts' weighted sum under the given routing.
Mix = Callable[[int, Tensor, Routing], tuple[Routing | None, Tensor]]


class MixtureReading:
    """What the routers and experts do in the first `layers` of the reference decoder. A dense model has none.

    The routers must weigh experts by a softmax of their scores, as all do that we run in code of our own.
    """

    @torch.no_grad()
    def __init__(self, decoder: Any, layers: int, token_ids: np.ndarray, room: int = TOKENS) -> None:
        self._device = decoder.get_input_embeddings().weight.device
        self._recorded: dict[int, dict[str, Tensor]] = {}  # by layer, on the host
        with ExitStack() as hooks, any_length_attention():
            for index, layer in enumerate(decoder.layers[:layers]):
                mlp = mlp_of(layer)
                if not hasattr(mlp, "experts"):
                    continue
                record = self._recorded[index] = {}
                record_stream = partial(_record_stream, record)
                record_experts = partial(_record_experts, record, router_of(mlp))
                hooks.enter_context(layer.post_attention_layernorm.register_forward_pre_hook(record_stream))
                hooks.enter_context(mlp.experts.register_forward_pre_hook(record_experts))
            if self._recorded:
                ids = np.resize(token_ids, min(TOKENS, room))  # This repeats a text that is too short.
                decoder(torch.tensor(ids, dtype=torch.int64, device=self._device)[None], use_cache=False)

    @torch.no_grad()
    def errors(self, mix: Mix) -> dict[int, MixtureErrors]:
        """Return the errors of each layer that has experts."""
        errors = {}
        for layer, on_host in self._recorded.items():
            record = {name: each.to(self._device) for name, each in on_host.items()}
            theirs = Routing(record["chosen"], record["weights"])
            expected = record["output"].float()
            ours, output = mix(layer, record["stream"], Routing(record["given"], theirs.weights))
            output_errors = (output.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-12)
            errors[layer] = MixtureErrors(
                choice=float(_choice_errors(ours, theirs, record["scores"]).quantile(AGREEING)) if ours else 0.0,
                weights=float(_weight_errors(ours, theirs, record["scores"]).mean()) if ours else 0.0,
                experts=float(output_errors.quantile(AGREEING)),
            )
        return errors


def mixture_fault(errors: dict[int, MixtureErrors], dtype: torch.dtype, in_fp8: bool) -> str | None:
    """Describe the first error that is past its bound, or is NaN."""
    for layer, error in errors.items():
        if not error.choice <= CHOICE_TOLERANCE:
            return f"the router of its layer {layer} chooses other experts than the reference model's, and not on ties"
        if not error.weights <= WEIGHT_TOLERANCE:
            return f"the routing weights of its layer {layer} differ from the reference model's by {error.weights:.2%}"
        if not error.experts <= _experts_tolerance(dtype, in_fp8):
            return f"the experts of its layer {layer} differ from the reference model's by {error.experts:.2%}"
    return None


def _experts_tolerance(dtype: torch.dtype, in_fp8: bool) -> float:
    if in_fp8:
        return 0.2
    return 1e-3 if dtype == torch.float32 else 0.05


def _choice_errors(ours: Routing, theirs: Routing, scores: Tensor) -> Tensor:
    """Return [tokens] errors: 0 for a choice of the best experts, and little more if a near-tie fell the other way."""
    used = torch.zeros_like(scores).scatter_add(1, ours.chosen.long(), ours.weights.float()) > 0
    best_left_out = scores.masked_fill(used, -torch.inf).amax(1)
    worst_used = scores.masked_fill(~used, torch.inf).amin(1)
    gap = (best_left_out - worst_used).clamp_min(0) / scores.square().mean(1).sqrt().clamp_min(1e-12)
    has_right_count = used.sum(1) == (theirs.weights > 0).sum(1)
    return torch.where(has_right_count, gap, 1.0)


def _weight_errors(ours: Routing, theirs: Routing, scores: Tensor) -> Tensor:
    """Return [tokens] errors against the weights that the reference model would give our choice. A flip is no error."""
    weights = theirs.weights.float()
    probabilities = scores.softmax(1)
    weight_per_probability = weights.sum(1, True) / probabilities.gather(1, theirs.chosen).sum(1, True)
    expected = weight_per_probability * probabilities.gather(1, ours.chosen.long())
    return (ours.weights - expected).abs().sum(1) / weights.sum(1)


def _record_stream(record: dict[str, Tensor], _norm: Any, inputs: tuple[Tensor]) -> None:
    record["stream"] = inputs[0][0].cpu()


def _record_experts(record: dict[str, Tensor], router: Any, experts: Any, inputs: Any) -> None:
    normed, chosen, weights = inputs
    # Every second token is sent to other experts than its own, so that the rarely chosen experts are checked too.
    shift = torch.zeros_like(chosen)
    shift[1::2] = torch.arange(len(chosen) // 2, device=chosen.device)[:, None]
    given = (chosen + shift) % len(router.weight)
    record["scores"] = (normed @ router.weight.T).float().cpu()
    record["chosen"] = chosen.cpu()
    record["weights"] = weights.cpu()
    record["given"] = given.cpu()
    record["output"] = experts.forward(normed, given, weights).cpu()
