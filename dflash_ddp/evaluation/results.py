"""An evaluation's result, and the files that keep it."""

from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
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
    drafter_config: str | None = None  # a digest of its config.json
    target_fingerprint: str | None = None
    trained_on: int | None = None  # prompts that were left out for that reason; None where nothing is known
    training_known: str = "none"  # how much of what the drafter was trained on is known: all, some or none
    cut_answers: int | None = None
    looping_answers: int | None = None
    versus: list[dict[str, Any]] = field(default_factory=list)
    estimated_break_even: float | None = None  # from the shapes, for vLLM at one request; None in an earlier format

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Evaluation":
        return cls(**{each.name: found[each.name] for each in fields(cls) if each.name in found})


def evaluation_of_export(run: RunDir) -> Evaluation | None:
    """The latest of the run's own export on its own target, whatever else was evaluated in that folder."""
    results = results_of_export(run, with_empty=True)
    return Evaluation.from_json(results[-1]) if results else None


def kept_evaluation(run: RunDir, inputs: str) -> Evaluation | None:
    """The last that answered this very question."""
    return next((Evaluation.from_json(each) for each in reversed(read_results(run)) if each["inputs"] == inputs), None)


def write_evaluation(settings: Settings, found: Evaluation) -> Evaluation:
    """Under its name, and as the latest. No result of another question is lost."""
    run, kept = settings.run_dir, kept_evaluation(settings.run_dir, found.inputs)
    if kept and not found.servers:
        of_servers = "served", "servers", "speedups", "recommended"
        found = replace(found, **{name: getattr(kept, name) for name in of_servers})
    name = settings.evaluate.name or (kept or found).name
    found = replace(found, name=name, written=datetime.now(UTC).isoformat())
    for result in read_results(run):
        if result["name"] == name and result["inputs"] != found.inputs:
            path = unused_name(run.named_evaluation(name), ".json")
            write_json(path, result | {"name": path.stem})
            log.warning(f"Another evaluation was named {name}. It is kept in {path}.")
    others = [each for each in read_results(run) if each["name"] != name]
    found = replace(found, versus=versus(asdict(found), others))
    write_json(run.named_evaluation(name), _as_written(found))
    make_latest(run, found)
    return found


def make_latest(run: RunDir, found: Evaluation) -> None:
    """Write evaluation.json. The result of another question that stood there becomes the previous one."""
    for result in read_results(run):
        if not (path := run.named_evaluation(result["name"])).exists():  # Format 1 kept only the latest two.
            write_json(path, result)
    if (latest := read_result(run.evaluation)) and latest["inputs"] != found.inputs:
        with writing(run.path):
            run.evaluation.replace(run.previous_evaluation)
    write_json(run.evaluation, _as_written(found))


def _as_written(found: Evaluation) -> Result:
    written = {"format_version": FORMAT_VERSION} | asdict(found)
    if found.served is None:
        del written["served"]
    return written
