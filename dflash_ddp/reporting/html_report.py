"""report.html: one file, with no script and no link to anything else."""

import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from dflash_ddp.core.console import printable
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json, write_text
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.engines.serving import serving_commands
from dflash_ddp.reporting.charts import Series, chart
from dflash_ddp.reporting.metrics import read_metrics

# A title, then each curve's name in metrics.jsonl and in the legend.
CURVES = {
    "Loss": {"loss": "training", "validation_loss": "held out"},
    "Estimated acceptance length": {"acceptance": "training", "validation_acceptance": "held out"},
    "Acceptance length on held-out answers": {"validation_acceptance_length": ""},
    "Throughput, tokens/s": {"tokens_per_second": ""},
    "Share of the time spent waiting": {"drafter_wait": "drafters", "target_wait": "targets"},
    "Learning rate": {"lr": ""},
    "Gradient norm": {"grad_norm": ""},
}


@dataclass(frozen=True)
class RunFiles:
    """What a run has written so far."""

    name: str
    overview: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluation: dict[str, Any]

    @classmethod
    def read(cls, folder: RunDir) -> "RunFiles":
        if not (overview := read_json(folder.summary)):
            raise UserError(f"{folder} holds no run that has started; check output_dir and report.compare.")
        return cls(str(folder), overview, read_metrics(folder.metrics), read_json(folder.evaluation))

    def latest(self, name: str) -> Any:
        return next((line[name] for line in reversed(self.metrics) if line.get(name) is not None), None)

    def curve(self, name: str) -> list[tuple[float, Any]]:
        return [(line["step"], line[name]) for line in self.metrics if line.get(name) is not None]


def write_report(folder: RunDir, others: list[RunDir]) -> Path:
    runs, export = [RunFiles.read(each) for each in (folder, *others)], folder.export

    def series(run: RunFiles, kind: int, label: str, points: Any) -> Series:
        """One run's curves differ in colour; several runs differ in colour, and their curves in dashes."""
        if len(runs) == 1:
            return Series(label, points, colour=kind, dashed=False)
        return Series(f"{Path(run.name).name} {label}".strip(), points, colour=runs.index(run), dashed=kind > 0)

    def numbered(values: list[float | None] | None) -> list[tuple[float, float]]:
        return [(position, value) for position, value in enumerate(values or [], 1) if value is not None]

    charts = {
        title: chart(
            "step",
            [
                series(run, kind, label, run.curve(name))
                for run in runs
                for kind, (name, label) in enumerate(named.items())
            ],
        )
        for title, named in CURVES.items()
    }
    for title, values in {
        "Share of rounds that keep each draft": lambda run: run.evaluation.get("by_position"),
        "Held-out accuracy of each draft": lambda run: run.latest("validation_accuracy"),
    }.items():
        charts[title] = chart("draft", [series(run, 0, "", numbered(values(run))) for run in runs])
    by_source = runs[0].curve("validation_by_source")
    charts["Estimated acceptance length of each source"] = chart(
        "step",
        [
            Series(
                name,
                [(step, each[name]["acceptance"]) for step, each in by_source if each[name]["acceptance"]],
                colour,
                False,
            )
            for colour, name in enumerate(runs[0].latest("validation_by_source") or {})
        ],
    )
    target = read_json(export.provenance).get("target")
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters["number"] = lambda value, form: (
        format(value, form) if value and math.isfinite(value) else "\N{EN DASH}"
    )
    page = pages.get_template("page.html").render(
        runs=runs,
        run=runs[0],
        charts={title: drawn for title, drawn in charts.items() if drawn},
        commands=serving_commands(export, target, str(export.path.resolve())) if target else {},
        written=datetime.now().strftime("%Y-%m-%d %H:%M"),
    )
    write_text(folder.report, page)
    return folder.report
