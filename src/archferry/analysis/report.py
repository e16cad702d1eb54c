"""One HTML file for any runs. It has no scripts and loads nothing."""

import base64
import io
import itertools
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from archferry.analysis.plots import plot_best_so_far
from archferry.analysis.report_sections import Section, describe_run
from archferry.analysis.results import find_runs
from archferry.core.errors import InputError
from archferry.core.files import write_text
from archferry.core.run_folder import RunFolder
from archferry.core.settings import flatten
from archferry.core.trial_log import read_trials

MAX_RUNS = 200
_MARK = b'<meta name="generator" content="archferry">'


def report(runs: str | Path | Iterable[str | Path], out: str | Path) -> Path:
    """Report on run folders, or on folders that hold some. Only an earlier report is replaced."""
    out = Path(out)
    if out.is_dir() or (out.exists() and _MARK not in out.read_bytes()):
        raise InputError(
            f"{out} exists and is not a report. Give --out a new file, as in report.html."
        )
    folders: dict[str, RunFolder] = {}
    for path in map(Path, [runs] if isinstance(runs, str | Path) else runs):
        if not (found := list(find_runs(path))):
            raise InputError(f"There is no run in {path}. Give a folder that was an --out.")
        for run in found:
            short = str(path.resolve().name / run.relative_to(path))
            folders[str(run) if short in folders else short] = RunFolder(run)
    if len(folders) > MAX_RUNS:
        raise InputError(f"That is {len(folders)} runs, and a report takes {MAX_RUNS}. Name fewer.")
    runs_described = (describe_run(folder, title) for title, folder in folders.items())
    # Each section's figures are drawn and let go before the next's are made.
    sections = [
        vars(section) | {"figures": {name: _png(f) for name, f in section.figures.items()}}
        for section in itertools.chain(_side_by_side(folders), runs_described)
    ]
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters |= {"cell": _cell, "flatten": flatten}
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, pages.get_template("report.html").render(sections=sections))
    return out


def _side_by_side(folders: dict[str, RunFolder]) -> Iterable[Section]:
    """Searches of one task share a plot."""
    by_task: dict[tuple[str, bool], dict[str, pd.DataFrame]] = {}
    for title, folder in folders.items():
        if folder.job == "search" and len(trials := read_trials(folder.path).to_pandas()):
            by_task.setdefault((trials["task"][0], folder.info["minimize"]), {})[title] = trials
    for (task, minimize), searches in by_task.items():
        if len(searches) > 1:
            bests = pd.Series(
                {
                    title: trials["reward"].agg("min" if minimize else "max")
                    for title, trials in searches.items()
                }
            )
            ahead = bests.dropna().sort_values(ascending=minimize, kind="stable").head(1)
            lines = [
                f"The best of {len(searches)} searches is {title}, with a reward of {reward:.5g}. "
                "Single searches differ by chance; the compare command tests a difference."
                for title, reward in ahead.items()
            ]
            figure = plot_best_so_far(searches, minimize)
            yield Section(task, f"{len(searches)} searches", {}, lines, {"Best so far": figure})


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # About letters that the font lacks.
        figure.savefig(image, format="png", dpi=110)
    return base64.b64encode(image.getvalue()).decode()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.5g}"
    return "" if value is None or value is pd.NA else str(value)
