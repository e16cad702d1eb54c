"""Plots, as functions that return matplotlib figures. They open no window."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from archferry.analysis.pareto import COSTS, pareto_front

if TYPE_CHECKING:
    from archferry.analysis.comparison import Comparison
    from archferry.analysis.sweep import SweepResults

_PANELS_PER_ROW = 3
_COLOURS = 10
"""Of matplotlib's cycle."""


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


def _one_panel() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot()
    axes.grid(alpha=0.3)
    return figure, axes


def plot_best_so_far(searches: Mapping[str, pd.DataFrame], minimize: bool = False) -> Figure:
    """The best reward after each evaluation, for each named search's trials.

    More searches than there are colours are told apart by their searcher alone.
    """
    figure, axes = _one_panel()
    colours: dict[str, str] = {}
    settled = []
    for name, trials in searches.items():
        rewards = trials["reward"]
        best = (rewards.cummin() if minimize else rewards.cummax()).ffill()
        name = name if len(searches) <= _COLOURS else trials["searcher"].iloc[0]
        label = None if name in colours else plain(name)
        colour = colours.setdefault(name, f"C{len(colours)}")
        axes.step(np.arange(1, len(best) + 1), best, where="post", color=colour, label=label)
        settled += best.iloc[len(best) // 10 :].dropna().tolist()
    # One broken design at the start would flatten all the rest.
    if margin := 0.1 * np.ptp(settled or [0]):
        axes.set_ylim(min(settled) - margin, max(settled) + margin)
    axes.set(xlabel="evaluations", ylabel="best reward so far")
    axes.locator_params(axis="x", integer=True)
    if len(searches) > 1:
        axes.legend()
    return figure


def plot_pareto_front(trials: pd.DataFrame, minimize: bool = False) -> Figure:
    cost = next(name for name in COSTS if name in trials)
    reward = "raw_reward" if "raw_reward" in trials else "reward"
    front = pareto_front(trials, cost, minimize)
    figure, axes = _one_panel()
    axes.scatter(trials[cost], trials[reward], color="0.6", s=16, label="evaluated")
    axes.step(front[cost], front[reward], "o-", where="post", label="Pareto front")
    axes.set(xlabel=cost, ylabel="reward")
    axes.legend()
    return figure


def principal_components(points: np.ndarray) -> np.ndarray:
    """The first two coordinates of each row."""
    centred = points - points.mean(0)
    return centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T


def plot_latents(latents: np.ndarray) -> Figure:
    """The path of CATCH's task vector z during a search."""
    figure, axes = _one_panel()
    x, y = principal_components(latents).T
    axes.plot(x, y, color="0.85", zorder=1)
    figure.colorbar(axes.scatter(x, y, c=np.arange(1, len(x) + 1), zorder=2), label="proposal")
    axes.set(xlabel="first principal component of z", ylabel="second")
    return figure


def plot_epochs(epochs: pd.DataFrame, panels: Mapping[str, Sequence[str]]) -> Figure:
    """One panel for each title, with those of its columns that hold values."""
    figure = Figure(figsize=(4.5 * len(panels), 4), layout="constrained")
    for position, (title, columns) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), position)
        for column in [name for name in columns if name in epochs and epochs[name].count()]:
            axes.plot(epochs["epoch"], epochs[column], ".-", label=column)
        axes.set(title=title, xlabel="epoch")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return figure


def plot_heat_map(sweep: "SweepResults", rows: str, columns: str) -> Figure:
    """The metric's mean over seeds, for the best cell at each pair of two settings' values."""
    board = sweep.leaderboard
    grid = (
        board.groupby([rows, columns], dropna=False)["mean"]
        .agg("min" if sweep.minimize else "max")
        .unstack()
    )
    figure = Figure(figsize=(3 + len(grid.columns), 1.5 + 0.5 * len(grid)), layout="constrained")
    axes = figure.add_subplot(xlabel=plain(columns), ylabel=plain(rows))
    colours = "Blues_r" if sweep.minimize else "Blues"
    image = axes.imshow(grid.to_numpy(float), cmap=colours, aspect="auto", alpha=0.6)
    for (row, column), value in np.ndenumerate(grid.to_numpy(float)):
        text = "no result" if np.isnan(value) else f"{value:.4g}"
        axes.text(column, row, text, ha="center", va="center")
    axes.set_xticks(range(len(grid.columns)), map(plain, grid.columns))
    axes.set_yticks(range(len(grid)), map(plain, grid.index))
    figure.colorbar(image, label=plain(sweep.metric))
    return figure
