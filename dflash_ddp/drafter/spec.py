"""A drafter's architecture, and the rules that derive one from a target."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.ops import Llama3, Yarn
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import FeatureLayout, Vocabulary

MOST_HEADS, MOST_KV_HEADS, WIDEST_MLP = 64, 8, 4  # of a derived drafter; the last is in hidden sizes
RANK = 256  # of the selector and of the Markov head, as published


@dataclass(frozen=True)
class DrafterSpec:
    """All that it takes to build a drafter and to describe it to a serving engine."""

    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: list[int | None]  # for each layer, how far back it sees; None is a full layer
    block_size: int
    target_layer_ids: list[int]  # tap i is the output of target layer i: transformers' hidden_states[i + 1]
    mask_token_id: int
    rope_theta: float
    target_layers: int
    vocab_size: int
    max_positions: int
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    # These three are the drafter's own, and need not be the target's.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    norm_eps: float = 1e-6
    kind: str = "dflash"
    causal: bool | None = None  # inside a block; None makes only the sliding layers causal
    from_anchor: bool = False  # the anchor's slot drafts too, so slot k predicts the token at anchor + k + 1
    rank: int = 0  # of DFlash2's selector, or of DSpark's Markov head
    candidates: int = 16  # DFlash2: the top-k tokens, among which the selector chooses
    conv_lags: int = 2  # DFlash2
    conv_group: int = 16  # DFlash2: channels that share a coefficient
    confidence_inputs: int = 0  # DSpark: the hidden size, with or without `rank`; 0 is no confidence head
    yarn: Yarn | None = None
    llama3: Llama3 | None = None
    attention_bias: bool = False
    scaled_target: bool = False  # whether the target scales its embedding, which llama.cpp would do for the drafter too

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "DrafterSpec":
        yarn = Yarn(**fields["yarn"]) if fields.get("yarn") else None
        llama3 = Llama3(**fields["llama3"]) if fields.get("llama3") else None
        return replace(cls(**fields), yarn=yarn, llama3=llama3)

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.from_anchor)

    @property
    def feature_size(self) -> int:
        return len(self.target_layer_ids) * self.hidden_size

    @property
    def convolution_size(self) -> int:
        """The coefficients that a layer's two convolutions work out for each slot."""
        return 4 * self.conv_lags * self.hidden_size // self.conv_group if self.kind == "dflash2" else 0

    def is_causal(self, window: int | None) -> bool:
        """Whether the slots of a layer with this window see only earlier ones."""
        return window is not None if self.causal is None else self.causal

    def with_yarn(self, drafter: DrafterSettings, facts: TargetFacts) -> "DrafterSpec":
        """As the keys ask, if they do. Engines have no angles past the positions that YaRN covers."""
        yarn, factor = self.yarn, drafter.yarn_factor
        if factor is not None:
            yarn = Yarn(factor, drafter.yarn_length or math.ceil(facts.max_positions / factor)) if factor > 1 else None
        positions = min(facts.max_positions, yarn.positions if yarn else 2**62)
        return replace(self, yarn=yarn, llama3=None if yarn else self.llama3, max_positions=positions)

    def feature_layout(self, loss: str, dtype: torch.dtype) -> FeatureLayout:
        """Distillation and the confidence head need the target's final state too."""
        distills = loss not in ("ce", "dpace") or self.confidence_inputs > 0
        final_layer = self.target_layers - 1 if distills else None
        return FeatureLayout(tuple(self.target_layer_ids), final_layer, self.hidden_size, dtype)

    def as_drafted(self, vocabulary: Vocabulary) -> Vocabulary:
        """The target's matrices with the drafter's own scales. Nothing scales or caps DSpark's logits."""
        if self.kind == "dspark":
            return Vocabulary(vocabulary.embedding, vocabulary.head, self.embedding_scale)
        return Vocabulary(vocabulary.embedding, vocabulary.head, self.embedding_scale, self.logit_scale, self.logit_cap)

    def sized_as(self, other: "DrafterSpec") -> "DrafterSpec":
        """With all that no key sets taken from `other`, so that its weights fit and compute the same."""
        names = ["mlp_size", "heads", "kv_heads", "head_size", "rope_theta", "yarn", "norm_eps", "windows"]
        names += ["llama3", "attention_bias", "embedding_scale", "logit_scale"]
        if self.kind == "dflash2":  # No engine caps the logits of another kind.
            names += ["logit_cap"]
        if other.kind == self.kind:
            names += ["from_anchor", "candidates", "conv_lags", "conv_group"]
            names += ["rank", "confidence_inputs"] if other.rank else []
        return replace(self, **{name: getattr(other, name) for name in names})

    @classmethod
    def for_target(cls, drafter: DrafterSettings, facts: TargetFacts, mask_token_id: int) -> "DrafterSpec":
        if mask_token_id >= facts.vocab_size:
            raise UserError(
                f"drafter.mask_token_id={mask_token_id} is past the target's {facts.vocab_size} embedding rows, which "
                "serving engines cannot extend. Choose a lower id, or leave the key unset."
            )
        if drafter.kind == "dflash2" and facts.hidden_size % cls.conv_group:
            raise UserError(f"drafter.kind=dflash2 needs a target whose width is a multiple of {cls.conv_group}.")
        heads, kv_heads, head_size = choose_heads(drafter, facts)
        sliding = drafter.layers - drafter.full_layers
        return cls(
            hidden_size=facts.hidden_size,
            mlp_size=drafter.mlp_size or min(facts.mlp_size, WIDEST_MLP * facts.hidden_size),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            windows=[drafter.sliding_window if layer < sliding else None for layer in range(drafter.layers)],
            block_size=drafter.block_size,
            target_layer_ids=choose_taps(drafter, facts.layers),
            mask_token_id=mask_token_id,
            rope_theta=facts.rope_theta,
            target_layers=facts.layers,
            vocab_size=facts.vocab_size,
            max_positions=facts.max_positions,
            bos_token_id=facts.bos_token_id,
            eos_token_id=facts.eos_token_id,
            # Only what all engines compute alike: the raw embedding, and for DFlash2 alone a logit scale and cap.
            logit_scale=facts.logit_scale if drafter.kind == "dflash2" else 1.0,
            logit_cap=facts.logit_cap if drafter.kind == "dflash2" else None,
            scaled_target=facts.embedding_scale != 1,
            kind=drafter.kind,
            causal=drafter.causal,
            from_anchor=drafter.kind == "dspark",
            rank=0 if drafter.kind == "dflash" else RANK,
            confidence_inputs=facts.hidden_size + RANK if drafter.kind == "dspark" else 0,
            # Without the two keys that engines read differently, or not at all.
            yarn=facts.yarn and replace(facts.yarn, truncate=True, attention_factor=None),
        )


def rope_note(spec: DrafterSpec, facts: TargetFacts) -> str | None:
    """For start-up, where the drafter's RoPE is not the target's."""

    def in_words(kind: str, theta: float, yarn: Yarn | None) -> str:
        stretched = yarn and f"YaRN of {yarn.factor:g} x {yarn.original_max_position_embeddings:,} tokens"
        return f"{stretched or ('plain RoPE' if kind == 'default' else f'{kind} scaling')}, base {theta:g}"

    ours = in_words("llama3" if spec.llama3 else "default", spec.rope_theta, spec.yarn)
    theirs = in_words(facts.rope_type, facts.rope_theta, facts.yarn)
    if ours == theirs:
        return None
    return (
        f"The drafter's RoPE ({ours}) differs from the target's ({theirs}). Engines serve each with its own, but past "
        "the lengths that it is trained on, a drafter with a full layer may lose acceptance. See drafter.yarn_factor."
    )


def has_plain_heads(facts: TargetFacts) -> bool:
    """Every engine's attention takes these two sizes. Latent attention's heads say nothing about a plain cache."""
    return facts.head_size in (64, 128) and not facts.latent_attention


def choose_heads(drafter: DrafterSettings, facts: TargetFacts) -> tuple[int, int, int]:
    """Query heads, key and value heads, and their size. Each of the latter heads costs a server cache."""
    theirs = facts.heads, facts.kv_heads, facts.head_size
    heads, kv_heads, head_size = theirs if has_plain_heads(facts) else (32, 8, 128)
    heads = drafter.heads or min(heads, MOST_HEADS)
    kv_heads = drafter.kv_heads or max(n for n in range(1, min(kv_heads, MOST_KV_HEADS) + 1) if heads % n == 0)
    if heads % kv_heads:
        raise UserError(f"drafter.kv_heads={kv_heads} must divide the {heads} heads; change it, or drafter.heads.")
    return heads, kv_heads, head_size


def choose_taps(drafter: DrafterSettings, target_layers: int) -> list[int]:
    taps, count = drafter.target_layer_ids, drafter.layers
    if taps is None:
        spaced = [round(1 + i * (target_layers - 4) / (count - 1)) for i in range(count)] if count > 1 else []
        # In a shallow target even spacing repeats layers, or leaves the range.
        taps = sorted({max(0, min(tap, target_layers - 2)) for tap in spaced or [target_layers // 2]})
    if not taps or taps != sorted(set(taps)):
        raise UserError(f"drafter.target_layer_ids={taps} must rise strictly: engines join the taps in depth order.")
    if taps[0] < 0 or taps[-1] > target_layers - 2:
        raise UserError(
            f"drafter.target_layer_ids={taps} must lie in 0..{target_layers - 2}. The target has {target_layers} "
            "layers, and serving engines disagree on the output of the last one."
        )
    return list(taps)


def choose_mask_token(tokenizer: Any, vocab_size: int, used: set[int]) -> int:
    """A spare embedding row, or else a special token that neither the chat template nor the corpus uses."""
    ids = tokenizer.get_vocab()
    if ids.get("<|MASK|>", vocab_size) < vocab_size:  # SGLang insists on this token where it exists.
        return ids["<|MASK|>"]
    spare = (row for row in range(max(ids.values()) + 1, vocab_size) if row not in used)
    meaningful = {tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    special = (
        row
        for row, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
        if token.special and row < vocab_size and row not in used | meaningful
        if token.content not in str(tokenizer.chat_template)
    )
    for candidates in (spare, special):
        if (row := next(candidates, None)) is not None:
            return row
    raise UserError(
        "The target has no spare embedding row and no unused special token. "
        "Set drafter.mask_token_id to a token that your conversations never hold."
    )
