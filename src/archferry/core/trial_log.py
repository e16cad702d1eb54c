"""Trials on disk. Each is journalled at once; trials.parquet catches up in batches."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from archferry.core.files import write_parquet

Row = dict[str, Any]

TRIALS_FILE = "trials.parquet"
JOURNAL_FILE = "journal.jsonl"
FAILED_FILE = "failed.parquet"
TRIAL_COLUMNS = {
    "task": pa.string(),
    "searcher": pa.string(),
    "seed": pa.int64(),
    "trial": pa.int64(),
    "arch": pa.string(),
    "status": pa.string(),
    "reward": pa.float64(),
    "seconds": pa.float64(),
    "error": pa.string(),
}


def trials_table(rows: Iterable[Row]) -> pa.Table:
    """The fixed columns, then each metric as float64."""
    rows = list(rows)
    metrics = {name: pa.float64() for row in rows for name in row if name not in TRIAL_COLUMNS}
    return pa.Table.from_pylist(rows, schema=pa.schema(TRIAL_COLUMNS | metrics))


def read_trials(folder: Path) -> pa.Table:
    """Every finished trial, also while the search runs and after a kill."""
    # The journal is read first: a flush in between moves its rows into the Parquet file.
    try:
        # What follows the last line break is a row that a kill cut short.
        lines = (folder / JOURNAL_FILE).read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        lines = []
    path = folder / TRIALS_FILE
    table = pq.ParquetFile(path).read() if path.exists() else trials_table([])
    if not lines:
        return table
    stored = set(table["trial"].to_pylist())
    recent = trials_table(row for row in map(json.loads, lines) if row["trial"] not in stored)
    return pa.concat_tables([table, recent], promote_options="default")


class TrialLog:
    """The writer. Only the process that holds the run folder's lock may have one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.flush()

    def append(self, row: Mapping[str, Any]) -> None:
        with (self._folder / JOURNAL_FILE).open("a", encoding="ascii") as journal:
            journal.write(json.dumps(row) + "\n")
            journal.flush()
            os.fsync(journal.fileno())

    def flush(self) -> None:
        write_parquet(self._folder / TRIALS_FILE, read_trials(self._folder))
        (self._folder / JOURNAL_FILE).unlink(missing_ok=True)

    def set_failures_aside(self) -> None:
        """Move the failed rows of a flushed log to the end of a file that no search reads."""
        trials, aside = read_trials(self._folder), self._folder / FAILED_FILE
        failed = pc.field("status") == "failed"
        earlier = [pq.ParquetFile(aside).read()] if aside.exists() else []
        tables = [*earlier, trials.filter(failed)]
        write_parquet(aside, pa.concat_tables(tables, promote_options="default"))
        write_parquet(self._folder / TRIALS_FILE, trials.filter(~failed))
