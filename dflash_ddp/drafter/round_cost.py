"""What a round of drafts costs in vLLM, and so how many layers make a drafter fastest.

The cost is estimated from shapes alone, for one request in bf16 on one data-centre GPU. With one request a pass has
little arithmetic to do. Its time goes to reading each weight once, and to starting each layer's kernels. The prefill
and the reading of the KV cache are left out, so the estimate is for short contexts.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.spec import DrafterSpec

WEIGHT_BYTES = 2
FEWEST_LAYERS = 2  # No shallower drafter has been measured.
# The acceptance length grows as a power of the number of layers. That power was measured at three corpus sizes, given
# in tokens over the square of the hidden size. The more data there is for each weight, the more a further layer learns.
CORPUS_SIZES = (0.7, 9, 50)
POWERS = (0.08, 0.11, 0.17)
CLEAR_GAIN = 1.03  # A smaller gain in speed is within the error of these estimates.


@dataclass(frozen=True)
class ServerTimes:
    """All the fitted constants. docs/benchmarks.md has the timings behind them, and a test compares the two.

    They are a least-squares fit of relative errors. The served 1.7B drafter's round is a single timing, so it was given
    three times the uncertainty of the others.
    """

    gigabyte_ms: float = 0.244  # the time to read a gigabyte of weights
    target_layer_ms: float = 0.035  # the time that a layer's kernels take beyond that reading
    drafter_layer_ms: float = 0.085
    round_ms: float = 0.1  # the time to prepare the block, choose the drafts, and accept them
    linear_layer_ms: float = 0.013  # extra for a layer of linear attention, whose state must outlast a rejected draft
    draft_share: float = 0.003  # how much longer the target's pass takes for each draft that it verifies


FITTED = ServerTimes()


def break_even(facts: TargetFacts, spec: DrafterSpec, drafts: int | None = None, times: ServerTimes = FITTED) -> float:
    """A round's time divided by a plain decoding step's. The expected speedup is the acceptance length divided by this.

    Without `drafts`, a round drafts the whole block.
    """
    if drafts is None:
        drafts = spec.drafts
    verifying_ms = target_ms(facts, 1 + drafts, times) + facts.linear_layers * times.linear_layer_ms
    return (drafter_ms(spec, drafts, times) + verifying_ms + times.round_ms) / target_ms(facts, 1, times)


def fastest_depth(drafter: DrafterSettings, facts: TargetFacts, tokens: float) -> int:
    """The number of layers for a corpus of that many tokens: drafter.layers, unless fewer should be clearly faster.

    Each layer raises the acceptance length, and costs time in every round.
    """
    power = float(np.interp(math.log(tokens / facts.hidden_size**2), np.log(CORPUS_SIZES), POWERS))

    def speed(layers: int) -> float:
        spec = DrafterSpec.for_target(replace(drafter, layers=layers), facts, mask_token_id=0)
        return layers**power / break_even(facts, spec)

    fewer = range(max(FEWEST_LAYERS, drafter.full_layers + 1), drafter.layers)
    best = max(fewer, key=speed, default=drafter.layers)
    return best if speed(best) >= CLEAR_GAIN * speed(drafter.layers) else drafter.layers


def target_ms(facts: TargetFacts, tokens: int, times: ServerTimes = FITTED) -> float:
    """The time of the target's pass over that many tokens of one request. A plain step has one token."""
    pass_ms = _reading_ms(target_weights(facts, tokens), times) + facts.layers * times.target_layer_ms
    return pass_ms * (1 + (tokens - 1) * times.draft_share)


def drafter_ms(spec: DrafterSpec, drafts: int, times: ServerTimes = FITTED) -> float:
    return _reading_ms(drafter_weights(spec, drafts), times) + len(spec.windows) * times.drafter_layer_ms


def target_weights(facts: TargetFacts, tokens: int) -> float:
    """How many weights the target's pass reads. The embedding is left out, since only a few of its rows are read."""
    full = _attention_size(facts)
    attention = (facts.layers - facts.linear_layers) * full + facts.linear_layers * (facts.linear_size or full)
    mlp_size = facts.mlp_size + (_experts_read(facts, tokens) - facts.active_experts) * facts.expert_size
    return facts.hidden_size * (attention + facts.layers * 3 * mlp_size + facts.vocab_size)


def drafter_weights(spec: DrafterSpec, drafts: int) -> int:
    """How many weights drafting reads in a round: the layers, the taps' projection, and the heads."""
    layer = _attention_size(spec) + 3 * spec.mlp_size + spec.convolution_size
    shared = spec.hidden_size * (len(spec.windows) * layer + spec.feature_size + spec.vocab_size)
    return shared + spec.rules.head_weights_read(spec, drafts)


def _experts_read(facts: TargetFacts, tokens: int) -> float:
    """How many of a layer's experts are read, if each token chooses by itself. Neighbours agree, so this errs high."""
    if not facts.experts:
        return 0
    return facts.experts * (1 - (1 - facts.active_experts / facts.experts) ** tokens)


def _attention_size(model: TargetFacts | DrafterSpec) -> int:
    """The sum of the widths of attention's four projections."""
    return 2 * (model.heads + model.kv_heads) * model.head_size


def _reading_ms(weights: float, times: ServerTimes) -> float:
    return weights * WEIGHT_BYTES / 1e9 * times.gigabyte_ms
