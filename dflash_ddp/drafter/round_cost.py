"""What a round of drafts costs in vLLM, estimated from shapes alone: one request, in bf16, on one data-centre GPU.

At one request a pass has little arithmetic to do. Its time goes to reading each weight once, and to starting each
layer's kernels. The prefill and the reading of the KV cache are left out, so the estimate is for short contexts.
"""

from dataclasses import dataclass

from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.spec import DrafterSpec

WEIGHT_BYTES = 2


@dataclass(frozen=True)
class ServerTimes:
    """All the fitted constants. docs/benchmarks.md has the timings behind them, and a test holds them to those."""

    gigabyte_ms: float = 0.244  # to read that much of the weights
    target_layer_ms: float = 0.035  # a layer's kernels, beyond the reading
    drafter_layer_ms: float = 0.085
    round_ms: float = 0.1  # preparing the block, choosing the drafts, and accepting them
    linear_layer_ms: float = 0.013  # more for a layer of linear attention, whose state must outlast a rejected draft
    draft_share: float = 0.003  # how much longer the target's pass takes for each draft that it verifies


FITTED = ServerTimes()


def break_even(facts: TargetFacts, spec: DrafterSpec, drafts: int | None = None, times: ServerTimes = FITTED) -> float:
    """A round's time over a plain step's. The expected speedup is the acceptance length over this.

    Without `drafts`, a round has those of the whole block.
    """
    drafts = spec.drafts if drafts is None else drafts
    verifying_ms = target_ms(facts, 1 + drafts, times) + facts.linear_layers * times.linear_layer_ms
    return (drafter_ms(spec, drafts, times) + verifying_ms + times.round_ms) / target_ms(facts, 1, times)


def target_ms(facts: TargetFacts, tokens: int, times: ServerTimes = FITTED) -> float:
    """One pass over that many tokens of one request. A plain step has one token."""
    pass_ms = _reading_ms(target_weights(facts, tokens), times) + facts.layers * times.target_layer_ms
    return pass_ms * (1 + (tokens - 1) * times.draft_share)


def drafter_ms(spec: DrafterSpec, drafts: int, times: ServerTimes = FITTED) -> float:
    return _reading_ms(drafter_weights(spec, drafts), times) + len(spec.windows) * times.drafter_layer_ms


def target_weights(facts: TargetFacts, tokens: int) -> float:
    """How many a pass reads. Of the embedding it reads only a few rows."""
    full = _attention_size(facts)
    attention = (facts.layers - facts.linear_layers) * full + facts.linear_layers * (facts.linear_size or full)
    mlp_size = facts.mlp_size + (_experts_read(facts, tokens) - facts.active_experts) * facts.expert_size
    return facts.hidden_size * (attention + facts.layers * 3 * mlp_size + facts.vocab_size)


def drafter_weights(spec: DrafterSpec, drafts: int) -> int:
    """How many a round reads: the layers, the projection of the taps, and the target's head."""
    layer = _attention_size(spec) + 3 * spec.mlp_size + spec.convolution_size
    # DSpark's Markov head needs the draft before, so it is read once for each draft.
    markov = drafts * spec.rank * spec.vocab_size if spec.kind == "dspark" else 0
    return spec.hidden_size * (len(spec.windows) * layer + spec.feature_size + spec.vocab_size) + markov


def _experts_read(facts: TargetFacts, tokens: int) -> float:
    """In a layer, if each token chooses independently. Neighbouring tokens tend to agree, so this errs high."""
    if not facts.experts:
        return 0
    return facts.experts * (1 - (1 - facts.active_experts / facts.experts) ** tokens)


def _attention_size(model: TargetFacts | DrafterSpec) -> int:
    """The widths of the four projections, together."""
    return 2 * (model.heads + model.kv_heads) * model.head_size


def _reading_ms(weights: float, times: ServerTimes) -> float:
    return weights * WEIGHT_BYTES / 1e9 * times.gigabyte_ms
