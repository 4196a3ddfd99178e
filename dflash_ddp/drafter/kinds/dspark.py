"""DSpark (arXiv 2607.05147), which drafts from the anchor's slot too, and adds a Markov head and a confidence head.

Another trainer's DSpark drafter may lack either head.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.core.devices import graph
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.kinds.dflash import DFlash, Pick
from dflash_ddp.drafter.losses import Head, Loss, RowLoss, Scores, Slots, in_chunks, score_logits
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.projection import small_linear
from dflash_ddp.drafter.spec import DrafterSpec

RANK = 256  # the Markov head's rank, as published


class MarkovHead(nn.Module):
    """Adds a low-rank term to all logits, which depends on the token before. Both matrices are [vocabulary, rank]."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.markov_w1 = small_linear(spec.rank, spec.vocab_size)
        self.markov_w2 = small_linear(spec.rank, spec.vocab_size)

    def code(self, previous: Tensor) -> Tensor:
        return F.embedding(previous, self.markov_w1.weight)


class ConfidenceHead(nn.Module):
    """Predicts the log-odds that a draft is accepted, by which an engine may shorten a block."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.proj = small_linear(spec.confidence_inputs, 1, bias=True)

    def forward(self, hidden: Tensor, code: Tensor | None) -> Tensor:
        inputs = hidden
        if code is not None and self.proj.in_features > hidden.shape[-1]:
            inputs = torch.cat([hidden, code], -1)
        return (inputs.float() * self.proj.weight[0]).sum(-1) + self.proj.bias


def _markov_head_of(drafter: Drafter) -> MarkovHead | None:
    return cast(MarkovHead | None, drafter.markov_head)


class _ChunkScores(NamedTuple):
    scores: Scores
    overlap: Tensor | None  # [blocks, drafts], for the confidence head
    code_gradient: Tensor | None  # [blocks, drafts, rank], for the Markov head
    matrix_gradient: Tensor | None  # [vocabulary, rank], for the Markov head


class DSparkLoss(Loss):
    """A dense loss on logits that include the Markov term, plus the confidence head's binary cross-entropy."""

    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        super().__init__(drafter, head, compiled)
        self.markov = _markov_head_of(drafter)
        self.confidence = cast(ConfidenceHead | None, drafter.confidence_head)
        self._score_chunk = graph(_score_chunk, compiled)
        self._confidence_loss = graph(_confidence_loss, compiled)

    def __call__(self, hidden: Tensor, blocks: Blocks, host_blocks: Blocks, final_state: Tensor | None) -> RowLoss:
        code = None
        matrix = None
        if self.markov:
            code = self.markov.code(blocks.previous).to(hidden.dtype)
            matrix = self.markov.markov_w2.weight.detach().to(hidden.dtype)

        def score(chunk: Slots, index: Tensor) -> list[Tensor | None]:
            chunk_code = None if code is None else code.detach()[index]
            scored = self._score_chunk(self.head, chunk, chunk_code, matrix, self.confidence is not None)
            if self.markov:
                cast(Tensor, self.markov.markov_w2.weight.grad).add_(scored.matrix_gradient)
            return [*scored.scores, scored.overlap, scored.code_gradient]

        slots = Slots.of(hidden, blocks, final_state)
        *parts, overlap, code_gradient = in_chunks(score, slots, self.chunk_blocks(len(hidden)), host_blocks.real)
        scores = Scores(*parts)
        loss = scores.row_loss(hidden)
        if code is not None:
            loss.roots[code] = code_gradient
        if self.confidence:
            loss = loss.plus(self._confidence_loss(self.confidence, hidden, code, overlap, scores.weight))
        return loss


def _score_chunk(
    head: Head, slots: Slots, code: Tensor | None, matrix: Tensor | None, with_overlap: bool
) -> _ChunkScores:
    """Scores logits to which `code` @ `matrix`.T is added, and gives the gradients of those two factors as well."""
    logits = head.logits(slots.hidden.flatten(0, 1))
    if code is not None and matrix is not None:
        logits = logits + code.flatten(0, 1) @ matrix.T
    scores, gradient, overlap = score_logits(head, slots, logits, top_k=1)
    overlap = overlap.view_as(slots.valid) if with_overlap and overlap is not None else None
    if code is None or matrix is None:
        return _ChunkScores(scores, overlap, None, None)

    weight = scores.weight.view(-1, 1)
    code_gradient = ((gradient.to(matrix.dtype) @ matrix) * weight).to(matrix.dtype)
    matrix_gradient = gradient.to(matrix.dtype).T @ (code.flatten(0, 1) * weight).to(matrix.dtype)
    return _ChunkScores(scores, overlap, code_gradient.view_as(code), matrix_gradient)


def _confidence_loss(
    confidence: ConfidenceHead, hidden: Tensor, code: Tensor | None, overlap: Tensor, weight: Tensor
) -> Tensor:
    """The weighted loss of predicting `overlap`, which is the chance that a sampled draft is accepted."""
    loss = F.binary_cross_entropy_with_logits(confidence(hidden, code), overlap, reduction="none")
    return (loss * weight).sum()


class DSpark(DFlash):
    name = "dspark"

    # The architecture.

    from_anchor = True
    scales = ("embedding_scale",)  # Nothing scales or caps its logits, and engines fail on the keys that would.

    def new_spec_fields(self, facts: TargetFacts) -> dict[str, Any]:
        return {"rank": RANK, "confidence_inputs": facts.hidden_size + RANK}

    def inherited_fields(self, start: DrafterSpec) -> list[str]:
        names = super().inherited_fields(start)
        if start.kind == self.name and self.can_reuse_heads(start):
            names += ["rank", "confidence_inputs"]
        return names

    def new_heads(self, spec: DrafterSpec) -> dict[str, nn.Module | None]:
        return {
            "markov_head": MarkovHead(spec) if spec.rank else None,
            "confidence_head": ConfidenceHead(spec) if spec.confidence_inputs else None,
        }

    # Training. The top-k loss cannot train the Markov head, so the settings refuse it for this kind.

    dense_loss = DSparkLoss
    adamw_only = ("markov_head", "confidence_head")  # These are tables by token, and a single row.

    def needs_teacher(self, spec: DrafterSpec) -> bool:
        """The confidence head learns the overlap of the drafter's distribution with the target's."""
        return spec.confidence_inputs > 0

    def valid_drafts(self, trainable: Tensor) -> Tensor:
        """A block's loss ends at its first label that is not trained on."""
        return trainable.cumprod(1).bool()

    # Choosing tokens.

    def condition(self, drafter: Drafter, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        markov = _markov_head_of(drafter)
        if markov is None:
            return logits
        return logits + markov.markov_w2(markov.code(previous))

    def choose_tokens(self, drafter: Drafter, logits: Tensor, hidden: Tensor, anchor: Tensor, pick: Pick) -> Tensor:
        if _markov_head_of(drafter) is None:
            return pick(logits)
        return self.choose_left_to_right(drafter, logits, hidden, anchor, pick)

    # Exporting and importing.

    architectures = ("Qwen3DSparkModel", "DSparkDraftModel")
    default_block_size = 7
    config_keys = (
        "markov_rank",
        "enable_confidence_head",
        "use_confidence_head",
        "confidence_head_alpha",
        "confidence_head_with_markov",
        "shift_label",  # Engines take this from sample_from_anchor.
    )
    head_names = ("markov_head", "confidence_head")
    token_tables = ("markov_head.markov_w1.weight",)
    draft_tables = ("markov_head.markov_w2.weight",)

    def top_level_config(self, spec: DrafterSpec) -> dict[str, Any]:
        return {
            "markov_rank": spec.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": spec.confidence_inputs > 0,
            "confidence_head_with_markov": spec.confidence_inputs > spec.hidden_size,
            "sample_from_anchor": spec.from_anchor,
        }

    def has_its_keys(self, config: Mapping[str, Any]) -> bool:
        return "markov_rank" in config

    def read_config(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """Trainers have several keys for the confidence head. Where ours are absent, the others decide."""
        rank = flat.get("markov_rank", 0)
        implied = flat.get("use_confidence_head") or flat.get("confidence_head_alpha")
        if not flat.get("enable_confidence_head", implied):
            return {"rank": rank}
        inputs = flat["hidden_size"]
        if flat.get("confidence_head_with_markov", flat.get("use_confidence_head")):
            inputs += rank
        return {"rank": rank, "confidence_inputs": inputs}

    def can_reuse_heads(self, spec: DrafterSpec) -> bool:
        """A drafter without a Markov head gets both heads anew, since a new confidence head reads the Markov code."""
        return spec.rank > 0

    def fold_logit_scale(self, spec: DrafterSpec, weights: dict[str, Tensor]) -> tuple[DrafterSpec, dict[str, Tensor]]:
        """Its logits were never scaled, so nothing is folded."""
        return spec, weights

    # What it costs.

    def head_weights_read(self, spec: DrafterSpec, drafts: int) -> int:
        """The Markov head needs the draft before, so it is read once for each draft."""
        return drafts * spec.rank * spec.vocab_size

    # How engines serve it.

    engine_method = "dspark"
    vllm_reads_non_causal_key = False
    needs_vllm_v2 = True

    def sglang_arguments(self, drafts: int) -> list[str]:
        return ["--speculative-dspark-block-size", str(drafts)]

    def family_warning(self, family: str, engine: str) -> str | None:
        if (family, engine) != ("gemma4", "SGLang"):  # This was read from SGLang 1.0.1.
            return None
        return (
            "SGLang feeds DSpark drafters Gemma's scaled embedding, which they are not trained on. Use vLLM, or choose "
            "another drafter.kind."
        )
