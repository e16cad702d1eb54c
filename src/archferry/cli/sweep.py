"""`archferry sweep`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import notices, results

if TYPE_CHECKING:
    from archferry.analysis.sweep import SweepResults
    from archferry.jobs.sweep.job import Progress

_SHOWN = 15


def sweep(
    config: Annotated[
        str, Argument(help="A YAML file, or a shipped sweep such as alpha-beta-small.")
    ],
    out: Annotated[str, Option(help="A folder or a URI. Repeat the command to resume.")],
    address: Annotated[
        str | None, Option(help="auto or HOST:PORT of a Ray cluster (default: this machine).")
    ] = None,
    assignments: options.Assignments = None,
) -> None:
    """Run a job over a grid or random ranges of its settings, on Ray Tune.

    \b
    CONFIG names a job (search, meta-train, adapt or train) and what varies:
      job: search
      settings: {task: graph/cora, budget: 20}
      grid: {searcher: [catch, random]}
      seeds: [0, 1, 2]

    archferry.read_results(OUT) gives a pandas DataFrame, also while it runs.
    """
    from archferry.jobs.sweep.settings import sweep_settings

    settings = sweep_settings(config, {"address": address} if address else {}, assignments or ())

    from archferry import api
    from archferry.analysis.sweep import SweepFailed

    try:
        with _showing_runs() as on_progress:
            swept = api.sweep(settings.model_dump(), out=out, on_progress=on_progress)
    except SweepFailed as failure:
        _print_leaderboard(failure.results)
        raise
    _print_leaderboard(swept)


def _print_leaderboard(swept: "SweepResults") -> None:
    board = swept.leaderboard
    if swept.best:
        direction = "lower" if swept.minimize else "higher"
        results.print(
            f"Mean {swept.metric} over seeds, with its 95 % interval; {direction} is better"
        )
        shown = board[["cell", "seeds", "mean", "low", "high", "stopped", "failed"]].head(_SHOWN)
        shown = shown.loc[:, shown.fillna(0).ne(0).any() | (shown.columns == "mean")]
        results.print(shown.to_string(index=False, na_rep="", float_format="{:.5g}".format))
        if len(board) > _SHOWN:
            results.print(f"... and {len(board) - _SHOWN} more cells")
        folder = swept.final.loc[swept.final["cell"] == swept.best["cell"], "folder"].iloc[0]
        results.print(f"Best cell: {swept.best['cell']}\nIts first run, under --out: {folder}")
    else:
        results.print(f"No run finished with a finite {swept.metric}.")
    # --out is not repeated, since a URI may hold a password.
    results.print("Every step is in results.parquet, which archferry.read_results(OUT) reads.")


@contextmanager
def _showing_runs() -> Iterator[Callable[["Progress"], None]]:
    """A live table on a terminal. A log gets a line whenever more runs have ended."""
    from rich.console import Group
    from rich.live import Live
    from rich.table import Column, Table
    from rich.text import Text

    logged = ""

    def show(progress: "Progress") -> None:
        nonlocal logged
        ended = progress.outcomes
        line = f"{ended['finished']} of {progress.total} runs finished"
        line += "".join(f", {ended[name]} {name}" for name in ("stopped", "failed") if ended[name])
        if notices.is_terminal:
            table = Table("cell", "seed", "step", Column(Text(progress.metric)), box=None)
            for run, step, score in progress.running[:_SHOWN]:
                latest = f"{score:.5g}" if isinstance(score, float) else ""
                table.add_row(*map(Text, (run.cell, str(run.seed), str(step), latest)))
            live.start()
            live.update(
                Group(Text(f"{line}, {len(progress.running)} running"), table), refresh=True
            )
        elif line != logged:
            notices.print(logged := line)

    live = Live(console=notices, transient=True, auto_refresh=False)
    try:
        yield show
    finally:
        live.stop()
