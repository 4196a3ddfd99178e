"""An evaluation's result, and the files that keep it."""

from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import read_json, unused_name, write_json, writing
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.reporting.evaluations import FORMAT_VERSION, read_result, read_results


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


def read_evaluation(run: RunDir) -> Evaluation | None:
    """The latest."""
    return Evaluation.from_json(found) if (found := read_result(run.evaluation)) else None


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
