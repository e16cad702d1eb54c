"""results.parquet. A run's rows are always replaced as a whole, so none is ever repeated."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from archferry.core.files import write_parquet
from archferry.core.trial_log import Row
from archferry.jobs.sweep.plan import Cell
from archferry.jobs.sweep.run import Run

_FIXED = {
    "cell": pa.string(),
    "seed": pa.int64(),
    "step": pa.int64(),
    "status": pa.string(),
    "outcome": pa.string(),
    "error": pa.string(),
    "folder": pa.string(),
}


class ResultsTable:
    def __init__(self, path: Path, cells: Sequence[Cell]) -> None:
        self._path = path
        self._names = pa.array([cell.name for cell in cells])
        self._varied = {name: _column([c.varied[name] for c in cells]) for name in cells[0].varied}
        table = pq.ParquetFile(path).read() if path.exists() else pa.schema(_FIXED).empty_table()
        self._table = table.select([n for n in table.column_names if n not in self._varied])
        self._fresh: dict[str, list[Row]] = {}

    @property
    def is_written(self) -> bool:
        return not self._fresh

    def column_of(self, metric: str) -> str:
        """A metric gives way to a varied setting, such as `learning_rate`, that has its name."""
        taken = metric in self._varied or (metric in _FIXED and metric not in ("status", "error"))
        return f"step_{metric}" if taken else metric

    def outcomes(self) -> dict[str, str]:
        """By folder, for the runs that have ended."""
        ended = self._table.filter(pc.field("outcome").is_valid())
        return dict(zip(ended["folder"].to_pylist(), ended["outcome"].to_pylist(), strict=True))

    def scores(self, metric: str, steps: Collection[int]) -> list[tuple[str, int, float]]:
        """The folder, the step and the metric of each row at `steps` that has one."""
        name = self.column_of(metric)
        if name not in self._table.column_names:
            return []
        wanted = pc.field("step").isin(pa.array(steps, pa.int64())) & pc.field(name).is_valid()
        rows = self._table.filter(wanted).select(["folder", "step", name]).to_pylist()
        return [(row["folder"], row["step"], row[name]) for row in rows]

    def reopen(self, cells: Collection[str]) -> None:
        """Mark the finished runs of `cells` as having more to do."""
        table = self._table
        named = pc.is_in(table["cell"], pa.array(cells, pa.string()))
        reopened = pc.and_(named, pc.equal(table["outcome"], "finished"))
        outcomes = pc.if_else(reopened, None, table["outcome"])
        self._table = table.set_column(table.column_names.index("outcome"), "outcome", outcomes)

    def replace(self, run: Run, rows: list[Row], outcome: str | None = None) -> None:
        own = {"cell": run.cell, "seed": run.seed, "folder": run.folder}
        self._fresh[run.folder] = [
            {"status": "ok", "step": step, "outcome": outcome if step == len(rows) else None}
            | {self.column_of(name): value for name, value in row.items() if value is not None}
            | own
            for step, row in enumerate(rows, start=1)
        ]

    def write(self) -> None:
        rows = [row for own in self._fresh.values() for row in own]
        metrics = {
            name: pa.string() if isinstance(value, str) else pa.float64()
            for row in rows
            for name, value in row.items()
            if name not in _FIXED
        }
        fresh = pa.Table.from_pylist(rows, pa.schema(_FIXED | metrics))
        replaced = pc.field("folder").isin(pa.array(self._fresh, pa.string()))
        table = pa.concat_tables([self._table.filter(~replaced), fresh], promote_options="default")
        positions = pc.index_in(table["cell"], self._names)
        keys = pa.table({"cell": positions, "seed": table["seed"], "step": table["step"]})
        order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
        self._table = table = table.take(order)
        self._fresh = {}
        for place, (name, values) in enumerate(self._varied.items(), start=4):
            table = table.add_column(place, name, values.take(positions.take(order)))
        write_parquet(self._path, table)


def _column(values: list[Any]) -> pa.Array:
    """A setting's values in one type. Lists, and values of mixed kinds, become text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {int}, {float}, {int, float}):
        return pa.array(values)
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string())
