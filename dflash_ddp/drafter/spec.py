"""A drafter's architecture, and the rules that derive one from a target."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.ops import Llama3, Yarn
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import FeatureLayout, Vocabulary

if TYPE_CHECKING:
    from dflash_ddp.drafter.kinds import Kind

# These limit the sizes that a drafter takes from its target.
MOST_HEADS = 64
MOST_KV_HEADS = 8
WIDEST_MLP = 4  # in multiples of the hidden size


@dataclass(frozen=True)
class DrafterSpec:
    """All that it takes to build a drafter and to describe it to a serving engine. Checkpoints store these fields."""

    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: list[int | None]  # how far back each layer sees; None is full attention
    block_size: int
    target_layer_ids: list[int]  # Tap i is the output of target layer i, which is transformers' hidden_states[i + 1].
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
    causal: bool | None = None  # whether attention inside a block is causal; None makes it so in sliding layers only
    from_anchor: bool = False  # whether the anchor's slot drafts too, so that slot k predicts token anchor + k + 1
    rank: int = 0  # the rank of DFlash2's selector, or of DSpark's Markov head
    candidates: int = 16  # how many of the drafter's top tokens the top-k loss and DFlash2's selector look at
    conv_lags: int = 2  # the kernel size of DFlash2's convolutions
    conv_group: int = 16  # how many channels share a coefficient in those convolutions
    confidence_inputs: int = 0  # the input width of DSpark's confidence head, or 0 if it has none
    yarn: Yarn | None = None
    llama3: Llama3 | None = None
    attention_bias: bool = False
    scaled_target: bool = False  # whether the target scales its embedding, which llama.cpp would do for the drafter too

    @classmethod
    def for_target(cls, drafter: DrafterSettings, facts: TargetFacts, mask_token_id: int) -> "DrafterSpec":
        """The spec of a new drafter. Sizes that the settings leave unset follow the target's."""
        if mask_token_id >= facts.vocab_size:
            raise UserError(
                f"drafter.mask_token_id={mask_token_id} is past the target's {facts.vocab_size} embedding rows, which "
                "serving engines cannot extend. Choose a lower id, or leave the key unset."
            )
        kind = _kind_named(drafter.kind)
        fields_of_kind = kind.new_spec_fields(facts)
        heads, kv_heads, head_size = choose_heads(drafter, facts)
        sliding_layers = drafter.layers - drafter.full_layers
        return cls(
            hidden_size=facts.hidden_size,
            mlp_size=drafter.mlp_size or min(facts.mlp_size, WIDEST_MLP * facts.hidden_size),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            windows=[drafter.sliding_window if layer < sliding_layers else None for layer in range(drafter.layers)],
            block_size=drafter.block_size,
            target_layer_ids=choose_taps(drafter, facts.layers),
            mask_token_id=mask_token_id,
            rope_theta=facts.rope_theta,
            target_layers=facts.layers,
            vocab_size=facts.vocab_size,
            max_positions=facts.max_positions,
            bos_token_id=facts.bos_token_id,
            eos_token_id=facts.eos_token_id,
            scaled_target=facts.embedding_scale != 1,
            kind=drafter.kind,
            causal=drafter.causal,
            from_anchor=kind.from_anchor,
            # Engines read these two keys of YaRN differently, or not at all, so a new drafter keeps their defaults.
            yarn=replace(facts.yarn, truncate=True, attention_factor=None) if facts.yarn else None,
            **fields_of_kind,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "DrafterSpec":
        yarn = Yarn(**fields["yarn"]) if fields.get("yarn") else None
        llama3 = Llama3(**fields["llama3"]) if fields.get("llama3") else None
        return replace(cls(**fields), yarn=yarn, llama3=llama3)

    @property
    def rules(self) -> "Kind":
        """The facts and methods of this drafter's kind. Ask them, and never compare `kind` with a name."""
        return _kind_named(self.kind)

    @property
    def drafts(self) -> int:
        """How many tokens a block drafts."""
        return self.block_size if self.from_anchor else self.block_size - 1

    @property
    def feature_size(self) -> int:
        return len(self.target_layer_ids) * self.hidden_size

    @property
    def sliding_window(self) -> int | None:
        """The window that all sliding layers share, or None if no layer slides."""
        return next((window for window in self.windows if window), None)

    @property
    def convolution_size(self) -> int:
        """How many convolution coefficients a layer computes for each slot."""
        return self.rules.convolution_size(self)

    def is_causal(self, window: int | None) -> bool:
        """Whether a slot sees only the earlier slots of its block, in a layer with this window."""
        if self.causal is None:
            return window is not None
        return self.causal

    def feature_layout(self, loss: str, dtype: torch.dtype) -> FeatureLayout:
        """What the target must hand over: the taps, and its final state if training needs its distribution."""
        needs_teacher = loss not in ("ce", "dpace") or self.rules.needs_teacher(self)
        final_layer = self.target_layers - 1 if needs_teacher else None
        return FeatureLayout(tuple(self.target_layer_ids), final_layer, self.hidden_size, dtype)

    def as_drafted(self, vocabulary: Vocabulary) -> Vocabulary:
        """The target's embedding and head, with the drafter's own scales in place of the target's."""
        scales = {name: getattr(self, name) for name in self.rules.scales}
        return Vocabulary(vocabulary.embedding, vocabulary.head, **scales)

    def sized_as(self, other: "DrafterSpec") -> "DrafterSpec":
        """A copy that takes from `other` all that no setting decides, so that its weights fit and compute the same."""
        names = ["mlp_size", "heads", "kv_heads", "head_size", "windows", "attention_bias", "norm_eps"]
        names += ["rope_theta", "yarn", "llama3", "embedding_scale", "logit_scale"]
        names += self.rules.inherited_fields(other)
        return replace(self, **{name: getattr(other, name) for name in names})

    def with_yarn(self, drafter: DrafterSettings, facts: TargetFacts) -> "DrafterSpec":
        """A copy with the YaRN that drafter.yarn_factor asks for, or with its own if that key is unset."""
        factor = drafter.yarn_factor
        if factor is None:
            yarn = self.yarn
        elif factor > 1:
            yarn = Yarn(factor, drafter.yarn_length or math.ceil(facts.max_positions / factor))
        else:
            yarn = None
        if yarn is None:
            return replace(self, yarn=None, max_positions=facts.max_positions)
        # Engines have no rotary angles past the positions that YaRN covers.
        return replace(self, yarn=yarn, llama3=None, max_positions=min(facts.max_positions, yarn.positions))


def _kind_named(name: str) -> "Kind":
    from dflash_ddp.drafter.kinds import KINDS  # This import is late, since the kinds import this module.

    return KINDS[name]


def has_plain_heads(facts: TargetFacts) -> bool:
    """Whether a drafter can copy the target's head sizes.

    Every engine's attention takes heads of 64 and 128. The heads of latent attention say nothing about a plain cache.
    """
    return facts.head_size in (64, 128) and not facts.latent_attention


def choose_heads(drafter: DrafterSettings, facts: TargetFacts) -> tuple[int, int, int]:
    """The number of query heads, the number of KV heads, and their size. Each KV head costs a server cache memory."""
    if has_plain_heads(facts):
        heads, kv_heads, head_size = facts.heads, facts.kv_heads, facts.head_size
    else:
        heads, kv_heads, head_size = 32, 8, 128
    heads = drafter.heads or min(heads, MOST_HEADS)
    divisors = [count for count in range(1, min(kv_heads, MOST_KV_HEADS) + 1) if heads % count == 0]
    kv_heads = drafter.kv_heads or max(divisors)
    if heads % kv_heads:
        raise UserError(
            f"drafter.kv_heads={kv_heads} must divide the {counted(heads, 'head')}; change it, or drafter.heads."
        )
    return heads, kv_heads, head_size


def choose_taps(drafter: DrafterSettings, target_layers: int) -> list[int]:
    """The target layers whose outputs the drafter reads."""
    taps = drafter.target_layer_ids
    if taps is None:
        taps = _evenly_spaced_taps(drafter.layers, target_layers)
    if not taps or taps != sorted(set(taps)):
        raise UserError(f"drafter.target_layer_ids={taps} must rise strictly: engines join the taps in depth order.")
    if taps[0] < 0 or taps[-1] > target_layers - 2:
        raise UserError(
            f"drafter.target_layer_ids={taps} must lie in 0..{target_layers - 2}. The target has "
            f"{counted(target_layers, 'layer')}, and serving engines disagree on the output of the last one."
        )
    return list(taps)


def _evenly_spaced_taps(count: int, target_layers: int) -> list[int]:
    """The DFlash authors' default taps. In a shallow target those would repeat layers or leave the range."""
    if count > 1:
        taps = [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]
    else:
        taps = [target_layers // 2]
    return sorted({max(0, min(tap, target_layers - 2)) for tap in taps})


def choose_mask_token(tokenizer: Any, vocab_size: int, used: set[int]) -> int:
    """A spare embedding row, or else a special token that neither the chat template nor the corpus uses."""
    ids = tokenizer.get_vocab()
    if ids.get("<|MASK|>", vocab_size) < vocab_size:  # SGLang insists on this token where it exists.
        return ids["<|MASK|>"]
    for spare in range(max(ids.values()) + 1, vocab_size):
        if spare not in used:
            return spare
    taken = used | {tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    template = str(tokenizer.chat_template)
    for token_id, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True):
        if token.special and token_id < vocab_size and token_id not in taken and token.content not in template:
            return token_id
    raise UserError(
        "The target has no spare embedding row and no unused special token. "
        "Set drafter.mask_token_id to a token that your conversations never hold."
    )


def rope_note(spec: DrafterSpec, facts: TargetFacts) -> str | None:
    """A note for the user if the drafter's RoPE differs from the target's."""
    drafters = _describe_rope("llama3" if spec.llama3 else "default", spec.rope_theta, spec.yarn)
    targets = _describe_rope(facts.rope_type, facts.rope_theta, facts.yarn)
    if drafters == targets:
        return None
    return (
        f"The drafter's RoPE ({drafters}) differs from the target's ({targets}). Engines serve each model with its own "
        "RoPE, but a drafter with a full-attention layer may lose acceptance on contexts that are longer than those it "
        "is trained on. See drafter.yarn_factor."
    )


def _describe_rope(rope_type: str, theta: float, yarn: Yarn | None) -> str:
    if yarn:
        scaling = f"YaRN of {yarn.factor:g} x {yarn.original_max_position_embeddings:,} tokens"
    elif rope_type == "default":
        scaling = "plain RoPE"
    else:
        scaling = f"{rope_type} scaling"
    return f"{scaling}, base {theta:g}"
