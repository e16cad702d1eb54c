"""A sweep's leaderboard and best cell. The CLI, the API and the report all take them from here."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from archferry.analysis.results import run_table
from archferry.analysis.storage import local_folder
from archferry.core.errors import InputError, RunError
from archferry.core.run_folder import RunFolder


@dataclass(frozen=True, eq=False, repr=False)
class SweepResults:
    rows: pd.DataFrame
    """Those of results.parquet."""
    varied: list[str]
    """The columns that tell the cells apart."""
    metric: str
    minimize: bool
    cells: list[str]
    seeds: list[int]

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.cells)} cells; {len(self.final)} runs finished>"

    @property
    def final(self) -> pd.DataFrame:
        """The last row of each finished run."""
        return self.rows[self.rows["outcome"] == "finished"]

    @property
    def failures(self) -> pd.DataFrame:
        failed = self.rows[self.rows["outcome"] == "failed"]
        return failed[["cell", "seed", *self.varied, "step", "error"]].reset_index(drop=True)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """One row per cell that has begun, best first.

        `mean`, `low` and `high` (95 %, Student's t) are over the `seeds` runs that finished with a
        finite metric. A cell that lacks a seed stands behind all that have every one.
        """
        from scipy.special import stdtrit

        final = self.final.reindex(columns=["cell", self.metric])
        values = pd.to_numeric(final[self.metric], errors="coerce").astype(float)
        by_cell = values.where(np.isfinite(values)).groupby(final["cell"])
        board = self.rows.drop_duplicates("cell").set_index("cell")[self.varied]
        board["seeds"] = by_cell.count().reindex(board.index, fill_value=0)
        board["mean"] = by_cell.mean()
        margin = by_cell.sem().reindex(board.index) * stdtrit(board["seeds"] - 1, 0.975)
        board["low"], board["high"] = board["mean"] - margin, board["mean"] + margin
        for outcome in ("stopped", "failed"):
            board[outcome] = self.rows["outcome"].eq(outcome).groupby(self.rows["cell"]).sum()
        losses = board["mean"] if self.minimize else -board["mean"]
        return board.iloc[np.lexsort((losses, board["seeds"] < len(self.seeds)))].reset_index()

    @property
    def best(self) -> dict[str, Any] | None:
        """The leaderboard's first row. None while no run has finished with a finite metric."""
        return next(iter(self.leaderboard.head(1).query("seeds > 0").to_dict("records")), None)


class SweepFailed(RunError):
    """Some runs kept failing. All the others finished, and `results` holds everything."""

    def __init__(self, results: SweepResults) -> None:
        failures, total = results.failures, len(results.cells) * len(results.seeds)
        first = failures.iloc[0]
        super().__init__(
            f"{len(failures)} of {total} runs failed; repeat the command to try them again. "
            f"The first, {first['cell']} with seed {first['seed']}: {first['error']}"
        )
        self.results = results


def read_sweep(location: str | Path) -> SweepResults:
    """A sweep's folder or URI, finished or still running."""
    with local_folder(location, recursive=False) as copy:
        folder = RunFolder(copy.path) if RunFolder.holds_run(copy.path) else None
        if folder is None or "sweep" not in folder.info:
            raise InputError(f"There is no sweep in {location}. Give the --out of a sweep.")
        record = folder.info["sweep"]
        return SweepResults(
            run_table(folder).to_pandas(), **record | {"cells": list(record["cells"])}
        )
