"""Plots, as functions that return matplotlib figures. They open no window."""

import math
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

if TYPE_CHECKING:
    from archferry.analysis.comparison import Comparison

_PANELS_PER_ROW = 3


def plain(text: object) -> str:
    """Users' names as labels: matplotlib reads `$...$` as a formula and hides `_name`."""
    return "\N{ZERO WIDTH SPACE}" * str(text).startswith("_") + str(text).replace("$", r"\$")


def plot_comparison(comparison: "Comparison", measure: str | None = None) -> Figure:
    """One panel for each task: the searchers' learning curves, with 95 % bands."""
    measure = measure or comparison.measures[0]
    tasks = comparison.curves[comparison.curves["measure"] == measure].groupby("task", sort=False)
    columns, rows = min(len(tasks), _PANELS_PER_ROW), math.ceil(len(tasks) / _PANELS_PER_ROW)
    figure = Figure(figsize=(max(4 * columns, 6), 3 * rows + 0.6), layout="constrained")
    for position, (task, curves) in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, columns, position)
        for searcher, curve in curves.groupby("searcher", sort=False):
            (line,) = axes.plot(curve["evaluations"], curve["value"], label=plain(searcher))
            band = curve["evaluations"], curve["low"], curve["high"]
            axes.fill_between(*band, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(title=plain(task), xlabel="evaluations", ylabel=measure.replace("_", " "))
        axes.set_yscale("log" if measure == "rank" else "linear")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
