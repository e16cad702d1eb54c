"""Any runs' results as one DataFrame, without Ray or torch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from archferry.analysis.storage import local_folder
from archferry.core.errors import InputError
from archferry.core.run_folder import RunFolder
from archferry.core.trial_log import TRIALS_FILE, read_trials

RESULTS_FILE = "results.parquet"


def read_results(*paths: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """The rows of run folders, finished or still running.

    A path is a run folder, a folder with runs somewhere inside, or a sweep's URI. Unless it is a
    single run that is named, the column `run` tells them apart.
    """
    named = [p for path in paths for p in ([path] if isinstance(path, str | Path) else path)]
    runs: list[str | Path] = []
    tables = []
    for location in named:
        with local_folder(location, recursive=False) as copy:
            if not (found := list(find_runs(copy.path))):
                raise InputError(f"There is no run in {location}. Give a folder that was an --out.")
            runs += [location] if found == [copy.path] else found
            tables += [run_table(RunFolder(folder)) for folder in found]
    if runs != named[:1]:
        tables = [
            table.add_column(0, "run", pa.repeat(str(run), len(table)))
            for run, table in zip(runs, tables, strict=True)
        ]
    return _joined(tables).to_pandas()


def find_runs(path: Path) -> Iterator[Path]:
    if RunFolder.holds_run(path):
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from find_runs(child)


def run_table(folder: RunFolder) -> pa.Table:
    path = folder.path
    if folder.job == "search":
        return read_trials(path)
    if folder.job == "meta-train":
        return _joined([read_trials(source) for source in find_runs(path / "sources")])
    if folder.job == "compare":
        parts, whole = sorted(path.glob("parts/*.parquet")), path / TRIALS_FILE
        finished = whole.exists() and not folder.info.get("running")
        return _read([whole] if finished else parts)
    return _read(path.glob(RESULTS_FILE if folder.job == "sweep" else "epochs.parquet"))


def _read(files: Iterable[Path]) -> pa.Table:
    return _joined([pq.ParquetFile(file).read() for file in files])


def _joined(tables: list[pa.Table]) -> pa.Table:
    """A column that is text in one table and a number in another becomes text."""
    fields = {field for table in tables for field in table.schema}
    texts = {field.name for field in fields if field.type == pa.string()}
    if any(field.name in texts and field.type != pa.string() for field in fields):
        tables = [
            table.cast(
                pa.schema(f.with_type(pa.string()) if f.name in texts else f for f in table.schema)
            )
            for table in tables
        ]
    return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
