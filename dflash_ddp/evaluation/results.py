"""An evaluation's result: its record, the files that keep it, and what the log says of it."""

from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.files import unused_name, write_json, writing
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.reporting.evaluations import (
    FORMAT_VERSION,
    Result,
    read_result,
    read_results,
    results_of_export,
    versus,
)
from dflash_ddp.reporting.result_tables import caveats, difference_of, recommendation, result_tables, speedup_notes

# On the same text, real decoding must come this near to the exact count. Near-ties in bf16 explain less than this.
DECODED_WITHIN = 0.1


@dataclass(frozen=True)
class Evaluation:
    """The result of one evaluation, whose fields docs/reference.md explains.

    The measurements are None if no answer had a second token.
    """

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
    by_images: list[dict[str, Any]] = field(default_factory=list)
    by_context: list[dict[str, Any]] = field(default_factory=list)
    by_drafts: list[dict[str, Any]] = field(default_factory=list)
    longest: int = 0  # tokens of a prompt and its answer
    decoded: dict[str, Any] | None = None
    scoring_seconds: float | None = None
    servers: list[dict[str, Any]] = field(default_factory=list)
    speedups: list[dict[str, Any]] = field(default_factory=list)
    recommended: list[dict[str, Any]] = field(default_factory=list)
    drafter_config: str | None = None  # a digest of its config.json
    target_fingerprint: str | None = None
    trained_on: int | None = None  # prompts that were left out for that reason; None where nothing is known
    training_known: str = "none"  # how much of what the drafter was trained on is known: all, some or none
    cut_answers: int | None = None
    looping_answers: int | None = None
    versus: list[dict[str, Any]] = field(default_factory=list)
    estimated_break_even: float | None = None  # from the shapes, for vLLM at one request; None in an earlier format

    @classmethod
    def from_json(cls, result: Result) -> "Evaluation":
        return cls(**{each.name: result[each.name] for each in fields(cls) if each.name in result})

    def to_json(self) -> Result:
        result = {"format_version": FORMAT_VERSION} | asdict(self)
        if self.served is None:
            del result["served"]
        return result


def evaluation_of_export(run: RunDir) -> Evaluation | None:
    """Return the latest result of the run's own export on its own target, whatever else the folder holds."""
    results = results_of_export(run, with_empty=True)
    return Evaluation.from_json(results[-1]) if results else None


def kept_evaluation(run: RunDir, inputs: str) -> Evaluation | None:
    """Return the latest result that has these very inputs."""
    results = [result for result in read_results(run) if result["inputs"] == inputs]
    return Evaluation.from_json(results[-1]) if results else None


def write_evaluation(settings: Settings, evaluation: Evaluation) -> Evaluation:
    """Keep a result under its name and as the latest, and return it as written. No result of other inputs is lost."""
    run = settings.run_dir
    kept = kept_evaluation(run, evaluation.inputs)
    if kept and not evaluation.servers:
        evaluation = replace(
            evaluation, served=kept.served, servers=kept.servers, speedups=kept.speedups, recommended=kept.recommended
        )
    name = settings.evaluate.name or (kept or evaluation).name
    evaluation = replace(evaluation, name=name, written=datetime.now(UTC).isoformat())
    for result in read_results(run):
        if result["name"] == name and result["inputs"] != evaluation.inputs:
            path = _write_under_free_name(run, result)
            log.warning(f"Another evaluation was named {name}. It is kept in {path}.")
    others = [result for result in read_results(run) if result["name"] != name]
    evaluation = replace(evaluation, versus=versus(asdict(evaluation), others))
    write_json(run.named_evaluation(name), evaluation.to_json())
    make_latest(run, evaluation)
    return evaluation


def make_latest(run: RunDir, evaluation: Evaluation) -> None:
    """Write evaluation.json, which is a copy of a result in evaluations/."""
    _migrate_loose_results(run)
    write_json(run.evaluation, evaluation.to_json())


def _migrate_loose_results(run: RunDir) -> None:
    """Bring into evaluations/ what an earlier release kept only in evaluation.json or evaluation.previous.json."""
    results = read_results(run)
    for result in results:
        if not run.named_evaluation(result["name"]).exists():
            write_json(run.named_evaluation(result["name"]), result)
    if previous := read_result(run.previous_evaluation):
        if all(result["inputs"] != previous["inputs"] for result in results):
            _write_under_free_name(run, previous)
        with writing(run.path):
            run.previous_evaluation.unlink()


def _write_under_free_name(run: RunDir, result: Result) -> Path:
    path = unused_name(run.named_evaluation(result["name"]), ".json")
    write_json(path, result | {"name": path.stem})
    return path


def announce(run: RunDir, evaluation: Evaluation) -> None:
    """Log a result that has just been written."""
    result = asdict(evaluation)
    log.info(f"Wrote {run.named_evaluation(evaluation.name)}")
    for suite in evaluation.suites:
        if suite["trained_on"]:
            prompts = counted(suite["trained_on"], "prompt")
            log.info(f"Left out of {suite['name']}: {prompts} that the drafter was trained on.")
    for caveat in caveats(result):
        log.warning(caveat)
    if not evaluation.rounds:
        log.warning("Every answer ends or loops at its first token, so nothing was drafted. Check the prompts.")
        return
    log.info(
        f"Acceptance length {evaluation.acceptance_length:.2f} ({counted(evaluation.rounds, 'round')} on "
        f"{counted(evaluation.prompts, 'prompt')}, temperature {evaluation.temperature:g}, scored in "
        f"{evaluation.scoring_seconds:.1f} s)"
    )
    for note in speedup_notes(result):
        log.info(note)
    shares = " ".join(f"{share:.2f}" for share in evaluation.by_position)
    log.info(f"Share of rounds that keep draft 1, 2, ...: {shares}")
    if evaluation.cut_answers:
        log.info(
            f"{evaluation.cut_answers:,} of {counted(evaluation.prompts, 'answer')} hit the length limit "
            f"(evaluate.max_new_tokens={evaluation.max_new_tokens}). Only the beginning of such an answer is measured."
        )
    for other in evaluation.versus:
        log.info(f"Against {other['drafter_label']}, on the same answers (95% CI): {difference_of(other)}.")
    _announce_decoding(evaluation)
    log.info("".join(f"\n{table.text()}\n" for table in result_tables(result)))
    for recommended in evaluation.recommended:
        log.info(recommendation(recommended))
    timings = sum(len(server["loads"]) for server in evaluation.servers if server["drafts"])
    if timings > len(evaluation.speedups):
        log.info("For the speedup, run this again with evaluate.baseline_url, a server without the drafter.")


def _announce_decoding(evaluation: Evaluation) -> None:
    decoded = evaluation.decoded
    speed = evaluation.tokens_per_second
    plain_speed = evaluation.plain_tokens_per_second
    if not (decoded and decoded["exact"] and speed and plain_speed):
        return
    log.info(
        f"Real decoding, at the start of {decoded['prompts']} of the answers, gives {decoded['acceptance_length']:.2f} "
        f"where the exact count has {decoded['exact']:.2f}. It ran at {speed:.1f} tokens/s with the drafter and "
        f"{plain_speed:.1f} without (speedup {speed / plain_speed:.2f}x in transformers)."
    )
    if evaluation.identical is None:
        return
    why = "; bf16 may flip near-ties between two tokens" if evaluation.settings["device"] == "cuda" else ""
    log.info(f"{evaluation.identical:.0%} of those answers equal plain greedy decoding{why}.")
    if decoded["same_text"] and abs(decoded["acceptance_length"] / decoded["exact"] - 1) > DECODED_WITHIN:
        log.warning("The two counts are of the same text, so one of them is wrong. Please report this.")
