"""`archferry report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from archferry.cli.console import results


def report(
    runs: Annotated[list[Path], Argument(help="Run folders, or folders that hold some.")],
    out: Annotated[Path, Option(help="The HTML file to write.")],
) -> None:
    """Write one offline HTML page about searches, trainings, sweeps and comparisons."""
    from archferry.analysis import report as page

    results.print(f"The report is {page.report(runs, out)}")
