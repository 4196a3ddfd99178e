"""Line charts for the report."""

import base64
import io
from typing import NamedTuple

import numpy as np

MOST_POINTS = 300
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for colour blindness


class Series(NamedTuple):
    label: str
    points: list[tuple[float, float]]
    colour: int
    dashed: bool


class Chart(NamedTuple):
    image: str  # a data URL
    legend: list[tuple[str, str, bool]]  # label, colour, dashed. The page writes it, so that names stay text.


def chart(x_label: str, all_series: list[Series]) -> Chart | None:
    """None when there is nothing to show. A long series is drawn as the means of equal spans."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    shown = [series for series in all_series if series.points]
    if not any(y for series in shown for _, y in series.points):
        return None
    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes, legend = figure.add_subplot(xlabel=x_label), []
    for series in shown:
        spans = np.array_split(np.array(series.points), min(MOST_POINTS, len(series.points)))
        x, y = np.array([span.mean(0) for span in spans]).T
        colour, style = COLOURS[series.colour % len(COLOURS)], "--" if series.dashed else "-"
        axes.plot(x, y, style, color=colour, linewidth=1.3, marker="o" if len(x) < 30 else "", markersize=4)
        legend += [(series.label, colour, series.dashed)] if series.label else []
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(drawing := io.BytesIO(), format="svg")
    return Chart(f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}", legend)
