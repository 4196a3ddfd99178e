"""An evaluation's result: what it holds, its name, and its files."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import checksum, digest, read_json, unused_name, write_json, writing
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import locate
from dflash_ddp.evaluation import breakdown
from dflash_ddp.evaluation.breakdown import Scored
from dflash_ddp.evaluation.kept_answers import answers_key, questions_digest
from dflash_ddp.evaluation.prompts import Suite
from dflash_ddp.evaluation.spot_check import Decoded
from dflash_ddp.reporting.evaluations import FORMAT_VERSION, read_result, read_results
from dflash_ddp.reporting.tables import advice, result_tables

SAMPLES = 4  # that the report shows
DECODED_WITHIN = 0.1  # of the exact acceptance length, on the same text. bf16's ties explain less than this.


@dataclass(frozen=True)
class Evaluation:
    """docs/reference.md explains the fields. The results are None where no answer had a second token."""

    acceptance_length: float | None
    by_position: list[float]
    tokens_per_second: float | None
    plain_tokens_per_second: float | None
    identical: float | None
    prompts: int
    rounds: int
    temperature: float
    max_new_tokens: int
    target: str
    drafter: str
    inputs: str  # a digest of all that was asked
    samples: list[dict[str, Any]]
    drafter_checksum: str | None = None
    served: dict[str, Any] | None = None
    name: str = ""
    written: str = ""
    drafter_label: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    interval: list[float] | None = None
    suites: list[dict[str, Any]] = field(default_factory=list)
    by_context: list[dict[str, Any]] = field(default_factory=list)
    by_drafts: list[dict[str, Any]] = field(default_factory=list)
    longest: int = 0  # tokens of a prompt and its answer
    decoded: dict[str, Any] | None = None
    scoring_seconds: float | None = None
    servers: list[dict[str, Any]] = field(default_factory=list)
    speedups: list[dict[str, Any]] = field(default_factory=list)
    recommended: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Evaluation":
        return cls(**{each.name: found[each.name] for each in fields(cls) if each.name in found})


@dataclass(frozen=True)
class Measured:
    """What the ranks found."""

    counts: list[int]  # the numbers of drafts
    scored: list[Scored]  # each suite's cases in turn
    decoded: list[tuple[Scored, Decoded]]
    device: str
    scoring_seconds: float


def read_evaluation(run: RunDir) -> Evaluation | None:
    """The latest."""
    return Evaluation.from_json(found) if (found := read_result(run.evaluation)) else None


def kept_evaluation(run: RunDir, inputs: str) -> Evaluation | None:
    """The last that answered this very question."""
    return next((Evaluation.from_json(each) for each in reversed(read_results(run)) if each["inputs"] == inputs), None)


def inputs_of(settings: Settings, drafter: str | Path, suites: list[Suite]) -> str:
    data = [(answers_key(settings, suite), [case.category for case in suite.cases]) for suite in suites]
    return digest([data, _checksum(drafter), read_json(locate(drafter).config)])


def evaluation_of(settings: Settings, drafter: str | Path, suites: list[Suite], measured: Measured) -> Evaluation:
    keys, scored, rest, parts = settings.evaluate, measured.scored, iter(measured.scored), []
    for suite in suites:
        own, about = [next(rest) for _ in suite.cases], {"name": suite.name, "source": suite.source}
        about["questions"] = questions_digest(settings, suite)
        parts.append(about | breakdown.summary(own) | {"by_category": breakdown.by_category(own)})
    whole, by_drafts = breakdown.summary(scored), breakdown.by_drafts(scored, measured.counts)
    decoded, inputs, label = (
        [each for _, each in measured.decoded],
        inputs_of(settings, drafter, suites),
        _label(drafter),
    )
    tokens, plain_tokens = sum(sum(each.rounds) for each in decoded), sum(each.plain_tokens for each in decoded)
    described = re.sub(r"[^\w.+]+", "-", f"{label[-40:]} {'+'.join(suite.name for suite in suites)[:40]}").strip("-.")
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
        drafter_checksum=_checksum(drafter),
        name=f"{described}-{inputs[:6]}",
        drafter_label=label,
        settings={"top_p": keys.top_p, "top_k": keys.top_k, "seed": settings.seed, "device": measured.device}
        | {name: getattr(settings.data, name) for name in ("thinking", "template_kwargs")}
        | {"revision": settings.target.revision},
        suites=parts,
        by_context=breakdown.by_context(scored),
        by_drafts=by_drafts,
        longest=max(sum(map(len, turn)) for each in scored for turn in each.case.turns),
        decoded=_beside_exact(measured.decoded) if tokens else None,
        scoring_seconds=measured.scoring_seconds,
    )


def write_evaluation(settings: Settings, found: Evaluation) -> Evaluation:
    """Under its name, and as the latest. No result of another question is lost."""
    run, kept = settings.run_dir, kept_evaluation(settings.run_dir, found.inputs)
    if kept and not found.servers:
        found = replace(
            found, **{name: getattr(kept, name) for name in ("served", "servers", "speedups", "recommended")}
        )
    name = settings.evaluate.name or (kept or found).name
    found = replace(found, name=name, written=datetime.now(UTC).isoformat())
    for result in read_results(run):
        path = run.named_evaluation(result["name"])
        if result["name"] == name and result["inputs"] != found.inputs:
            path = unused_name(path, path.suffix)
            log.warning(f"Another evaluation was named {name}. It is kept in {path}.")
        if not path.exists():  # An earlier release kept its results only as the latest two.
            write_json(path, result | {"name": path.stem})
    written = {"format_version": FORMAT_VERSION} | asdict(found)
    if found.served is None:
        del written["served"]
    write_json(run.named_evaluation(name), written)
    if run.evaluation.exists() and read_json(run.evaluation)["inputs"] != found.inputs:
        with writing(run.path):
            run.evaluation.replace(run.previous_evaluation)
    write_json(run.evaluation, written)
    return found


def _checksum(drafter: str | Path) -> str:
    sums = [checksum(file) for file in sorted(locate(drafter).path.glob("*.safetensors"))]
    return sums[0] if len(sums) == 1 else digest(sums)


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


def announce(run: RunDir, found: Evaluation) -> None:
    log.info(f"Wrote {run.named_evaluation(found.name)}")
    if not found.rounds:
        log.warning("The target ended every answer at its first token, so nothing was drafted. Check the prompts.")
        return
    log.info(
        f"Acceptance length {found.acceptance_length:.2f} ({found.rounds:,} rounds on {found.prompts:,} prompts, "
        f"temperature {found.temperature:g}, scored in {found.scoring_seconds:.1f} s)"
    )
    log.info("Share of rounds that keep draft 1, 2, ...: " + " ".join(f"{kept:.2f}" for kept in found.by_position))
    if (decoded := found.decoded) and (speed := found.tokens_per_second) and (plain := found.plain_tokens_per_second):
        log.info(
            f"Really decoded, {decoded['prompts']} of them reach {decoded['acceptance_length']:.2f}, at {speed:.1f} "
            f"tokens/s with the drafter and {plain:.1f} without (speedup {speed / plain:.2f}x in transformers)"
        )
        greedy_alike = decoded["same_text"] and not found.temperature
        if greedy_alike and abs(decoded["acceptance_length"] / decoded["exact"] - 1) > DECODED_WITHIN:
            log.warning(f"The exact count gives {decoded['exact']:.2f} on the same text, so one of the two is wrong.")
    if found.identical is not None:
        why = "; bf16 may flip near-ties between two tokens" if found.settings["device"] == "cuda" else ""
        log.info(f"{found.identical:.0%} of those answers equal plain greedy decoding{why}")
    tables = [table.text() for table in result_tables(asdict(found))]
    log.info("\n\n".join(["", *tables]).removeprefix("\n") + "\n")
    for recommended in found.recommended:
        log.info(advice(recommended))
    if any(each["drafts"] and each["loads"] for each in found.servers) and not found.speedups:
        log.info("For the speedup, run this again with evaluate.baseline_url, a server without the drafter.")
