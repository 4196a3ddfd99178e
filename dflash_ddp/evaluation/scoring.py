"""A drafter's rounds on the target's answers, without decoding.

Speculative decoding keeps the target's distribution, so its answer can be drawn first. Given that answer, the draft at
token x stood with chance min(1, q(x) / p(x)): in greedy decoding, if it was x. So every position is drafted side by
side, each draft is judged by that chance, and the rounds are walked.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress
from dflash_ddp.core.devices import to_device
from dflash_ddp.core.feature_layout import FeatureLayout
from dflash_ddp.core.row import Row
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.drafter.blocks import eligible_anchors, place_blocks
from dflash_ddp.drafter.drafting import Drafting, KVCache
from dflash_ddp.drafter.model import Drafter, DrafterInput
from dflash_ddp.drafter.rounds import walk_rounds
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.decoding import draft_sampler
from dflash_ddp.evaluation.kept_answers import draws_for, sampler_of
from dflash_ddp.evaluation.prompts import Case, Turn
from dflash_ddp.target.checking import Sample
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.taps import any_length_attention

ROW_TOKENS = 8192  # that the target reads at once, unless one turn has more
Rounds = list[list[int]]  # of one answer: for each number of drafts, the tokens that each round gains


def draft_counts(settings: Settings, spec: DrafterSpec) -> list[int]:
    """Rising, with the whole block's last."""
    return sorted({min(count, spec.drafts) for count in (*settings.evaluate.drafts, spec.drafts)})


def as_sample(turn: Turn) -> Sample:
    ids = np.array(turn.prompt + turn.answer)
    return ids, np.arange(len(ids)) >= len(turn.prompt)


class Scorer:
    """Nothing is compiled or in FP8, so it judges all drafters alike."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary, sampler: Sampler, counts: Sequence[int]) -> None:
        self.drafting, self.vocabulary, self.spec = Drafting(drafter, vocabulary), vocabulary, drafter.spec
        self.sampler, self.picker, self.counts = sampler, draft_sampler(sampler), counts
        final_layer = self.spec.target_layers - 1 if sampler.temperature else None  # It gives p.
        self.layout = FeatureLayout(
            tuple(self.spec.target_layer_ids), final_layer, self.spec.hidden_size, vocabulary.head.dtype
        )
        self.device, self.slots = vocabulary.head.device, 1024  # in a pass, whose attention and logits are dense
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            self.slots = min(4096, memory // (320 * self.spec.vocab_size))

    @torch.no_grad()
    def rounds(self, row: Row, features: Tensor, draws: np.ndarray) -> list[Rounds]:
        """For each conversation of the row. `draws` [tokens] decide, under sampling, which drafts stand."""
        anchors, spec = eligible_anchors(row), self.spec
        if not len(anchors):
            return [[[] for _ in self.counts] for _ in row.lengths]
        with any_length_attention():
            bars = self._bars(row, features, draws) if self.sampler.temperature else None
            if all(map(spec.is_causal, spec.windows)):  # No slot sees a later one.
                whole = self._accepted(row, anchors, features, bars, max(self.counts))
                accepted = [whole.clamp(max=count) for count in self.counts]
            else:
                accepted = [self._accepted(row, anchors, features, bars, count) for count in self.counts]
        at, kept = anchors.tolist(), torch.stack(accepted).tolist()
        bounds = np.searchsorted(at, [0, *accumulate(row.lengths)])
        return [
            [walk_rounds(dict(zip(at[low:high], each[low:high], strict=True))) for each in kept]
            for low, high in pairwise(bounds)
        ]

    def _bars(self, row: Row, features: Tensor, draws: np.ndarray) -> Tensor:
        """[tokens]: what q(x) must exceed. No walk judges a token twice, so one draw serves all blocks."""
        final_state, tokens = self.layout.final_state(features), to_device(row.token_ids, self.device)
        assert final_state is not None
        bars = to_device(torch.tensor(draws, dtype=torch.float32), self.device)
        for places in to_device(row.trainable.nonzero()[:, 0], self.device).split(self.slots):
            p = self.sampler.probabilities(self.vocabulary.logits(final_state[places - 1]))
            bars[places] *= p.gather(1, tokens[places, None])[:, 0]
        return bars

    def _accepted(self, row: Row, anchors: Tensor, features: Tensor, bars: Tensor | None, count: int) -> Tensor:
        """[anchors]: how many of `count` drafts stand."""
        slots, drafting, accepted = count + (not self.spec.from_anchor), self.drafting, []
        position = to_device(row.position, self.device)
        for part in anchors.split(max(1, self.slots // slots)):
            on_host = place_blocks(row, part, len(part), self.spec)
            reach = max(window or row.tokens for window in self.spec.windows)
            first = max(int(on_host.start[0]), int(part[0]) - reach)
            blocks, seen = on_host.to(self.device), slice(first, int(part[-1]))
            anchor, start = blocks.anchor - seen.start, blocks.start - seen.start
            given = DrafterInput(features[seen], position[seen], blocks.previous[:, 0], anchor, start, slots)
            hidden = drafting.drafter(given, drafting.vocabulary, KVCache()).flatten(0, 1)
            label, previous, before = (
                each[:, :count].flatten() for each in (blocks.label, blocks.previous, blocks.teacher)
            )
            logits = drafting.conditioned(drafting.logits(hidden), hidden, previous)
            if bars is None:
                stands = logits.argmax(-1) == label
            else:
                q = self.picker.probabilities(logits).gather(1, label[:, None])[:, 0]
                stands = q > bars[(before + 1).clamp(max=len(bars) - 1)]
            accepted.append((stands.view(-1, count) & blocks.valid[:, :count]).cumprod(1).sum(1))
        return torch.cat(accepted)


def new_scorer(settings: Settings, drafter: Drafter, vocabulary: Vocabulary) -> Scorer:
    return Scorer(drafter, vocabulary, sampler_of(settings), draft_counts(settings, drafter.spec))


def score_cases(
    settings: Settings, scorer: Scorer, cases: Sequence[Case], fill: Callable[[Row, Tensor], None]
) -> list[list[Rounds]]:
    """For each case and turn, without the repetitions of a loop. `fill` writes a row's features."""
    turns = [(case, turn.without_loop()) for case in cases for turn in case.turns]
    scored = list[Rounds]()
    progress = Progress("Scored", len(turns))
    for group in _in_rows(turns):
        samples = [as_sample(turn) for _, turn in group]
        row = Row.pack(samples, sum(len(ids) for ids, _ in samples))
        draws = [draws_for("verdict", settings, case, turn.prompt, sum(map(len, turn))) for case, turn in group]
        fill(row, features := scorer.layout.buffer(row.tokens, scorer.device))
        scored += scorer.rounds(row, features, np.concatenate(draws))
        progress.advance(len(group))
    return [scored[low:high] for low, high in pairwise([0, *accumulate(len(case.turns) for case in cases)])]


def _in_rows(turns: list[tuple[Case, Turn]]) -> Iterator[list[tuple[Case, Turn]]]:
    group, tokens = list[tuple[Case, Turn]](), 0
    for case, turn in turns:
        if group and tokens + sum(map(len, turn)) > ROW_TOKENS:
            yield group
            group, tokens = [], 0
        group.append((case, turn))
        tokens += sum(map(len, turn))
    if group:
        yield group
