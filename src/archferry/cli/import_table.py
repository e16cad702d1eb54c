"""`archferry import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from archferry.cli.console import progress_bar, results


def import_table(
    file: Annotated[
        Path, Argument(help="A NATS-Bench -simple archive or folder, or NAS-Bench-201's .pth.")
    ],
    out: Annotated[Path, Option(help="The Parquet file to write.")],
) -> None:
    """Turn a benchmark's own file into a table that search, meta-train and compare take."""
    from archferry.jobs import import_table as job

    with progress_bar("Importing", None) as show:
        table = job.import_table(file, out, on_record=lambda count: show(count, ""))
    for task, rows in table.groupby("task", sort=False):
        results.print(f"{len(rows):,} designs: {out}:{task}")
