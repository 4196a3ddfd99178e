"""From the scored rounds to an evaluation's result, with 95% confidence intervals over conversations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import config_of, locate, read_spec
from dflash_ddp.drafter.round_cost import break_even
from dflash_ddp.evaluation.answers import AnswerStore
from dflash_ddp.evaluation.decoding import Decoded
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.scoring import Rounds
from dflash_ddp.evaluation.suites import Case, Suite, cases_of
from dflash_ddp.evaluation.trained_prompts import drafter_checksum
from dflash_ddp.images.marks import has_images
from dflash_ddp.reporting.evaluations import interval_around, ratio_and_influence, standard_error

SHOWN_SAMPLES = 4  # The report shows so many decoded answers.
SHORTEST_CONTEXT = 256  # The first range of context lengths ends here, and each later range ends at twice the last.
WHOLE_BLOCK = -1  # This is the whole block's place among the numbers of drafts.


@dataclass(frozen=True)
class Measured:
    """What was found for the cases of all suites, which are numbered one suite after another."""

    counts: list[int]  # the numbers of drafts
    rounds: list[list[Rounds]]  # of each turn of each case
    decoded: dict[int, Decoded]  # the cases that were really decoded, by their place
    device: str
    scoring_seconds: float


class Scored(NamedTuple):
    case: Case
    turns: list[Rounds]

    def gains(self, place: int = WHOLE_BLOCK) -> np.ndarray:
        """Return the tokens that each round gains. `place` is a place among the numbers of drafts."""
        return np.array([gained for turn in self.turns for gained in turn[place]], np.int64)

    def contexts(self) -> np.ndarray:
        """Return the number of tokens before each round, with the whole block."""
        lengths = []
        for turn, rounds in zip(self.case.turns, self.turns, strict=True):
            lengths.append(len(turn.prompt) + np.cumsum([1, *rounds[WHOLE_BLOCK]])[:-1])
        return np.concatenate(lengths)


def evaluation_of(store: AnswerStore, drafter: str | Path, suites: list[Suite], measured: Measured) -> Evaluation:
    """Make the result from the answered suites and from what was measured on them."""
    settings = store.settings
    keys = settings.evaluate
    facts = load_facts(settings.target)
    spec = read_spec(drafter, facts)
    scored = [Scored(case, rounds) for case, rounds in zip(cases_of(suites), measured.rounds, strict=True)]
    whole = totals(scored)
    drafts = by_drafts(scored, measured.counts)
    for each in drafts:
        each["estimated_break_even"] = break_even(facts, spec, each["drafts"])
    remaining = iter(scored)
    by_suite = [
        _suite_result(store, suite, list(islice(remaining, len(suite.cases))), measured.counts) for suite in suites
    ]

    decoded = list(measured.decoded.values())
    tokens = sum(sum(each.rounds) for each in decoded)
    plain_tokens = sum(each.plain_tokens for each in decoded)
    inputs = inputs_of(store, drafter, suites)
    label = _drafter_label(drafter)
    known = suites[0].training_known
    return Evaluation(
        acceptance_length=whole["acceptance_length"],
        interval=whole["interval"],
        prompts=whole["prompts"],
        rounds=whole["rounds"],
        by_position=drafts[WHOLE_BLOCK]["by_position"],
        tokens_per_second=tokens / sum(each.seconds for each in decoded) if tokens else None,
        plain_tokens_per_second=plain_tokens / sum(each.plain_seconds for each in decoded) if plain_tokens else None,
        identical=float(np.mean([each.identical for each in decoded])) if decoded and not keys.temperature else None,
        temperature=keys.temperature,
        max_new_tokens=keys.max_new_tokens,
        target=settings.target.name,
        drafter=str(drafter),
        inputs=inputs,
        samples=[each.sample for each in decoded[:SHOWN_SAMPLES]],
        drafter_checksum=drafter_checksum(drafter),
        drafter_config=digest(config_of(drafter)),
        name=_default_name(label, suites, inputs),
        drafter_label=label,
        settings={
            "top_p": keys.top_p,
            "top_k": keys.top_k,
            "seed": settings.seed,
            "device": measured.device,
            "thinking": settings.data.thinking,
            "template_kwargs": settings.data.template_kwargs,
            "revision": settings.target.revision,
        },
        suites=by_suite,
        by_images=by_images(scored),
        by_context=by_context(scored),
        by_drafts=drafts,
        longest=max(turn.tokens for suite in suites for turn in suite.turns),
        decoded=_decoding_beside_scoring(scored, measured.decoded) if tokens else None,
        scoring_seconds=measured.scoring_seconds,
        target_fingerprint=store.fingerprint,
        trained_on=None if known == "none" else sum(suite.trained_on for suite in suites),
        training_known=known,
        cut_answers=sum(each["cut_answers"] for each in by_suite),
        looping_answers=sum(each["looping_answers"] for each in by_suite),
        estimated_break_even=drafts[WHOLE_BLOCK]["estimated_break_even"],
    )


def inputs_of(store: AnswerStore, drafter: str | Path, suites: list[Suite]) -> str:
    """Return a digest of the answers, their categories and the drafter. Two results of one thing share it."""
    data = [(store.key(suite), [case.category for case in suite.cases]) for suite in suites]
    return digest([data, drafter_checksum(drafter), config_of(drafter)])


def acceptance(gains: Sequence[np.ndarray]) -> dict[str, Any]:
    """Return the acceptance length. `gains` has an array for each conversation, whose rounds are not independent."""
    gains = [each for each in gains if len(each)]
    if not gains:
        return {"acceptance_length": None, "interval": None, "rounds": 0}
    rounds = [len(each) for each in gains]
    length, influence = ratio_and_influence([each.sum() for each in gains], rounds)
    return {"acceptance_length": length, "interval": interval_around(length, influence), "rounds": sum(rounds)}


def totals(scored: Sequence[Scored]) -> dict[str, Any]:
    """Return the acceptance length with the whole block, and how much it was measured on."""
    means = [np.mean(turn[WHOLE_BLOCK]) for each in scored for turn in each.turns if turn[WHOLE_BLOCK]]
    return acceptance(_gains_of(scored)) | {
        "conversations": len(scored),
        "prompts": sum(len(each.turns) for each in scored),
        "mean_of_prompts": float(np.mean(means)) if means else None,
    }


def by_conversation(scored: Sequence[Scored]) -> list[list[int]]:
    """Return the tokens and the rounds of each distinct conversation, by which two drafters' results are paired."""
    return [[int(gains.sum()), len(gains)] for gains in _gains_of(scored)]


def by_category(scored: Sequence[Scored]) -> list[dict[str, Any]]:
    groups: dict[str | None, list[Scored]] = {}
    for each in scored:
        groups.setdefault(each.case.category, []).append(each)
    if not any(groups):
        return []
    return [{"category": name} | totals(group) for name, group in groups.items()]


def by_images(scored: Sequence[Scored]) -> list[dict[str, Any]]:
    """Return the totals for the prompts with images and for those without. It is empty if no prompt has an image."""
    groups: dict[bool, list[Scored]] = {True: [], False: []}
    for each in scored:
        for wanted, group in groups.items():
            places = [place for place, turn in enumerate(each.case.turns) if has_images(turn.prompt) == wanted]
            if places:
                case = replace(each.case, turns=[each.case.turns[place] for place in places])
                group.append(Scored(case, [each.turns[place] for place in places]))
    return [{"images": wanted} | totals(group) for wanted, group in groups.items() if group and groups[True]]


def by_context(scored: Sequence[Scored]) -> list[dict[str, Any]]:
    """Return the acceptance length in each range of context lengths. A range includes `least`, but not `below`."""
    rounds = [(each.gains(), each.contexts()) for each in scored]
    ranges = []
    least = 0
    while any((contexts >= least).any() for _, contexts in rounds):
        below = max(SHORTEST_CONTEXT, 2 * least)
        in_range = [gains[(least <= contexts) & (contexts < below)] for gains, contexts in rounds]
        within = acceptance(_pool_copies(scored, in_range))
        if within["rounds"]:
            ranges.append({"least": least, "below": below} | within)
        least = below
    return ranges


def by_drafts(scored: Sequence[Scored], counts: Sequence[int]) -> list[dict[str, Any]]:
    results = []
    for place, count in enumerate(counts):
        gains = _gains_of(scored, place)
        results.append({"drafts": count} | acceptance(gains) | _by_position(gains, count))
    return results


def _by_position(gains: Sequence[np.ndarray], drafts: int) -> dict[str, Any]:
    """Return the share of the rounds that keep each draft, and the standard error of each share."""
    gains = [each for each in gains if len(each)]
    rounds = [len(each) for each in gains]
    shares = []
    errors = []
    if gains:
        for position in range(1, drafts + 1):
            share, influence = ratio_and_influence([(each > position).sum() for each in gains], rounds)
            shares.append(share)
            errors.append(standard_error(influence))
    return {"by_position": shares, "position_errors": errors}


def _gains_of(scored: Sequence[Scored], place: int = WHOLE_BLOCK) -> list[np.ndarray]:
    return _pool_copies(scored, [each.gains(place) for each in scored])


def _pool_copies(scored: Sequence[Scored], gains: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Join the gains of each conversation's copies. A copy is no further evidence, and must narrow no interval."""
    groups: dict[tuple, list[np.ndarray]] = {}
    for each, gained in zip(scored, gains, strict=True):
        prompts = tuple(tuple(turn.prompt) for turn in each.case.turns)
        groups.setdefault(prompts, []).append(gained)
    return [np.concatenate(group) for group in groups.values()]


def _suite_result(store: AnswerStore, suite: Suite, scored: list[Scored], counts: list[int]) -> dict[str, Any]:
    return {
        "name": suite.name,
        "source": suite.source,
        "questions": store.questions(suite),
        "answers": store.key(suite),
        **totals(scored),
        "trained_on": None if suite.training_known == "none" else suite.trained_on,
        "cut_answers": store.cut_answers(suite),
        "looping_answers": sum(turn.without_loop() != turn for turn in suite.turns),
        "by_category": by_category(scored),
        "by_conversation": by_conversation(scored),
        "by_drafts": [{"drafts": count} | acceptance(_gains_of(scored, place)) for place, count in enumerate(counts)],
    }


def _decoding_beside_scoring(scored: list[Scored], decoded: dict[int, Decoded]) -> dict[str, Any]:
    """Compare real decoding with the scorer's exact count, which is cut to as many tokens as were decoded."""
    tokens = 0
    rounds = 0
    same_text = True
    for place, real in decoded.items():
        gains = scored[place].turns[0][WHOLE_BLOCK]
        count = sum(real.rounds)
        tokens += min(count, sum(gains))
        round_starts = np.cumsum([0, *gains])[:-1]
        rounds += int((round_starts < count).sum())
        if scored[place].case.turns[0].answer[: count + 1] != real.tokens:
            same_text = False
    return {
        "prompts": len(decoded),
        "acceptance_length": float(np.mean([gained for real in decoded.values() for gained in real.rounds])),
        "exact": tokens / rounds if rounds else None,
        "same_text": same_text,
    }


def _drafter_label(drafter: str | Path) -> str:
    """Return a drafter's hub name or its folder's name. A run's export is called after that run."""
    export = locate(drafter, weights=False)
    if not Path(drafter).expanduser().exists():
        return str(drafter)
    folder = export.path.resolve()
    run = RunDir(folder.parent)
    name = run.path.name if folder in (run.export.path, run.previous_export.path) else folder.name
    provenance = read_provenance(export)
    return f"{name} step {provenance.step}" if provenance and provenance.step else name


def _default_name(label: str, suites: list[Suite], inputs: str) -> str:
    names = "+".join(suite.name for suite in suites)
    words = re.sub(r"[^\w.+]+", "-", f"{label[-40:]} {names[:40]}").strip("-.")
    return f"{words}-{inputs[:6]}"
