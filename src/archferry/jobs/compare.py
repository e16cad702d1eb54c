"""`archferry compare`: searchers side by side, over tasks and seeds, with equal budgets."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from archferry.analysis.comparison import Comparison, write_comparison
from archferry.core import study as core
from archferry.core.agent import Agent, History
from archferry.core.errors import InputError, RunError
from archferry.core.files import write_parquet
from archferry.core.pace import WORK_PER_SAVE
from archferry.core.run_folder import RunFolder
from archferry.core.space import Design
from archferry.core.state import load_state, save_state
from archferry.core.task import SerialExecutor, Task, device_of
from archferry.core.trial_log import Row, trials_table
from archferry.jobs.edits import Code, code_of, record_code, require_unedited
from archferry.jobs.meta_train import collector_of, source_study, train_agent
from archferry.jobs.search import digest, task_fingerprint
from archferry.jobs.search_settings import CompareSettings
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.jobs.sources import Finished
from archferry.jobs.study import Study
from archferry.spaces.transfer import difference
from archferry.tasks.loading import load_column, load_task
from archferry.tasks.table import TableTask
from archferry.tasks.table_columns import lower_is_better

logger = logging.getLogger(__name__)

_SECONDS_AT_RISK = 1.0
_POSITION = "study_position"
"""The column that tells apart the sources which one searcher takes in turns."""

Call = tuple[Any, str, tuple[Any, ...]]
"""A key, the name of one of `Bench`'s methods, and its arguments."""
RunCalls = Callable[[Iterable[Call]], Iterator[tuple[Any, Any]]]
"""Yields each call's key with its result, in any order."""
PoolFor = Callable[["Bench"], AbstractContextManager[RunCalls]]
OnProgress = Callable[[str, int, int], None]
"""Called with the stage, the pieces of it that are done, and their total."""


class _Paused(Exception):
    pass


class _Stint:
    """Ends a call once its evaluations have taken a while, so that they come back to be saved.

    The next call goes on from `earlier`, the trials that this one returned.
    """

    def __init__(self, earlier: list[Row]) -> None:
        self._earlier = earlier
        self._started = time.perf_counter()
        self._seconds_left: float | None = None
        self._studies: list[core.Study] = []

    def resume(self, study: core.Study) -> core.Study:
        position = len(self._studies)
        study.restore([row for row in self._earlier if (row.get(_POSITION) or 0) == position])
        self._studies.append(study)
        return study

    def on_step(self, row: Row) -> None:
        if self._seconds_left is None:
            # Replaying the earlier trials should stay a small share of the work.
            replaying = time.perf_counter() - self._started - row["seconds"]
            self._seconds_left = _SECONDS_AT_RISK + WORK_PER_SAVE * replaying * bool(self._earlier)
        self._seconds_left -= row["seconds"]
        # Failures alone are not worth saving: the objective may be mended before the next call.
        if self._seconds_left < 0 and row["best_reward"] is not None:
            raise _Paused

    @property
    def trials(self) -> pa.Table:
        return trials_table(
            study.row(trial) | ({_POSITION: position} if position else {})
            for position, study in enumerate(self._studies)
            for trial in study.finished
        )


@dataclass(frozen=True)
class Bench:
    """The work of a comparison, in pieces that any process can do. It touches no file."""

    tasks: Sequence[Task]
    sources: Sequence[Task]
    searchers: Sequence[SearcherSpec]
    settings: CompareSettings

    def sources_for(self, task: int, searcher: int) -> list[int]:
        """Leave one task out: every source of the same space, except the task itself."""
        target = self.tasks[task]
        if not (self.searchers[searcher].transfers and self.settings.source_budget):
            return []
        return [
            position
            for position, source in enumerate(self.sources)
            if source.name != target.name
            and source.fingerprint() != target.fingerprint()
            and not difference(source.space.describe(), target.space.describe())
        ]

    def advance(self, work: str, earlier: list[Row], *arguments: Any) -> tuple[pa.Table, Any]:
        """Go on with the method named `work`: the trials so far, and its result if it ended."""
        stint, result = _Stint(earlier), None
        with suppress(_Paused):
            result = getattr(self, work)(stint, *arguments)
        return stint.trials, result

    def collect(self, stint: _Stint, source: int, collector: SearcherSpec, seed: int) -> History:
        study = stint.resume(source_study(self.sources[source], collector, seed))
        study.run(SerialExecutor(self.sources[source]), self.settings.source_budget, stint.on_step)
        study.require_success()
        return study.history()

    def meta_train(
        self, stint: _Stint, searcher: int, histories: dict[int, History | None], seed: int
    ) -> Agent:
        sources = [
            self.sources[source] if made is None else Finished(self.sources[source].space, made)
            for source, made in histories.items()
        ]
        return train_agent(
            self.searchers[searcher],
            sources,
            self.settings.source_budget,
            seed,
            stint.on_step,
            keep=lambda _, study, __: nullcontext(stint.resume(study)),
        )

    def search(
        self, stint: _Stint, task: int, searcher: int, seed: int, agent: Agent | None
    ) -> bool:
        study = stint.resume(Study.of(self.tasks[task], self.searchers[searcher], seed, agent))
        study.patience = math.inf  # A bad start is one of a searcher's results.
        study.run(SerialExecutor(self.tasks[task]), self.settings.budget, stint.on_step)
        return True


def in_this_process(bench: Bench) -> AbstractContextManager[RunCalls]:
    return nullcontext(lambda calls: ((k, getattr(bench, name)(*args)) for k, name, args in calls))


def run_compare(
    settings: CompareSettings,
    out: str | Path,
    on_progress: OnProgress = lambda *_: None,
    pool_for: PoolFor = in_this_process,
    **objects: Any,
) -> Comparison:
    """`objects` are tasks, sources, searchers or a space that `settings` holds only labels for."""
    options = settings.task_options(objects.get("space"))
    named_tasks = objects.get("tasks", settings.tasks)
    tasks = [load_task(task, **options) for task in named_tasks]
    named_sources = objects.get("sources", settings.sources)
    sources = tasks if named_sources is None else [load_task(s, **options) for s in named_sources]
    searchers = [SearcherSpec.parse(s) for s in objects.get("searchers", settings.searchers)]
    _tell_apart([*tasks, *sources], [*named_tasks, *(named_sources or named_tasks)])
    _require_distinct([t.name for t in tasks], "Name each, as in FunctionTask(space, score, name).")
    _require_distinct([searcher.name for searcher in searchers], "List each searcher once.")
    scores: dict[str, dict[Design, float]] = {}
    if settings.score:
        for task, named in zip(tasks, named_tasks, strict=True):
            scores[task.name] = load_column(named, settings.score, task.space)
    bench = Bench(tasks, sources, searchers, settings)
    _check_sources(bench)

    fingerprint = digest([(t.name, task_fingerprint(t)) for t in (*tasks, *sources)])
    if not settings.accept_edits:
        require_unedited(out, _code_with_results(bench, Path(out)))
    with RunFolder.open(out, "compare", settings, fingerprint, device_of(tasks)) as folder:
        record_code(folder, code_of(*tasks, *sources, *searchers))
        folder.record(running=True)
        with pool_for(bench) as run_calls:
            parts = _Runner(bench, folder.path, run_calls, on_progress).run()
        judged = [
            _judged(_read(own), t, scores.get(t.name)) for t, own in zip(tasks, parts, strict=True)
        ]
        transferring = [
            searcher.name
            for position, searcher in enumerate(searchers)
            if any(bench.sources_for(task, position) for task in range(len(tasks)))
        ]
        folder.record(
            minimized=[task.name for task in tasks if task.minimize],
            score_minimized=lower_is_better(settings.score or ""),
            transfer={name: _cold_twin(name, searchers) for name in transferring},
        )
        comparison = write_comparison(folder, pd.concat(judged, ignore_index=True))
        folder.record(running=False)
    return comparison


class _Runner:
    """Each piece of work has its own file. Trials are in Parquet, beside it until it is done."""

    def __init__(self, bench: Bench, folder: Path, run_calls: RunCalls, show: OnProgress) -> None:
        self._bench, self._folder, self._run_calls, self._show = bench, folder, run_calls, show
        self._collections: dict[Path, tuple[Any, ...]] = {}
        self._agents: dict[Path, tuple[int, dict[int, Path | None], int]] = {}
        for name in ("sources", "agents", "parts"):
            (folder / name).mkdir(exist_ok=True)

    def run(self) -> list[list[Path]]:
        """Do what is left, and return the files of each task's searches."""
        bench, settings = self._bench, self._bench.settings
        parts: list[list[Path]] = [[] for _ in bench.tasks]
        searches = {}
        for task in range(len(bench.tasks)):
            for searcher, spec in enumerate(bench.searchers):
                sources = bench.sources_for(task, searcher)
                for seed in range(settings.seeds):
                    part = self._folder / "parts" / f"{task}-{_slug(spec)}-{seed}.parquet"
                    parts[task].append(part)
                    if not part.exists() or pq.read_metadata(part).num_rows < settings.budget:
                        agent = self._plan_agent(task, searcher, sources, seed) if sources else None
                        searches[part] = (task, searcher, seed, agent)

        for file, history in self._do("Source tasks", "collect", self._collections, lambda *a: a):
            save_state(file, asdict(history))
            _trials_file(file).unlink()
        for file, trained in self._do("Agents", "meta_train", self._agents, _with_histories):
            trained.write(file)
            _trials_file(file).unlink()
        for _ in self._do("Searches", "search", searches, _with_agent):
            pass
        return parts

    def _plan_agent(self, task: int, searcher: int, sources: list[int], seed: int) -> Path:
        spec, seed = self._bench.searchers[searcher], seed % self._bench.settings.agents
        agent = self._folder / "agents" / f"{task}-{_slug(spec)}-{seed}.safetensors"
        if not agent.exists() and agent not in self._agents:
            files: dict[int, Path | None] = dict.fromkeys(sources)
            if collector := collector_of(spec):
                for source in sources:
                    name = f"{source}-{_slug(collector)}-{seed}.safetensors"
                    files[source] = file = self._folder / "sources" / name
                    if not file.exists():
                        self._collections[file] = (source, collector, seed)
            self._agents[agent] = (searcher, files, seed)
        return agent

    def _do(
        self, stage: str, work: str, pieces: dict[Path, Any], load: Callable[..., tuple[Any, ...]]
    ) -> Iterator[tuple[Path, Any]]:
        """Yield each piece's result. `load` reads the files among its arguments when it starts."""
        # A paused piece goes to the front, so that pieces end one after another.
        waiting, done = deque(pieces), 0

        def calls() -> Iterator[Call]:
            while waiting:
                file = waiting.popleft()
                yield file, "advance", (work, _rows(_trials_file(file)), *load(*pieces[file]))

        while waiting:
            for file, (trials, result) in self._run_calls(calls()):
                write_parquet(_trials_file(file), trials)
                if result is None:
                    waiting.appendleft(file)
                else:
                    done += 1
                    yield file, result
                self._show(stage, done, len(pieces))


def _code_with_results(bench: Bench, folder: Path) -> Code:
    """What has only failed so far may be mended freely."""
    files: dict[str, Task | SearcherSpec] = {
        **{f"parts/{position}-*": task for position, task in enumerate(bench.tasks)},
        **{f"sources/{position}-*": task for position, task in enumerate(bench.sources)},
        **{f"*/*-{_slug(spec)}-*": spec for spec in bench.searchers},
    }
    return code_of(*(used for pattern, used in files.items() if any(folder.glob(pattern))))


def _slug(spec: SearcherSpec) -> str:
    return digest(spec.name)[:12]


def _trials_file(piece: Path) -> Path:
    return piece.with_suffix(".parquet")


def _with_histories(searcher: int, files: dict[int, Path | None], seed: int) -> tuple[Any, ...]:
    return searcher, {s: file and History(**load_state(file)) for s, file in files.items()}, seed


def _with_agent(task: int, searcher: int, seed: int, agent: Path | None) -> tuple[Any, ...]:
    return task, searcher, seed, agent and Agent.load(agent)


def _rows(file: Path) -> list[Row]:
    return pq.ParquetFile(file).read().to_pylist() if file.exists() else []


def _read(parts: list[Path]) -> pd.DataFrame:
    """One task's trials. If every one failed, they are dropped, so that a repeat starts afresh."""
    tables = [pq.ParquetFile(part).read() for part in parts]
    trials = pa.concat_tables(tables, promote_options="default").to_pandas()
    if trials["reward"].isna().all():
        for part in parts:
            part.unlink()
        task, cause = trials[["task", "error"]].iloc[-1]
        raise RunError(
            f"Every evaluation of {task} failed. The last cause: {cause}\n"
            "Mend it, and repeat the command."
        )
    return trials


def _require_distinct(names: list[str], remedy: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"The name {name!r} occurs twice. {remedy}")


def _check_sources(bench: Bench) -> None:
    for searcher, spec in enumerate(bench.searchers):
        alone = [t.name for i, t in enumerate(bench.tasks) if not bench.sources_for(i, searcher)]
        if spec.transfers and alone:
            if spec.searcher_class.needs_agent:
                raise InputError(
                    f"`{spec.name}` needs earlier tasks, and {alone[0]} has none. "
                    "Add another task of its space, with a --source-budget above 0."
                )
            logger.info(f"`{spec.name}` has no source tasks for {', '.join(alone)}.")


def _cold_twin(name: str, searchers: Sequence[SearcherSpec]) -> str | None:
    """The searcher that shows how `name` does without transfer."""
    spec = next(spec for spec in searchers if spec.name == name)
    cold = spec.settings.model_copy(update={"meta": False})
    if "meta" not in type(spec.settings).model_fields:
        return next((other.name for other in searchers if other.source == "random"), None)
    return next((other.name for other in searchers if other.settings == cold), None)


def _judged(trials: pd.DataFrame, task: Task, scores: dict[Design, float] | None) -> pd.DataFrame:
    """Add what only the table's owner knows, now that every search is over."""
    if isinstance(task, TableTask):
        best = task.rewards.min() if task.minimize else task.rewards.max()
        rewards = trials["reward"].to_numpy()
        trials = trials.assign(regret=abs(rewards - best), rank=task.rank(rewards).astype(float))
    if scores is not None:
        by_text = {task.space.format(design): score for design, score in scores.items()}
        trials = trials.assign(score=trials["arch"].map(by_text))
    return trials


def _tell_apart(tasks: Sequence[Task], names: Sequence[Any]) -> None:
    """Files of one name in different folders go by their paths."""
    files = [(t, str(n)) for t, n in zip(tasks, names, strict=True) if isinstance(n, str | Path)]
    clashing = [
        (task, path)
        for task, path in files
        if any(o.name == task.name and o.fingerprint() != task.fingerprint() for o, _ in files)
    ]
    for task, path in clashing:
        task.name = path
