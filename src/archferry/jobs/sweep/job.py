"""A sweep as its driver keeps it: what is left to run, and what has come back."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from archferry.analysis.results import RESULTS_FILE, run_table
from archferry.analysis.storage import Folder, is_uri, sole_writer
from archferry.analysis.sweep import SweepFailed, SweepResults, read_sweep
from archferry.core.errors import InputError, unknown
from archferry.core.pace import Pace
from archferry.core.run_folder import RunFolder
from archferry.core.settings import flatten
from archferry.core.trial_log import Row
from archferry.jobs.edits import record_code, require_unedited
from archferry.jobs.sweep.plan import Cell, SweepPlan
from archferry.jobs.sweep.run import LEAST_PAUSE_S, Run
from archferry.jobs.sweep.settings import SweepSettings
from archferry.jobs.sweep.table import ResultsTable


class Running(NamedTuple):
    run: Run
    step: int
    score: float | None


@dataclass(frozen=True)
class Progress:
    total: int
    outcomes: Counter[str]
    """How many runs are finished, stopped and failed."""
    running: list[Running]
    metric: str


OnProgress = Callable[[Progress], None]


class Sweep:
    """A scheduler executes `pending`, and reports through `update`, `fail` and `save`."""

    def __init__(
        self, plan: SweepPlan, storage: str, folder: Folder, on_progress: OnProgress
    ) -> None:
        self.plan, self.storage = plan, storage
        self._folder, self._on_progress = folder, on_progress
        self.table = ResultsTable(folder.path / RESULTS_FILE, plan.cells)
        asha = plan.settings.asha
        self.step_metric = (asha and asha.metric) or plan.cells[0].step_metric
        self._open: dict[str, Run] = {}
        self._running: dict[str, Running] = {}
        self._outcomes: Counter[str] = Counter()
        self._pace = Pace(LEAST_PAUSE_S)

    def pending(self) -> list[Run]:
        """A seed of every cell comes before the next, so that a partial sweep has every cell."""
        settings, outcomes = self.plan.settings, self.table.outcomes()
        over = ("finished", "stopped") if settings.asha else ("finished",)
        self._outcomes = Counter(outcome for outcome in outcomes.values() if outcome in over)
        runs = (self._run(cell, seed) for seed in settings.seeds for cell in self.plan.cells)
        self._open = {run.folder: run for run in runs if outcomes.get(run.folder) not in over}
        return list(self._open.values())

    def rungs(self, steps: int) -> list[int]:
        asha = self.plan.settings.asha
        rungs: list[int] = []
        while asha and (rung := asha.grace * asha.reduction ** len(rungs)) < steps:
            rungs.append(rung)
        return rungs

    def begin(self, run: Run) -> None:
        self._running.setdefault(run.folder, Running(run, 0, None))

    def update(self, run: Run, rows: list[Row], outcome: str | None = None) -> None:
        self.table.replace(run, rows, outcome)
        if outcome:
            self._open.pop(run.folder, None)
            self._running.pop(run.folder, None)
            self._outcomes[outcome] += 1
        elif rows:
            self._running[run.folder] = Running(run, len(rows), rows[-1].get(self.step_metric))

    def fail(self, run: Run, error: str) -> None:
        try:
            rows = run.saved_rows(self.storage)
        except (InputError, OSError, ValueError):
            rows = []  # The damage to its folder may be why it failed.
        self.update(run, [*rows, {"status": "failed", "error": error}], "failed")

    def fail_unreported(self) -> None:
        """Tune can drop a trial without a word, as when it cannot reuse a worker."""
        for run in list(self._open.values()):
            self.fail(run, "Ray ended it without a result.")

    def save(self, now: bool = False) -> None:
        if not (now or self._pace.due):
            return
        with self._pace.saving():
            if now or not self.table.is_written:
                self.table.write()
                self._folder.push()
            total = len(self.plan.cells) * len(self.plan.settings.seeds)
            running = list(self._running.values())
            self._on_progress(Progress(total, self._outcomes.copy(), running, self.step_metric))

    def _run(self, cell: Cell, seed: int) -> Run:
        job, rungs = self.plan.settings.job, self.rungs(cell.steps)
        return Run(cell.name, seed, job, cell.values, cell.then, cell.steps, rungs)


Scheduler = Callable[[Sweep, list[Run]], None]


def run_sweep(
    settings: SweepSettings, out: str | Path, schedule: Scheduler, on_progress: OnProgress
) -> SweepResults:
    """Raises `SweepFailed`, once every other run has ended, if some kept failing."""
    plan = SweepPlan.of(settings)
    storage = str(out if is_uri(out) else Path(out).resolve())
    with sole_writer(out) as copy:
        grown = _grown_cells(plan, copy.path, str(out))
        if plan.code and not settings.settings.get("accept_edits") and _has_results(copy.path):
            require_unedited(copy.path, plan.code)
        with RunFolder.open(copy.path, "sweep", settings, "each cell has its own") as folder:
            record_code(folder, plan.code)
            sweep = Sweep(plan, storage, copy, on_progress)
            # Saved before the new lengths are, or a kill in between would leave them looking done.
            sweep.table.reopen(grown)
            pending = sweep.pending()
            sweep.save(now=True)
            record = {"varied": list(plan.cells[0].varied), "seeds": settings.seeds}
            folder.record(
                sweep=record
                | {"metric": sweep.table.column_of(plan.metric)}
                | {"minimize": plan.minimizes(plan.metric)}
                | {"cells": {cell.name: [cell.identity, cell.steps] for cell in plan.cells}}
            )
            copy.push()
            try:
                if pending:
                    schedule(sweep, pending)
                sweep.fail_unreported()
            finally:
                sweep.save(now=True)
        results = read_sweep(copy.path)
    if len(results.failures):
        raise SweepFailed(results)
    if settings.metric and results.metric not in results.rows:
        error = unknown("metric", settings.metric, results.rows.select_dtypes("float"))
        raise InputError(f"{error}\nThe runs are saved: repeat the command with another metric.")
    return results


def _has_results(path: Path) -> bool:
    rows = run_table(RunFolder(path)) if RunFolder.holds_run(path) else None
    return rows is not None and len(rows) > 0 and "ok" in rows["status"].to_pylist()


def _grown_cells(plan: SweepPlan, path: Path, shown: str) -> list[str]:
    """The cells that now have more steps. Any other change to one that has begun is refused."""
    if not RunFolder.holds_run(path):
        return []
    folder, cells = RunFolder(path), {cell.name: cell for cell in plan.cells}
    recorded = folder.info.get("sweep", {}).get("cells")
    begun = run_table(folder) if recorded else None
    earlier = {name: recorded[name] for name in begun["cell"].unique().to_pylist()} if begun else {}
    if all(
        name in cells and cells[name].identity == identity and cells[name].steps >= steps
        for name, (identity, steps) in earlier.items()
    ):
        return [name for name, (_, steps) in earlier.items() if cells[name].steps > steps]
    groups = {"job", "settings", "grid", "variants", "random", "samples", "then"}
    before = flatten({name: value for name, value in folder.config.items() if name in groups})
    now = flatten(plan.settings.model_dump(mode="json", include=groups))
    differences = [
        f"{name} was {before.get(name, 'not set')}, now {now.get(name, 'not set')}"
        for name in before | now
        if before.get(name) != now.get(name)
    ] or [
        f"{plan.kind.length} was {steps}, now {cells[name].steps}"
        for name, (_, steps) in earlier.items()
        if name in cells and cells[name].steps < steps
    ][:1]
    raise InputError(
        f"{shown} holds a different sweep: {'; '.join(differences) or 'its data has changed'}.\n"
        "Repeat the original command to resume it, or use another --out."
    )
