"""report.html: one file, with no script and no link to anything else."""

import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from dflash_ddp.config import Settings
from dflash_ddp.core.console import printable
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json, write_text
from dflash_ddp.core.ownership import refuse_foreign_files
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.reporting.charts import COLOURS, Chart, Series, chart
from dflash_ddp.reporting.evaluations import Result, read_results, results_of_export
from dflash_ddp.reporting.instructions import instructions_here
from dflash_ddp.reporting.metrics import read_metrics
from dflash_ddp.reporting.result_tables import (
    advice,
    caveats,
    comparison,
    differences,
    estimated_speedup,
    length_of,
    measured_speedups,
    result_tables,
    sampling_of,
    speedup_notes,
)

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
    results: list[Result]  # of all drafters that were evaluated there
    evaluation: Result  # the latest of its own export; empty if there is none

    @classmethod
    def read(cls, folder: RunDir) -> "RunFiles":
        overview, results = read_json(folder.summary), read_results(folder)
        if not (overview or results):
            raise UserError(
                f"{folder} holds no run that has started, and no evaluation; check output_dir and report.compare."
            )
        own = max(results_of_export(folder), key=lambda each: each["written"], default={})
        return cls(str(folder), overview, read_metrics(folder.metrics), results, own)

    def latest(self, name: str) -> Any:
        return next((line[name] for line in reversed(self.metrics) if line.get(name) is not None), None)

    def curve(self, name: str) -> list[tuple[float, Any]]:
        return [(line["step"], line[name]) for line in self.metrics if line.get(name) is not None]


def write_report(settings: Settings, others: list[RunDir]) -> Path:
    folder = settings.run_dir
    refuse_foreign_files(folder, folder.report)
    runs = [RunFiles.read(each) for each in (folder, *others)]
    results = [result for run in runs for result in run.results if result["rounds"]]

    def series(run: RunFiles, kind: int, label: str, points: Any) -> Series:
        """One run's curves differ in colour; several runs differ in colour, and their curves in dashes."""
        if len(runs) == 1:
            return Series(label, points, colour=kind, dashed=False)
        return Series(f"{Path(run.name).name} {label}".strip(), points, colour=runs.index(run), dashed=kind > 0)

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
    accuracies = [series(run, 0, "", _numbered(run.latest("validation_accuracy"))) for run in runs]
    charts["Held-out accuracy of each draft"] = chart("draft", accuracies)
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
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters["number"] = lambda value, form: (
        format(value, form) if value and math.isfinite(value) else "\N{EN DASH}"
    )
    pages.filters |= {"length_of": length_of, "sampling_of": sampling_of, "tables": result_tables, "advice": advice}
    pages.filters |= {each.__name__: each for each in (caveats, estimated_speedup, measured_speedups, speedup_notes)}
    page = pages.get_template("page.html").render(
        runs=runs,
        run=runs[0],
        charts={title: drawn for title, drawn in charts.items() if drawn},
        results=results,
        result_charts={title: drawn for title, drawn in _result_charts(results).items() if drawn},
        comparison=comparison(results),
        differences=differences(results),
        commands=instructions_here(settings),
        written=datetime.now().strftime("%Y-%m-%d %H:%M"),
    )
    write_text(folder.report, page)
    return folder.report


def _numbered(values: list[float | None] | None) -> list[tuple[float, float]]:
    return [(position, value) for position, value in enumerate(values or [], 1) if value is not None]


def _result_charts(results: list[Result]) -> dict[str, Chart | None]:
    """Of the last few, since colours run out."""

    def of(x_label: str, points: Any) -> Chart | None:
        shown = enumerate(results[-len(COLOURS) :])
        return chart(x_label, [Series(each["name"], points(each), colour, False) for colour, each in shown])

    return {
        "Share of rounds that keep each draft": of("draft", lambda result: _numbered(result["by_position"])),
        "Acceptance length with fewer draft tokens": of(
            "draft tokens", lambda result: [(each["drafts"], each["acceptance_length"]) for each in result["by_drafts"]]
        ),
    }
