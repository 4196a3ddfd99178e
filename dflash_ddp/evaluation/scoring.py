"""The scorer, which finds a drafter's rounds on the target's answers without decoding.

Speculative decoding keeps the target's distribution, so the answer can be drawn first. Given that answer, the draft at
token x was accepted with chance min(1, q(x) / p(x)), where p is the target's distribution and q is the drafter's. In
greedy decoding it was accepted if it was x. So every position is drafted side by side, each draft is judged by that
chance, and the rounds are walked.

The scorer does not know where its hidden states come from. `states_from_target` and `states_from_host` supply them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import Progress
from dflash_ddp.core.devices import to_device
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.records import FeatureLayout, Row, Vocabulary
from dflash_ddp.drafter.blocks import eligible_anchors, place_blocks
from dflash_ddp.drafter.drafting import Drafting, KVCache
from dflash_ddp.drafter.learner import walk_rounds
from dflash_ddp.drafter.model import Drafter, DrafterInput
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.answers import draws_for
from dflash_ddp.evaluation.decoding import draft_sampler
from dflash_ddp.evaluation.suites import Case, Turn
from dflash_ddp.features.host_states import HostStates, states_of
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.self_check import Sample, checked_target
from dflash_ddp.target.taps import any_length_attention
from dflash_ddp.target.vision import Vision

ROW_TOKENS = 8192  # The target reads so many tokens at once, unless one turn has more.

Rounds = list[list[int]]  # of one answer: for each number of drafts, the tokens that each round gains
FillFeatures = Callable[[Row, Tensor], None]  # It writes a row's features into a buffer, [tokens, width].


class Scorer:
    """It scores a drafter with each of `counts` draft tokens. Nothing is compiled or in FP8, so all are judged alike.

    Validation instead drafts with the training step's own compiled pass, which also takes a long row in chunks.
    """

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary, sampler: Sampler, counts: Sequence[int]) -> None:
        self.drafting = Drafting(drafter, vocabulary)
        self.vocabulary = vocabulary
        self.spec = drafter.spec
        self.sampler = sampler
        self.picker = draft_sampler(sampler)
        self.counts = counts
        self.device = vocabulary.head.device
        final_layer = self.spec.target_layers - 1 if sampler.temperature else None  # Its state gives p.
        self.layout = FeatureLayout(
            tuple(self.spec.target_layer_ids), final_layer, self.spec.hidden_size, vocabulary.head.dtype
        )
        self.slots = 1024  # A pass has only so many, since its attention and its logits are dense.
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            self.slots = min(4096, memory // (320 * self.spec.vocab_size))

    @torch.no_grad()
    def rounds(self, row: Row, fill: FillFeatures, draws: np.ndarray | None = None) -> list[Rounds]:
        """Score each conversation of the row. Under sampling, `draws` [tokens] decide which drafts are accepted."""
        features = self.layout.buffer(len(row.token_ids), self.device)
        fill(row, features)
        anchors = eligible_anchors(row)
        if not len(anchors):
            return [[[] for _ in self.counts] for _ in row.lengths]
        with any_length_attention():
            thresholds = self._thresholds(row, features, draws) if self.sampler.temperature else None
            if all(map(self.spec.is_causal, self.spec.windows)):  # No slot sees a later one, so one pass serves all.
                whole = self._accepted(row, anchors, features, thresholds, max(self.counts))
                accepted = [whole.clamp(max=count) for count in self.counts]
            else:
                accepted = [self._accepted(row, anchors, features, thresholds, count) for count in self.counts]

        places = anchors.tolist()
        by_count = torch.stack(accepted).tolist()
        conversations = []
        for low, high in pairwise(np.searchsorted(places, [0, *accumulate(row.lengths)])):
            by_anchor = [dict(zip(places[low:high], each[low:high], strict=True)) for each in by_count]
            conversations.append([walk_rounds(each) for each in by_anchor])
        return conversations

    def _thresholds(self, row: Row, features: Tensor, draws: np.ndarray | None) -> Tensor:
        """Return what q(x) must exceed, [tokens]. No walk judges a token twice, so one draw serves all blocks."""
        final_state = self.layout.final_state(features)
        assert final_state is not None and draws is not None
        tokens = to_device(row.token_ids, self.device)
        thresholds = to_device(torch.tensor(draws, dtype=torch.float32), self.device)
        for places in to_device(row.trainable.nonzero()[:, 0], self.device).split(self.slots):
            p = self.sampler.probabilities(self.vocabulary.logits(final_state[places - 1]))
            thresholds[places] *= p.gather(1, tokens[places, None])[:, 0]
        return thresholds

    def _accepted(self, row: Row, anchors: Tensor, features: Tensor, thresholds: Tensor | None, count: int) -> Tensor:
        """Return how many of `count` drafts are accepted at each anchor, [anchors]."""
        drafting = self.drafting
        slots = count if self.spec.from_anchor else count + 1
        reach = max(window or row.tokens for window in self.spec.windows)
        position = to_device(row.position, self.device)
        accepted = []
        for part in anchors.split(max(1, self.slots // slots)):
            on_host = place_blocks(row, part, len(part), self.spec)
            blocks = on_host.to(self.device)
            first = max(int(on_host.start[0]), int(part[0]) - reach)
            seen = slice(first, int(part[-1]))  # These blocks can attend to no other context.
            inputs = DrafterInput(
                features[seen],
                position[seen],
                blocks.previous[:, 0],
                blocks.anchor - first,
                blocks.start - first,
                slots,
            )
            hidden = drafting.drafter(inputs, drafting.vocabulary, KVCache()).flatten(0, 1)
            label = blocks.label[:, :count].flatten()
            logits = drafting.conditioned(drafting.logits(hidden), hidden, blocks.previous[:, :count].flatten())
            if thresholds is None:
                passes = logits.argmax(-1) == label
            else:
                q = self.picker.probabilities(logits).gather(1, label[:, None])[:, 0]
                label_place = blocks.teacher[:, :count].flatten() + 1
                passes = q > thresholds[label_place.clamp(max=len(thresholds) - 1)]
            accepted.append((passes.view(-1, count) & blocks.valid[:, :count]).cumprod(1).sum(1))
        return torch.cat(accepted)


def states_from_target(
    scorer: Scorer, target: TargetSettings, model: Any, samples: Sequence[Sample], vision: Vision | None = None
) -> FillFeatures:
    """Take the hidden states from a loaded target, once it has passed its self-check on `samples`."""
    checked, _ = checked_target(model, load_facts(target), scorer.layout.layers, samples, vision=vision)
    return checked.features


def states_from_host(
    scorer: Scorer, states: HostStates, stored_as: Callable[[np.ndarray], np.ndarray] = lambda ids: ids
) -> FillFeatures:
    """Take the hidden states from servers or files. `stored_as` gives the conversation that a turn is the start of."""

    def fill(row: Row, features: Tensor) -> None:
        for ids, part in zip(row.token_ids.split(row.lengths), features.split(row.lengths), strict=True):
            whole = states_of(states, scorer.layout.layers, scorer.vocabulary.head, stored_as(ids.numpy()))
            part.copy_(whole[: len(ids)].flatten(1))

    return fill


def score_cases(settings: Settings, scorer: Scorer, cases: Sequence[Case], fill: FillFeatures) -> list[list[Rounds]]:
    """Return the rounds of each turn of each case. The repetitions of a loop are not scored."""
    turns = [(case, turn.without_loop()) for case in cases for turn in case.turns]
    progress = Progress("Scored", len(turns))
    by_turn: list[Rounds] = []
    for group in _group_into_rows(turns):
        row = Row.pack([as_sample(turn) for _, turn in group], sum(turn.tokens for _, turn in group))
        draws = [draws_for("verdict", settings.seed, case, turn.prompt, turn.tokens) for case, turn in group]
        by_turn += scorer.rounds(row, fill, np.concatenate(draws))
        progress.advance(len(group))
    remaining = iter(by_turn)
    return [list(islice(remaining, len(case.turns))) for case in cases]


def draft_counts(asked: Sequence[int], spec: DrafterSpec) -> list[int]:
    """Return the numbers of draft tokens to score, in rising order. The last is that of the whole block."""
    return sorted({min(count, spec.drafts) for count in (*asked, spec.drafts)})


def as_sample(turn: Turn) -> Sample:
    ids = np.array(turn.prompt + turn.answer)
    return ids, np.arange(len(ids)) >= len(turn.prompt)


def _group_into_rows(turns: list[tuple[Case, Turn]]) -> Iterator[list[tuple[Case, Turn]]]:
    group: list[tuple[Case, Turn]] = []
    tokens = 0
    for case, turn in turns:
        if group and tokens + turn.tokens > ROW_TOKENS:
            yield group
            group = []
            tokens = 0
        group.append((case, turn))
        tokens += turn.tokens
    if group:
        yield group
