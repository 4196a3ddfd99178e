"""report.html, which is one file with no script and no link to anything else. Its charts are inline SVG."""

import math
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, printable
from dflash_ddp.core.files import write_text
from dflash_ddp.core.run_dir import RunDir, refuse_foreign_files
from dflash_ddp.reporting.advice import instructions_here
from dflash_ddp.reporting.evaluations import Result
from dflash_ddp.reporting.result_tables import (
    caveats,
    comparison,
    differences,
    estimated_speedup,
    length_of,
    measured_speedups,
    recommendation,
    result_tables,
    sampling_of,
    speedup_notes,
)
from dflash_ddp.reporting.verdict import RunFiles, verdict_of

MOST_POINTS = 300  # of a line in a chart
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for colour blindness
# Under each chart's title are its curves, by their names in metrics.jsonl and in the legend.
CURVES = {
    "Loss": {"loss": "training", "validation_loss": "held out"},
    "Estimated acceptance length": {"acceptance": "training", "validation_acceptance": "held out"},
    "Acceptance length on held-out answers": {"validation_acceptance_length": ""},
    "Throughput, tokens/s": {"tokens_per_second": ""},
    "Share of the time spent waiting": {"drafter_wait": "drafters", "target_wait": "targets"},
    "Learning rate": {"lr": ""},
    "Gradient norm": {"grad_norm": ""},
}

Points = list[tuple[float, float]]


class Series(NamedTuple):
    label: str
    points: Points
    colour: int  # a place among COLOURS, which repeat
    dashed: bool = False


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[float]  # The first and the last are the ends of the axis.
    y_ticks: list[float]
    series: list[Series]


def write_report(settings: Settings, others: list[RunDir]) -> Path:
    """Write the report of output_dir, with the curves and the results of the `others` beside its own."""
    folder = settings.run_dir
    refuse_foreign_files(folder, folder.report)
    runs = [RunFiles.read(each) for each in (folder, *others)]
    results = [result for run in runs for result in run.results if result["rounds"]]
    serving = instructions_here(settings)
    page = _template().render(
        runs=runs,
        run=runs[0],
        verdict=verdict_of(runs[0], serving),
        training_charts=_training_charts(runs),
        results=results,
        result_charts=_result_charts(results),
        comparison=comparison(results),
        differences=differences(results),
        serving=serving,
        colours=COLOURS,
        written=datetime.now().strftime("%Y-%m-%d %H:%M"),
    )
    write_text(folder.report, page)
    return folder.report


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, finalize=_shown)
    pages.filters |= {
        "caveats": caveats,
        "counted": counted,
        "estimated_speedup": estimated_speedup,
        "length_of": length_of,
        "measured_speedups": measured_speedups,
        "number": _number,
        "recommendation": recommendation,
        "result_tables": result_tables,
        "sampling_of": sampling_of,
        "speedup_notes": speedup_notes,
    }
    return pages.get_template("page.html")


def _shown(value: Any) -> Any:
    """Spell out the control characters in a text. A macro's markup is a subclass of str, and must stay as it is."""
    return printable(value) if type(value) is str else value


def _number(value: float | None, form: str) -> str:
    return format(value, form) if value and math.isfinite(value) else "\N{EN DASH}"


def _training_charts(runs: list[RunFiles]) -> list[Chart]:
    def series_of(place: int, curve: int, label: str, points: Points) -> Series:
        """The curves of a single run differ in colour. Several runs differ in colour, and their curves in dashes."""
        if len(runs) == 1:
            return Series(label, points, colour=curve)
        return Series(f"{runs[place].folder.path.name} {label}".strip(), points, colour=place, dashed=curve > 0)

    charts = []
    for title, curves in CURVES.items():
        series = []
        for place, run in enumerate(runs):
            for curve, (name, label) in enumerate(curves.items()):
                series.append(series_of(place, curve, label, run.curve(name)))
        charts.append(chart(title, "step", series))

    accuracies = [_numbered(run.latest("validation_accuracy") or []) for run in runs]
    series = [series_of(place, 0, "", points) for place, points in enumerate(accuracies)]
    charts.append(chart("Held-out accuracy of each draft", "draft", series))

    validations = runs[0].curve("validation_by_source")
    series = []
    for colour, source in enumerate(runs[0].latest("validation_by_source") or {}):
        points = [(step, by_source[source]["acceptance"]) for step, by_source in validations]
        series.append(Series(source, [(step, value) for step, value in points if value], colour))
    charts.append(chart("Estimated acceptance length of each source", "step", series))
    return [each for each in charts if each]


def _result_charts(results: list[Result]) -> list[Chart]:
    """Only the last few results are drawn, since the colours run out."""
    shares = []
    lengths = []
    for colour, result in enumerate(results[-len(COLOURS) :]):
        by_drafts = [(each["drafts"], each["acceptance_length"]) for each in result["by_drafts"]]
        shares.append(Series(result["name"], _numbered(result["by_position"]), colour))
        lengths.append(Series(result["name"], by_drafts, colour))
    charts = [
        chart("Share of rounds that keep each draft", "draft", shares),
        chart("Acceptance length with fewer draft tokens", "draft tokens", lengths),
    ]
    return [each for each in charts if each]


def _numbered(values: list[float | None]) -> Points:
    return [(position, value) for position, value in enumerate(values, 1) if value is not None]


def chart(title: str, x_label: str, all_series: list[Series]) -> Chart | None:
    """Lay out a line chart, which page.html draws. There is none if no series has a value other than 0."""
    shown = []
    for series in all_series:
        if finite := [(x, y) for x, y in series.points if math.isfinite(y)]:
            spans = np.array_split(np.array(finite), min(MOST_POINTS, len(finite)))  # A long series shows their means.
            shown.append(series._replace(points=[span.mean(0).tolist() for span in spans]))
    xs = [x for series in shown for x, _ in series.points]
    ys = [y for series in shown for _, y in series.points]
    if not any(ys):
        return None
    return Chart(title, x_label, _ticks(min(xs), max(xs), least_step=1), _ticks(min(ys), max(ys)), shown)


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Return round numbers at equal distances, from at most `low` to at least `high`."""
    if math.isclose(low, high, rel_tol=1e-4):
        margin = abs(low) / 10 or 1
        low -= margin
        high += margin
    rough_step = (high - low) / 6
    power = 10 ** math.floor(math.log10(rough_step))
    step = max(least_step, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_step))
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
