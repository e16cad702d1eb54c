"""Jobs as Python functions: each fills its settings and picks where it runs."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archferry.core.agent import Agent
from archferry.core.study import OnStep
from archferry.jobs.meta_train import run_meta_train
from archferry.jobs.search import ExecutorFor, run_search, serial
from archferry.jobs.search_settings import CompareSettings, MetaTrainSettings, SearchSettings
from archferry.jobs.study import Study
from archferry.jobs.train import TrainSettings, Venue, VenueFor, local_venue, run_train
from archferry.jobs.training_run import TrainingResult
from archferry.trainers.recipes import refuse_numbered_gpu

if TYPE_CHECKING:
    from archferry.analysis.comparison import Comparison
    from archferry.analysis.sweep import SweepResults
    from archferry.jobs.compare import OnProgress
    from archferry.jobs.sweep import job
    from archferry.trainers.plan import Plan

# Fewer evaluations than this finish sooner than Ray starts.
_SMALL_COMPARISON = 5000


def search(
    task: Any, *, out: str | Path | None = None, on_step: OnStep | None = None, **settings: Any
) -> Study:
    """Search `task`: anything that `load_task` takes.

    The settings are `searcher="catch"`, `agent=None`, `budget=50`, `seed=0` and `load_task`'s.
    With `out`, the run is kept in that folder, and repeating the call resumes it. `workers`
    evaluations run at once, on this machine or on the Ray cluster at `address`.
    """
    checked = SearchSettings.create(task=task, **settings)
    with _executors(checked) as executor_for:
        return run_search(checked, out, on_step, executor_for, task=task, **_objects(settings))


def meta_train(
    sources: Any, *, out: str | Path | None = None, on_step: OnStep | None = None, **settings: Any
) -> Agent:
    """Learn from earlier tasks, and from finished studies, run folders and DataFrames.

    The settings are `searcher="catch"`, `budget=250` for each task, `seed=0` and `load_task`'s.
    """
    sources = _listed(sources)
    checked = MetaTrainSettings.create(sources=sources, **settings)
    objects = _objects(settings) | {"sources": sources}
    with _executors(checked) as executor_for:
        return run_meta_train(checked, out, on_step, executor_for, **objects)


def compare(
    tasks: Any, *, out: str | Path, on_progress: "OnProgress" = lambda *_: None, **settings: Any
) -> "Comparison":
    """Run `searchers` on `tasks` side by side. The settings are those of `CompareSettings`."""
    tasks = _listed(tasks)
    checked = CompareSettings.create(tasks=tasks, **settings)

    from archferry.jobs.compare import PoolFor, in_this_process, run_compare
    from archferry.platform.cluster import usable_cpus

    evaluations = len(tasks) * len(checked.searchers) * checked.seeds * checked.budget
    workers = checked.workers or (1 if evaluations < _SMALL_COMPARISON else usable_cpus())
    pool_for: PoolFor = in_this_process
    if workers > 1 or checked.address:
        refuse_numbered_gpu(checked.device, checked.training.get("device"))
        from archferry.platform.pool import call_pool

        pool_for = functools.partial(call_pool, workers=checked.workers, address=checked.address)
    return run_compare(checked, out, on_progress, pool_for, tasks=tasks, **_objects(settings))


def train(
    architecture: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    on_step: OnStep | None = None,
    **settings: Any,
) -> TrainingResult:
    """Run or resume a training in ``out``. ``settings`` are those of `TrainSettings`."""
    checked = TrainSettings.create(architecture=architecture, data=data, **settings)
    return run_train(checked, out, on_step, venue_for(checked))


def venue_for(settings: TrainSettings) -> VenueFor:
    def venue(plan: "Plan") -> AbstractContextManager[Venue]:
        if plan.useful_workers == 1 and not settings.address:
            return local_venue(plan)
        settings.require_device_for_a_team()
        from archferry.platform.ray_train import ray_venue

        return ray_venue(plan, settings.address)

    return venue


def sweep(
    config: str | Path | Mapping[str, Any],
    *,
    out: str | Path,
    on_progress: "job.OnProgress" = lambda _: None,
    **settings: Any,
) -> "SweepResults":
    """Run or resume the sweep in a YAML file, a dict, or the shipped file of that name.

    The settings override the sweep's, such as `address` and `seeds`, or else its job's. `out` is a
    folder or a URI. If runs keep failing, the others finish and then `SweepFailed` is raised.
    """
    from archferry.jobs.sweep.job import run_sweep
    from archferry.jobs.sweep.settings import sweep_settings

    def schedule(*work: Any) -> None:
        from archferry.platform import tune_sweep

        tune_sweep.schedule(*work)

    return run_sweep(sweep_settings(config, settings), out, schedule, on_progress)


def _executors(settings: SearchSettings | MetaTrainSettings) -> AbstractContextManager[ExecutorFor]:
    team = int(settings.training.get("workers", 1))
    if settings.workers == team == 1 and not settings.address:
        return nullcontext(serial)
    refuse_numbered_gpu(settings.device, settings.training.get("device"))
    from archferry.platform.pool import evaluation_pool

    return evaluation_pool(settings.workers, settings.address, team)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    names = ("space", "searcher", "searchers", "agent", "sources")
    return {n: v for n, v in settings.items() if n in names and not isinstance(v, str)}
