"""From what the ranks found to an evaluation's result."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.core.files import digest, read_json
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import locate, read_spec
from dflash_ddp.drafter.round_cost import break_even
from dflash_ddp.evaluation import breakdown
from dflash_ddp.evaluation.answer_store import AnswerStore
from dflash_ddp.evaluation.breakdown import Scored
from dflash_ddp.evaluation.prompts import Suite
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.run_prompts import drafter_checksum
from dflash_ddp.evaluation.spot_check import Decoded

SAMPLES = 4  # that the report shows


@dataclass(frozen=True)
class Measured:
    """What the ranks found."""

    counts: list[int]  # the numbers of drafts
    scored: list[Scored]  # each suite's cases in turn
    decoded: list[tuple[Scored, Decoded]]
    device: str
    scoring_seconds: float


def inputs_of(store: AnswerStore, drafter: str | Path, suites: list[Suite]) -> str:
    data = [(store.key(suite), [case.category for case in suite.cases]) for suite in suites]
    return digest([data, drafter_checksum(drafter), read_json(locate(drafter).config)])


def evaluation_of(store: AnswerStore, drafter: str | Path, suites: list[Suite], measured: Measured) -> Evaluation:
    settings = store.settings
    keys, scored, decoded = settings.evaluate, measured.scored, [each for _, each in measured.decoded]
    whole, facts = breakdown.summary(scored), load_facts(settings.target)
    spec = read_spec(drafter, facts)
    by_drafts: list[dict[str, Any]] = [
        each | {"estimated_break_even": break_even(facts, spec, each["drafts"])}
        for each in breakdown.by_drafts(scored, measured.counts)
    ]
    tokens, plain_tokens = sum(sum(each.rounds) for each in decoded), sum(each.plain_tokens for each in decoded)
    inputs, label = inputs_of(store, drafter, suites), _label(drafter)
    described = re.sub(r"[^\w.+]+", "-", f"{label[-40:]} {'+'.join(suite.name for suite in suites)[:40]}").strip("-.")
    how = {"top_p": keys.top_p, "top_k": keys.top_k, "seed": settings.seed, "device": measured.device}
    how |= {"thinking": settings.data.thinking, "template_kwargs": settings.data.template_kwargs}
    by_suite = list(_by_suite(store, suites, iter(scored), measured.counts))
    known = suites[0].training_known
    return Evaluation(
        **{name: whole[name] for name in ("acceptance_length", "interval", "prompts", "rounds")},
        by_position=by_drafts[-1]["by_position"],
        tokens_per_second=tokens / sum(each.seconds for each in decoded) if tokens else None,
        plain_tokens_per_second=plain_tokens / sum(each.plain_seconds for each in decoded) if plain_tokens else None,
        identical=float(np.mean([each.identical for each in decoded])) if decoded and not keys.temperature else None,
        temperature=keys.temperature,
        max_new_tokens=keys.max_new_tokens,
        target=settings.target.name,
        drafter=str(drafter),
        inputs=inputs,
        samples=[each.sample for each in decoded[:SAMPLES]],
        drafter_checksum=drafter_checksum(drafter),
        drafter_config=digest(read_json(locate(drafter).config)),
        name=f"{described}-{inputs[:6]}",
        drafter_label=label,
        settings=how | {"revision": settings.target.revision},
        suites=by_suite,
        by_context=breakdown.by_context(scored),
        by_drafts=by_drafts,
        longest=max(sum(map(len, turn)) for each in scored for turn in each.case.turns),
        decoded=_beside_exact(measured.decoded) if tokens else None,
        scoring_seconds=measured.scoring_seconds,
        target_fingerprint=store.fingerprint,
        trained_on=None if known == "none" else sum(suite.trained_on for suite in suites),
        training_known=known,
        cut_answers=sum(each["cut_answers"] for each in by_suite),
        looping_answers=sum(each["looping_answers"] for each in by_suite),
        estimated_break_even=by_drafts[-1]["estimated_break_even"],
    )


def _by_suite(
    store: AnswerStore, suites: list[Suite], scored: Iterator[Scored], drafts: list[int]
) -> Iterator[dict[str, Any]]:
    for suite in suites:
        own = [next(scored) for _ in suite.cases]
        about = {"name": suite.name, "source": suite.source, "questions": store.questions(suite)}
        cases = [each.case for each in own]
        counts = {
            "trained_on": None if suite.training_known == "none" else suite.trained_on,
            "cut_answers": store.cut_answers(cases),
            "looping_answers": sum(turn.without_loop() != turn for case in cases for turn in case.turns),
        }
        parts = {"by_category": breakdown.by_category(own), "by_conversation": breakdown.by_conversation(own)}
        parts["by_drafts"] = breakdown.lengths_by_drafts(own, drafts)
        yield about | {"answers": store.key(suite)} | breakdown.summary(own) | counts | parts


def _label(drafter: str | Path) -> str:
    """A hub name, or a folder's. An export is called after its run."""
    export = locate(drafter, weights=False)
    if export.path != Path(drafter).expanduser():
        return str(drafter)
    folder, made = export.path.resolve(), read_provenance(export)
    in_run = folder in (RunDir(folder.parent).export.path, RunDir(folder.parent).previous_export.path)
    return (folder.parent if in_run else folder).name + (f" step {made.step}" if made and made.step else "")


def _beside_exact(pairs: list[tuple[Scored, Decoded]]) -> dict[str, Any]:
    """The exact count is cut to as many tokens as were decoded."""
    tokens, rounds, same_text = 0, 0, True
    for scored, decoded in pairs:
        gains, count = scored.turns[0][-1], sum(decoded.rounds)
        tokens += min(count, sum(gains))
        rounds += int((np.cumsum([0, *gains])[:-1] < count).sum())
        same_text &= scored.case.turns[0].answer[: count + 1] == decoded.tokens
    length = float(np.mean([gained for _, decoded in pairs for gained in decoded.rounds]))
    return {
        "prompts": len(pairs),
        "acceptance_length": length,
        "exact": tokens / rounds if rounds else None,
        "same_text": same_text,
    }
