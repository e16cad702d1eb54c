"""Any runs' results as one DataFrame, without Ray or torch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from archferry.core.errors import InputError
from archferry.core.run_folder import RunFolder
from archferry.core.trial_log import TRIALS_FILE, read_trials


def read_results(*paths: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """The rows of run folders, finished or still running.

    A path is a run folder or a folder with runs somewhere inside. Unless it is a single run
    folder that is named, the column `run` tells them apart.
    """
    named = [Path(p) for path in paths for p in ([path] if isinstance(path, str | Path) else path)]
    folders = []
    for path in named:
        if not (found := list(find_runs(path))):
            raise InputError(f"There is no run in {path}. Give a folder that was an --out.")
        folders += found
    tables = [_table(RunFolder(folder)) for folder in folders]
    if folders != named[:1]:
        tables = [
            table.add_column(0, "run", pa.repeat(str(folder), len(table)))
            for folder, table in zip(folders, tables, strict=True)
        ]
    return _joined(tables).to_pandas()


def find_runs(path: Path) -> Iterator[Path]:
    if RunFolder.holds_run(path):
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from find_runs(child)


def _table(folder: RunFolder) -> pa.Table:
    path = folder.path
    if folder.job == "search":
        return read_trials(path)
    if folder.job == "meta-train":
        return _joined([read_trials(source) for source in find_runs(path / "sources")])
    if folder.job == "compare":
        parts, whole = sorted(path.glob("parts/*.parquet")), path / TRIALS_FILE
        finished = whole.exists() and not folder.info.get("running")
        return _read([whole] if finished else parts)
    return _read(path.glob("epochs.parquet"))


def _read(files: Iterable[Path]) -> pa.Table:
    return _joined([pq.ParquetFile(file).read() for file in files])


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
