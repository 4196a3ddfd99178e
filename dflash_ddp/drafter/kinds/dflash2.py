"""DFlash2, which adds convolutions across a block's slots, and a selector that chooses among each slot's top-k tokens.

Both parts start as the identity, so a DFlash drafter can grow into a DFlash2 drafter.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.core.devices import graph
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.kinds.dflash import DFlash, Pick
from dflash_ddp.drafter.losses import DenseLoss, Grouped, Head, RowLoss, Scores, Slots
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.projection import STD, small_linear
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.drafter.topk_loss import Distilled, Student, Teacher, TopKLoss, distill, weigh

RANK = 256  # the selector's rank, as published
CODE_STD = 0.3  # the standard deviation of the selector's codebooks, where they start from the target's LM head
CONVOLUTION_RATE = 0.25  # NorMuon slows these coefficients down, since they multiply activations and start at zero.
# These are the spec's fields, with their names in `dflash_config`.
_CONFIG_KEYS = {
    "conv_lags": "conv_kernel_size",
    "conv_group": "conv_group_size",
    "rank": "selector_rank",
    "candidates": "selector_top_k",
}


class Convolution(nn.Module):
    """Mixes each slot with those before it in its block, on both sides of a sublayer."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.lags = spec.conv_lags
        self.groups = spec.hidden_size // spec.conv_group
        identity = torch.zeros(2, self.lags, spec.hidden_size)  # [side, lag, hidden]
        identity[:, 0] = 1
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = small_linear(spec.hidden_size, 2 * self.lags * self.groups, std=0)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is [blocks, slots, hidden]. Both sides take their coefficients from it."""
        change = F.linear(x, self.kernel_projection.weight.to(x.dtype)).unflatten(-1, (2, self.lags, self.groups, 1))
        base = self.base_kernel.unflatten(-1, (self.groups, -1))

        def convolve(values: Tensor, side: int) -> Tensor:
            grouped = values.unflatten(-1, (self.groups, -1))
            terms = []
            for lag in range(self.lags):
                # The values are weighted before they are shifted, so the backward pass keeps no shifted copy of them.
                coefficient = base[side, lag] + _shifted(change[:, :, side, lag], -lag)
                terms.append(_shifted(coefficient * grouped, lag))
            return sum(terms[1:], terms[0]).flatten(-2).to(x.dtype)

        return convolve(sublayer(convolve(x, 0)), 1)


def _shifted(x: Tensor, slots: int) -> Tensor:
    """Moves [blocks, slots, groups, channels] on by that many slots in each block, or back. Zeros fill the gap."""
    count = x.shape[1]
    if slots < 0:
        return F.pad(x, (0, 0, 0, 0, 0, -slots))[:, -count:]
    if slots > 0:
        return F.pad(x, (0, 0, 0, 0, slots, 0))[:, :count]
    return x


class Selector(nn.Module):
    """Scores a slot's top-k tokens again, given the token before the slot."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.hidden_projection = small_linear(spec.hidden_size, spec.rank)
        self.predecessor_codebook = nn.Parameter(torch.randn(spec.vocab_size, spec.rank) * STD)
        self.successor_codebook = nn.Parameter(torch.zeros(spec.vocab_size, spec.rank))

    def codes(self, previous: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Looks up the tokens' codes. Never compile this: exact resuming needs torch's own, ordered backward pass."""
        return F.embedding(previous, self.predecessor_codebook), F.embedding(candidates, self.successor_codebook)

    def forward(self, hidden: Tensor, predecessor: Tensor, successors: Tensor) -> Tensor:
        """Returns what is added to each candidate's logit, [..., candidates]."""
        query = predecessor * F.linear(hidden, self.hidden_projection.weight.to(hidden.dtype))
        return (query[..., None, :].float() * successors).sum(-1)


def _selector_of(drafter: Drafter) -> Selector:
    return cast(Selector, drafter.candidate_selector)


class DenseLossWithSelector(DenseLoss):
    """Adds the selector's cross-entropy among the candidates."""

    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        super().__init__(drafter, head, compiled)
        self.selector = _selector_of(drafter)
        self._selector_loss = graph(_selector_loss, compiled)

    def __call__(self, hidden: Tensor, blocks: Blocks, host_blocks: Blocks, final_state: Tensor | None) -> RowLoss:
        scores = self.score(Slots.of(hidden, blocks, final_state), host_blocks.real, top_k=self.spec.candidates)
        codes = self.selector.codes(blocks.previous, scores.top_k)
        added, drafted = self._selector_loss(self.selector, self.head.student, hidden, codes, blocks.label, scores)
        return scores.row_loss(hidden).plus(added)._replace(drafted=drafted)


def _selector_loss(
    selector: Selector, vocabulary: Vocabulary, hidden: Tensor, codes: tuple[Tensor, ...], label: Tensor, scores: Scores
) -> tuple[Tensor, Tensor]:
    """Returns the weighted loss, and the token that each slot drafts. A label that is no candidate teaches nothing."""
    candidates = scores.top_k
    # The candidates' logits are computed once more, this time with a gradient.
    logits = vocabulary.logits_of(hidden, candidates) + selector(hidden, *codes)
    loss = -(logits.log_softmax(-1) * (candidates == label[..., None])).sum(-1)
    drafted = candidates.gather(-1, logits.argmax(-1, keepdim=True))[..., 0]
    return (loss * scores.weight).sum(), drafted


class TopKLossWithSelector(TopKLoss):
    """Adds the selector's cross-entropy against the teacher's probabilities of the candidates."""

    def __init__(self, drafter: Drafter, head: Head, compiled: bool) -> None:
        super().__init__(drafter, head, compiled)
        self.selector = _selector_of(drafter)
        self._loss_with_selector = graph(_topk_loss_with_selector, compiled)

    def weighted_loss(
        self, hidden: Tensor, blocks: Blocks, student: Student, teacher: Teacher
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes = self.selector.codes(blocks.previous, student.tokens)
        return self._loss_with_selector(
            self.head, self.selector, hidden, codes, student, teacher, blocks.label, blocks.valid
        )


def _topk_loss_with_selector(
    head: Head,
    selector: Selector,
    hidden: Tensor,
    codes: tuple[Tensor, ...],
    student: Student,
    teacher: Teacher,
    label: Tensor,
    valid: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    loss, scores, p = distill(head, hidden, student, teacher)
    scores = scores + selector(hidden, *codes)
    # Probability outside the candidates counts as a blind guess. That has no gradient, but the loss falls with skill.
    missed = (1 - p.sum(-1)) * math.log(scores.shape[-1])
    loss = loss - (p * scores.log_softmax(-1)).sum(-1) + missed
    return weigh(head, Distilled(loss, scores, p), student, teacher, label, valid)


class DFlash2(DFlash):
    name = "dflash2"

    # The architecture.

    grows_from = DFlash.name

    def new_spec_fields(self, facts: TargetFacts) -> dict[str, Any]:
        if facts.hidden_size % DrafterSpec.conv_group:
            raise UserError(
                f"drafter.kind=dflash2 needs a target whose hidden size is a multiple of {DrafterSpec.conv_group}, but "
                f"this target's is {facts.hidden_size}. Choose another drafter.kind."
            )
        # Engines scale and cap the logits of this kind alone.
        return {"rank": RANK, "logit_scale": facts.logit_scale, "logit_cap": facts.logit_cap}

    def inherited_fields(self, start: DrafterSpec) -> list[str]:
        names = [*super().inherited_fields(start), "logit_cap"]
        if start.kind == self.name:
            names += ["candidates", "conv_lags", "conv_group"]
            if self.can_reuse_heads(start):
                names += ["rank"]
        return names

    def new_convolution(self, spec: DrafterSpec) -> nn.Module:
        return Convolution(spec)

    def new_heads(self, spec: DrafterSpec) -> dict[str, nn.Module | None]:
        return {"candidate_selector": Selector(spec)}

    # Training.

    dense_loss = DenseLossWithSelector
    topk_loss = TopKLossWithSelector
    adamw_only = ("_codebook",)

    def start_heads(self, drafter: Drafter, token_components: Callable[[int], Tensor]) -> None:
        selector = _selector_of(drafter)
        codes = CODE_STD * token_components(drafter.spec.rank)
        selector.predecessor_codebook.copy_(codes)
        selector.successor_codebook.copy_(codes)
        selector.hidden_projection.weight.zero_()

    def normuon_rate(self, name: str) -> float:
        return CONVOLUTION_RATE if "kernel_projection" in name else 1.0

    # Choosing tokens.

    def condition(self, drafter: Drafter, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        """The candidates get the selector's scores, and all other tokens -inf."""
        selector = _selector_of(drafter)
        candidates = Grouped.of(logits).top_k(drafter.spec.candidates)
        scores = logits.gather(1, candidates) + selector(hidden, *selector.codes(previous, candidates))
        return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)

    def choose_tokens(self, drafter: Drafter, logits: Tensor, hidden: Tensor, anchor: Tensor, pick: Pick) -> Tensor:
        return self.choose_left_to_right(drafter, logits, hidden, anchor, pick)

    # Exporting and importing.

    architectures = ("DFlash2DraftModel", "Qwen3DFlash2DraftModel")
    config_keys = tuple(_CONFIG_KEYS.values())
    head_names = ("candidate_selector",)
    token_tables = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")

    def nested_config(self, spec: DrafterSpec) -> dict[str, Any]:
        return {key: getattr(spec, field) for field, key in _CONFIG_KEYS.items()}

    def has_its_keys(self, config: Mapping[str, Any]) -> bool:
        return "selector_rank" in config["dflash_config"]

    def read_config(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        return {field: flat[key] for field, key in _CONFIG_KEYS.items()}

    def tensor_name(self, stored: str) -> str:
        return stored.replace("_codebook.weight", "_codebook")

    def can_reuse_heads(self, spec: DrafterSpec) -> bool:
        return spec.rank > 0

    def fold_logit_scale(self, spec: DrafterSpec, weights: dict[str, Tensor]) -> tuple[DrafterSpec, dict[str, Tensor]]:
        """Engines apply both the scale and the cap, so nothing is folded."""
        return spec, weights

    # What it costs.

    kept_activations = 6

    def convolution_size(self, spec: DrafterSpec) -> int:
        """A layer has two convolutions, and each has two sides."""
        return 4 * spec.conv_lags * spec.hidden_size // spec.conv_group

    # How engines serve it.

    embedding_scale_ignored = "SGLang ignores"
    needs_vllm_v2 = True
    vllm_notes = ("Run vllm download-kernels once, or its first start may compile a top-k kernel for 20 minutes.",)
    llama_cpp_samples = True

    def llama_cpp_warnings(self, config: Mapping[str, Any]) -> list[str]:
        candidates = config["dflash_config"]["selector_top_k"]
        least = candidates * (candidates + 1)
        if config["hidden_size"] >= least:
            return []
        return [f"llama.cpp cannot load a DFlash2 drafter that is narrower than {least}, as this one is."]
