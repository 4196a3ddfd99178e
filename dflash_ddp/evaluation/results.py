"""evaluation.json, and what is said of it."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import checksum, digest, read_json, write_json, writing
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.drafter.importing import locate

SERVED_SHORTFALL = 0.85  # Of our accepted drafts. Rounding and sampling explain less than this.


@dataclass(frozen=True)
class PromptResult:
    prompt: int  # its number
    device: str
    drafts: int  # in a round
    rounds: list[int]  # tokens gained by each
    # The rest is known only where the answer was really decoded.
    seconds: float = 0.0
    plain_tokens: int = 0
    plain_seconds: float = 0.0
    identical: bool | None = None
    sample: dict[str, Any] | None = None  # for the report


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


def read_evaluation(run: RunDir) -> Evaluation | None:
    found: Any = read_json(run.evaluation)
    return Evaluation(**{each.name: found.get(each.name) for each in fields(Evaluation)}) if found else None


def is_evaluated(settings: Settings, drafter: str | Path, prompts: list[list[int]]) -> bool:
    """Whether evaluation.json already answers this very question."""
    return read_json(settings.run_dir.evaluation).get("inputs") == _inputs(settings, drafter, prompts)


def write_evaluation(
    settings: Settings, drafter: str | Path, prompts: list[list[int]], results: list[PromptResult]
) -> None:
    rounds = np.array([gained for each in results for gained in each.rounds])
    plain_tokens, weights = sum(each.plain_tokens for each in results), locate(drafter).weights
    decoded, seconds = results[0].identical is not None, sum(each.seconds for each in results)
    greedy, slots = settings.evaluate.temperature == 0, range(1, results[0].drafts + 1)
    evaluation = Evaluation(
        acceptance_length=float(rounds.mean()) if len(rounds) else None,
        by_position=[float((rounds > slot).mean()) for slot in slots] if len(rounds) else [],
        tokens_per_second=int(rounds.sum()) / seconds if decoded and len(rounds) else None,
        plain_tokens_per_second=plain_tokens / sum(each.plain_seconds for each in results) if plain_tokens else None,
        identical=sum(bool(each.identical) for each in results) / len(results) if decoded and greedy else None,
        prompts=len(results),
        rounds=len(rounds),
        temperature=settings.evaluate.temperature,
        max_new_tokens=settings.evaluate.max_new_tokens,
        target=settings.target.name,
        drafter=str(drafter),
        inputs=_inputs(settings, drafter, prompts),
        samples=[each.sample for each in sorted(results, key=lambda each: each.prompt) if each.sample],
        drafter_checksum=checksum(weights) if weights.is_file() else None,
    )
    run, written = settings.run_dir, asdict(evaluation)
    del written["served"]
    _announce(evaluation, in_bf16=results[0].device == "cuda")
    if run.evaluation.exists():
        with writing(run.path):
            run.evaluation.replace(run.previous_evaluation)
        log.info(f"The evaluation before this one is kept in {run.previous_evaluation}, until the next.")
    write_json(run.evaluation, written)
    log.info(f"Wrote {run.evaluation}")


def _inputs(settings: Settings, drafter: str | Path, prompts: list[list[int]]) -> str:
    return digest([prompts, vars(replace(settings.evaluate, url=None)), settings.target.name, str(drafter)])


def _announce(found: Evaluation, in_bf16: bool) -> None:
    if not found.rounds:
        log.warning("The target ended every answer at its first token, so nothing was drafted. Check the prompts.")
        return
    log.info(
        f"Acceptance length {found.acceptance_length:.2f} "
        f"({found.rounds:,} rounds on {found.prompts} prompts, temperature {found.temperature:g})"
    )
    log.info("Share of rounds that keep draft 1, 2, ...: " + " ".join(f"{kept:.2f}" for kept in found.by_position))
    if (speed := found.tokens_per_second) and (plain := found.plain_tokens_per_second):
        log.info(f"{speed:.1f} tokens/s with the drafter, {plain:.1f} without (speedup {speed / plain:.2f}x)")
    if found.identical is not None:
        why = "; bf16 may flip near-ties between two tokens" if in_bf16 else ""
        log.info(f"{found.identical:.0%} of the answers equal plain greedy decoding{why}")


def add_served(run: RunDir, served: dict[str, Any]) -> None:
    report = read_json(run.evaluation)
    write_json(run.evaluation, report | {"served": served})
    theirs, ours = served["acceptance_length"], report["acceptance_length"] or 1
    log.info(f"Acceptance length as {served['engine']} counts it: {theirs:.2f}, beside our {ours:.2f}.")
    if theirs - 1 < SERVED_SHORTFALL * (ours - 1):
        log.warning(
            "The server accepts fewer drafts than we do. Check that it has this drafter and this target, the number "
            "of speculative tokens in the drafter's README.md, and that it does not quantize the drafter."
        )
