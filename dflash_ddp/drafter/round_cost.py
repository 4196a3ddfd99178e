"""What a round of drafts costs in vLLM, in steps of plain decoding.

The cost is estimated from shapes alone, for one request in bf16 on one data-centre GPU. With one request a pass has
little arithmetic to do. Its time goes to reading each weight once, and to starting each layer's kernels. The host
prepares the next step meanwhile, and for a small target that takes longer than the GPU's work. The prefill and the
reading of the KV cache are left out, so the estimate is for short contexts.

docs/benchmarks.md has the timings behind the constants, and a test compares the two.
"""

from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.spec import DrafterSpec

WEIGHT_BYTES = 2

# The GPU's times are a least-squares fit of relative errors.
GIGABYTE_MS = 0.244  # the time to read a gigabyte of weights
TARGET_LAYER_MS = 0.035  # the time that a layer's kernels take beyond that reading
DRAFTER_LAYER_MS = 0.085
CHOOSING_MS = 0.1  # the time to prepare the block, choose the drafts, and accept them
LINEAR_LAYER_MS = 0.013  # extra for a layer of linear attention, whose state must outlast a rejected draft
DRAFT_SHARE = 0.003  # how much longer the target's pass takes for each draft that it verifies

# The host's times are those of a 1.7B target on a fast host. On a slower host both were 1.7 times as long.
HOST_STEP_MS = 1.67
HOST_ROUND_MS = 2.64


def break_even(facts: TargetFacts, spec: DrafterSpec, drafts: int) -> float:
    """A round's time divided by a plain step's. The expected speedup is the acceptance length divided by this."""
    verifying_ms = target_ms(facts, 1 + drafts) + facts.linear_layers * LINEAR_LAYER_MS
    round_ms = max(HOST_ROUND_MS, drafter_ms(spec, drafts) + verifying_ms + CHOOSING_MS)
    step_ms = max(HOST_STEP_MS, target_ms(facts, 1))
    return round_ms / step_ms


def target_ms(facts: TargetFacts, tokens: int) -> float:
    """The GPU's time for the target's pass over that many tokens of one request. A plain step has one token."""
    pass_ms = _reading_ms(target_weights(facts, tokens)) + facts.layers * TARGET_LAYER_MS
    return pass_ms * (1 + (tokens - 1) * DRAFT_SHARE)


def drafter_ms(spec: DrafterSpec, drafts: int) -> float:
    return _reading_ms(drafter_weights(spec, drafts)) + len(spec.windows) * DRAFTER_LAYER_MS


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


def _reading_ms(weights: float) -> float:
    return weights * WEIGHT_BYTES / 1e9 * GIGABYTE_MS
