"""The only search loop, and the only writer of trials."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from archferry.core.agent import History
from archferry.core.errors import InputError, RunError
from archferry.core.pace import Pace
from archferry.core.run_folder import RunFolder, write_design
from archferry.core.searcher import Searcher, SpaceExhausted, fresh_design
from archferry.core.space import Design, Space
from archferry.core.task import Executor, Outcome
from archferry.core.trial_log import TRIAL_COLUMNS, Row, TrialLog, read_trials, trials_table

if TYPE_CHECKING:
    import pandas as pd

FAILURES_BEFORE_STOP = 5
"""A run stops after this many failures while no evaluation has succeeded."""
REPEATS_BEFORE_RANDOM = 10
"""A searcher that proposes this many taken designs in a row is given a random one."""


@dataclass(frozen=True)
class Trial:
    number: int
    arch: str
    choices: dict[str, Any] = field(repr=False)
    design: Design = field(repr=False)
    status: str = "pending"
    reward: float | None = None
    seconds: float | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)
    metrics: Mapping[str, float] = field(default_factory=dict, repr=False)


OnStep = Callable[[Row], None]
"""Called with each new trial's row and `best_reward`, once the trial is safely recorded."""


class Study:
    def __init__(
        self,
        space: Space,
        searcher: Searcher,
        *,
        task_name: str,
        searcher_name: str,
        minimize: bool = False,
    ) -> None:
        self.space = space
        self.searcher = searcher
        self.minimize = minimize
        self.task_name = task_name
        self.searcher_name = searcher_name
        self.details: dict[str, Any] = {}
        """Further entries of architecture.json."""
        self.patience: float = FAILURES_BEFORE_STOP
        self.finished: list[Trial] = []
        self.pending: dict[Design, Trial] = {}
        self._best: Trial | None = None
        self._scores: dict[Design, float | None] = {}
        self._numbers: Iterator[int] = itertools.count()
        self._asked_at: dict[Design, float] = {}
        self._recorded: deque[Trial] = deque()
        self._folder: RunFolder | None = None
        self._log: TrialLog | None = None
        self._pace = Pace()

    def ask(self) -> Trial:
        """The next design to evaluate. Raises `SpaceExhausted` when none is left."""
        design = self._propose()
        return self._begin(design, next(self._numbers))

    def tell(self, trial: Trial, reward: float | Outcome | None) -> Trial:
        """Report a result, and get the finished trial. None or NaN records a failure."""
        pending = self.pending.get(trial.design)
        if pending is None:
            raise InputError(f"Trial {trial.number} is not pending. Tell each asked trial once.")
        outcome = Outcome.of(reward)
        if clashes := TRIAL_COLUMNS.keys() & outcome.metrics.keys():
            raise InputError(f"The metric name {min(clashes)!r} is taken. Rename the metric.")
        waited = time.perf_counter() - self._asked_at[trial.design]
        trial = replace(
            pending,
            status="failed" if outcome.reward is None else "ok",
            reward=outcome.reward,
            seconds=waited if outcome.seconds is None else outcome.seconds,
            error=outcome.error,
            metrics={name: float(value) for name, value in outcome.metrics.items()},
        )
        if self._log:
            self._log.append(self.row(trial))
        self._finish(trial)
        self.searcher.tell(trial.design, self._scores[trial.design])
        if self._folder and self._pace.due:
            self._save()
        return trial

    def run(self, executor: Executor, budget: int, on_step: OnStep | None = None) -> None:
        """Evaluate until `budget` trials are finished or the space is exhausted."""
        while self._recorded and len(self.finished) < budget:
            self._replay(self._recorded.popleft())
        interrupted = deque(self.pending.values())
        running = failures = 0
        exhausted = False
        while True:
            while not exhausted and running < min(executor.capacity, budget - len(self.finished)):
                try:
                    executor.submit((interrupted.popleft() if interrupted else self.ask()).design)
                    running += 1
                except SpaceExhausted:
                    exhausted = True
            if not running:
                return
            design, outcome = executor.next_finished()
            running -= 1
            trial = self.tell(self.pending[design], outcome)
            if on_step:
                on_step(self.row(trial) | {"best_reward": self._best and self._best.reward})
            failures += trial.reward is None
            if failures >= self.patience:
                self.require_success()

    @property
    def best(self) -> Trial:
        """The trial with the best reward; the earliest on a tie."""
        return self.require_success()

    def require_success(self) -> Trial:
        if self._best:
            return self._best
        if not self.finished:
            raise RunError("No trial has finished yet. Ask and tell first.")
        raise RunError(
            f"All {len(self.finished)} evaluations of {self.task_name} failed. "
            f"The last cause: {self.finished[-1].error}\nMend it, and repeat the command."
        )

    @property
    def trials(self) -> "pd.DataFrame":
        """One row per finished trial, in the order in which they finished."""
        frame = trials_table(map(self.row, self.finished)).to_pandas()
        frame.attrs["minimize"] = self.minimize
        return frame

    def history(self) -> History:
        designs = [trial.design for trial in self.finished]
        return History(
            self.task_name,
            np.array(designs, dtype=np.int64).reshape(-1, len(self.space.sizes)),
            np.array([self._scores[design] for design in designs], dtype=np.float64),
        )

    def row(self, trial: Trial) -> Row:
        return {
            "task": self.task_name,
            "searcher": self.searcher_name,
            "seed": self.searcher.seed,
            "trial": trial.number,
            "arch": trial.arch,
            "status": trial.status,
            "reward": trial.reward,
            "seconds": trial.seconds,
            "error": trial.error,
            **trial.metrics,
        }

    @contextmanager
    def kept_in(
        self, folder: RunFolder, checkpoints: bool = True, retry_failed: bool = False
    ) -> Iterator[None]:
        """Resume from `folder` and record into it. `run` replays trials newer than the checkpoint.

        Without `checkpoints` it replays them all, as a searcher shared by several studies needs.
        With `retry_failed`, or if nothing has succeeded, the failed trials are taken back.
        """
        self._log = TrialLog(folder.path)
        rows = read_trials(folder.path).to_pylist()
        succeeded = [row for row in rows if row["status"] == "ok"]
        if len(succeeded) < len(rows) and (retry_failed or not succeeded):
            folder.drop_checkpoint()
            self._log.set_failures_aside()
            # If the objective was right and those designs cannot work, this gets past them.
            self.patience += len(rows)
            rows = succeeded
        self.restore(rows, folder.load_checkpoint())
        self._folder = folder if checkpoints else None
        try:
            yield
            if checkpoints:
                self._save()
        finally:
            # An interrupt can leave the searcher half updated, so only the trials are written.
            self._log.flush()
            if self._best:
                self._write_best(folder)
            self._log = self._folder = None

    def get_state(self) -> dict[str, Any]:
        """The whole study, for those who keep it somewhere other than a run folder."""
        return {"rows": [self.row(trial) for trial in self.finished], **self._checkpoint()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a new study from `get_state`, or from `{"rows": ...}` alone by replaying."""
        self.restore(state["rows"], state if "searcher" in state else None)
        while self._recorded:
            self._replay(self._recorded.popleft())

    def _propose(self) -> Design:
        taken, limits = self._scores.keys(), self.searcher.limits
        for _ in range(REPEATS_BEFORE_RANDOM):
            design = self.space.canonical(self._legal(self.searcher.ask(taken)))
            if design not in taken and (limits is None or limits.admits(design)):
                return design
            self.searcher.repeated(design, self._scores.get(design))
        if limits:
            return limits.find(taken, self.searcher.rng)
        return self.space.canonical(fresh_design(self.space, taken, self.searcher.rng))

    def _legal(self, proposal: Any) -> Design:
        indices = self.space.design(proposal) if isinstance(proposal, Mapping) else proposal
        with suppress(TypeError, ValueError):
            if self.space.is_legal(design := tuple(int(index) for index in indices)):
                return design
        raise RunError(
            f"{self.searcher_name} proposed {proposal!r:.200}, which the space does not allow. "
            "Return a dict of choices, or for each decision an index that `space.mask` allows, "
            "as `space.sample(rng, 1)[0]` does."
        )

    def _trial(self, design: Design, number: int) -> Trial:
        return Trial(number, self.space.format(design), self.space.choices(design), design)

    def _begin(self, design: Design, number: int) -> Trial:
        self.pending[design] = self._trial(design, number)
        self._scores[design] = None
        self._asked_at[design] = time.perf_counter()
        return self.pending[design]

    def _finish(self, trial: Trial) -> None:
        self.pending.pop(trial.design, None)
        self._asked_at.pop(trial.design, None)
        self.finished.append(trial)
        score = None if trial.reward is None else -trial.reward if self.minimize else trial.reward
        self._scores[trial.design] = score
        leader = self._scores[self._best.design] if self._best else None
        if score is not None and (leader is None or score > leader):
            self._best = trial

    def _replay(self, trial: Trial) -> None:
        if trial.design not in self.pending:
            # Asking again moves the searcher's generator just as the first time did.
            with suppress(SpaceExhausted):
                self._propose()
        self._finish(trial)
        self.searcher.tell(trial.design, self._scores[trial.design])

    def restore(self, rows: list[Row], checkpoint: dict[str, Any] | None = None) -> None:
        """Give a new study its earlier trials. `run` replays those that the checkpoint lacks."""
        self._recorded = deque(self._from_row(row) for row in rows)
        used = {trial.number for trial in self._recorded}
        if checkpoint and checkpoint["finished"] <= len(rows):
            if checkpoint["searcher"] is not None:
                for _ in range(checkpoint["finished"]):
                    self._finish(self._recorded.popleft())
                self.searcher.set_state(checkpoint["searcher"])
                self.searcher.rng.bit_generator.state = checkpoint["rng"]
                if self.searcher.limits:
                    self.searcher.limits.set_state(checkpoint["limits"])
            for number, design in checkpoint["pending"]:
                used.add(self._begin(design, number).number)
        self._numbers = itertools.filterfalse(used.__contains__, itertools.count())

    def _from_row(self, row: Row) -> Trial:
        metrics = {k: v for k, v in row.items() if k not in TRIAL_COLUMNS and v is not None}
        fields = {name: row[name] for name in ("status", "reward", "seconds", "error")}
        trial = self._trial(self.space.parse(row["arch"]), row["trial"])
        return replace(trial, metrics=metrics, **fields)

    def _checkpoint(self) -> dict[str, Any]:
        return {
            "finished": len(self.finished),
            "pending": [(trial.number, trial.design) for trial in self.pending.values()],
            "rng": self.searcher.rng.bit_generator.state,
            "searcher": self.searcher.get_state(),
            "limits": self.searcher.limits and self.searcher.limits.get_state(),
        }

    def _save(self) -> None:
        assert self._folder and self._log
        with self._pace.saving():
            self._log.flush()
            self._folder.save_checkpoint(self._checkpoint())
            if self._best:
                self._write_best(self._folder)

    def _write_best(self, folder: RunFolder) -> None:
        if self._recorded:
            return  # A trial that is not replayed yet may be the best.
        best = self.best
        details = {"choices": best.choices, "reward": best.reward, **best.metrics, **self.details}
        write_design(folder.path, self.space.name, best.arch, details)
