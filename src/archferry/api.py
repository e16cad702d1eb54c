"""The searching jobs as Python functions: each fills its settings and picks where it runs."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archferry.core.agent import Agent
from archferry.core.study import OnStep
from archferry.jobs.meta_train import run_meta_train
from archferry.jobs.search import run_search
from archferry.jobs.search_settings import CompareSettings, MetaTrainSettings, SearchSettings
from archferry.jobs.study import Study

if TYPE_CHECKING:
    from archferry.analysis.comparison import Comparison
    from archferry.jobs.compare import OnProgress

# Fewer evaluations than this finish sooner than Ray starts.
_SMALL_COMPARISON = 5000


def search(
    task: Any, *, out: str | Path | None = None, on_step: OnStep | None = None, **settings: Any
) -> Study:
    """Search `task`: anything that `load_task` takes.

    The settings are `searcher="catch"`, `agent=None`, `budget=50`, `seed=0` and `load_task`'s.
    With `out`, the run is kept in that folder, and repeating the call resumes it.
    """
    checked = SearchSettings.create(task=task, **settings)
    return run_search(checked, out, on_step, task=task, **_objects(settings))


def meta_train(
    sources: Any, *, out: str | Path | None = None, on_step: OnStep | None = None, **settings: Any
) -> Agent:
    """Learn from earlier tasks, and from finished studies, run folders and DataFrames.

    The settings are `searcher="catch"`, `budget=250` for each task, `seed=0` and `load_task`'s.
    """
    sources = _listed(sources)
    checked = MetaTrainSettings.create(sources=sources, **settings)
    return run_meta_train(checked, out, on_step, sources=sources, **_objects(settings))


def compare(
    tasks: Any, *, out: str | Path, on_progress: "OnProgress" = lambda *_: None, **settings: Any
) -> "Comparison":
    """Run `searchers` on `tasks` side by side. The settings are those of `CompareSettings`."""
    tasks = _listed(tasks)
    checked = CompareSettings.create(tasks=tasks, **settings)

    from archferry.jobs.compare import in_this_process, run_compare
    from archferry.platform.cluster import usable_cpus
    from archferry.platform.pool import call_pool

    evaluations = len(tasks) * len(checked.searchers) * checked.seeds * checked.budget
    workers = checked.workers or (1 if evaluations < _SMALL_COMPARISON else usable_cpus())
    pool_for = functools.partial(call_pool, workers=workers) if workers > 1 else in_this_process
    return run_compare(checked, out, on_progress, pool_for, tasks=tasks, **_objects(settings))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    names = ("space", "searcher", "searchers", "agent", "sources")
    return {n: v for n, v in settings.items() if n in names and not isinstance(v, str)}
