"""One cell with one seed, as a worker runs it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock

from archferry.analysis.results import run_table
from archferry.analysis.storage import holds_run, local_folder
from archferry.core.errors import RunError
from archferry.core.pace import Pace
from archferry.core.run_folder import RunFolder
from archferry.core.trial_log import Row
from archferry.jobs.search import digest
from archferry.jobs.sweep.kinds import KINDS
from archferry.jobs.sweep.plan import HANDED
from archferry.jobs.sweep.settings import Values

_LOCK_WAIT_S = 300
"""A worker outlives its lost node or driver for a while, and holds its run meanwhile."""
LEAST_PAUSE_S = 0.5


@dataclass(frozen=True)
class Run:
    cell: str
    seed: int
    job: str
    values: Values
    then: dict[str, Values]
    steps: int
    rungs: list[int]
    """The steps after which ASHA may stop it."""

    @property
    def folder(self) -> str:
        return f"runs/{digest(self.cell)[:10]}-{self.seed}"

    def execute(self, storage: str, publish: Callable[[list[Row]], None]) -> list[Row]:
        """Run or resume, and return a row per step. `publish` gets the rows so far, once saved."""
        require_storage(storage)
        with local_folder(storage, self.folder) as folder:
            folder.path.mkdir(parents=True, exist_ok=True)
            pace = Pace(LEAST_PAUSE_S)

            def save(now: bool = False) -> None:
                if now or pace.due:
                    with pace.saving():
                        folder.push()
                        publish(step_rows(folder.path))

            with filelock.FileLock(folder.path / ".run.lock", timeout=_LOCK_WAIT_S):
                try:
                    return self._work(folder.path, save)
                finally:
                    folder.push()

    def saved_rows(self, storage: str) -> list[Row]:
        with local_folder(storage, self.folder) as folder:
            return step_rows(folder.path)

    def _work(self, path: Path, save: Callable[..., None]) -> list[Row]:
        kind = KINDS[self.job]
        settings = kind.settings_class.create(**self.values, seed=self.seed)
        kind.run(settings, path, lambda row: save(_step_of(row) in self.rungs))
        # Meta-training on finished searches evaluates nothing, and still has an outcome.
        rows = step_rows(path) or [{}]
        for stage, values in self.then.items():
            follow_up = KINDS[str(kind.follow_up)]
            values = {name: path if value == HANDED else value for name, value in values.items()}
            # A run that is extended may find something else, which is then followed up anew.
            own = path / "then" / f"{stage}-{self.steps}"
            follow_up.run(
                follow_up.settings_class.create(**values, seed=self.seed), own, lambda _: save()
            )
            last = step_rows(own)[-1]
            kept = [name for name in last if name.startswith("best_")] or last
            rows[-1] |= {f"{stage}.{name}": last[name] for name in kept}
        return rows


def _step_of(row: Row) -> int:
    return row["trial"] + 1 if "trial" in row else row["epoch"]


def require_storage(storage: str) -> None:
    if not holds_run(storage):
        raise RunError(
            "The sweep's storage is not visible here. Give --out a folder that every node "
            "mounts, or a URI such as s3://bucket/runs."
        )


def step_rows(path: Path) -> list[Row]:
    """A run folder's epochs or evaluations, without the columns that the sweep has already."""
    if not RunFolder.holds_run(path):
        return []
    folder = RunFolder(path)
    rows = run_table(folder).to_pylist()
    if folder.job == "search":
        _add_best(rows, folder)
    elif folder.job == "meta-train":
        rows = []
        earlier: list[float] = []
        for source in sorted(path.glob("sources/*/run.json"), key=lambda p: int(p.parent.name)):
            own = step_rows(source.parent)
            task = RunFolder(source.parent).config.get("task")
            reached = [row.pop("best_reward") for row in own]
            for row, best in zip(own, reached, strict=True):
                row.pop("best_arch")
                mean = None if best is None else statistics.fmean([*earlier, best])
                rows.append(row | {"source": task, "best_reward": mean})
            earlier += [best for best in reached[-1:] if best is not None]
    dropped = ("epoch", "task", "searcher", "seed", "trial")
    return [{name: row[name] for name in row if name not in dropped} for row in rows]


def _add_best(rows: list[Row], folder: RunFolder) -> None:
    sign = -1 if folder.info.get("minimize") else 1
    best: Row = {"best_reward": None, "best_arch": None}
    for row in rows:
        reward, leader = row["reward"], best["best_reward"]
        if reward is not None and (leader is None or sign * reward > sign * leader):
            best = {"best_reward": reward, "best_arch": row["arch"]}
        row |= best
