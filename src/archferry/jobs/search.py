"""`archferry search`: one study of one task, kept in a run folder if one is named."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from archferry.core import study as core
from archferry.core.run_folder import RunFolder
from archferry.core.searcher import Limits
from archferry.core.study import OnStep
from archferry.core.task import Executor, SerialExecutor, Task
from archferry.core.trial_log import read_trials
from archferry.jobs.default_agent import default_agent
from archferry.jobs.edits import Code, code_of, record_code, require_unedited
from archferry.jobs.search_costs import cost_meters
from archferry.jobs.search_settings import SearchSettings
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.jobs.study import Study, resolve_agent
from archferry.tasks.costs import LATENCY, PARAMS, CostingExecutor, Meters, affordable_rows
from archferry.tasks.loading import load_task, names_images
from archferry.tasks.table import TableTask

logger = logging.getLogger(__name__)

_IMAGE_BUDGET_ON_A_CPU = 10

ExecutorFor = Callable[[Task], AbstractContextManager[Executor]]


def serial(task: Task) -> AbstractContextManager[Executor]:
    return nullcontext(SerialExecutor(task))


def run_search(
    settings: SearchSettings,
    out: str | Path | None,
    on_step: OnStep | None = None,
    executor_for: ExecutorFor = serial,
    **objects: Any,
) -> Study:
    """`objects` are a task, space, searcher or agent that `settings` holds only a label for."""
    named, options = objects.get("task", settings.task), settings.task_options(objects.get("space"))
    agent = resolve_agent(objects.get("agent", settings.agent))
    spec = SearcherSpec.parse(objects.get("searcher", settings.searcher))
    task, settings = load_task(named, **options), with_default_budget(settings)
    meters = cost_meters(settings, task, named)
    task, measured = within_limits(task, meters, settings)
    # The default agent is left out, so that a run resumes where the cache has been rebuilt.
    agent_fingerprint = agent and agent.fingerprint()
    trains_images = names_images(named) is not None
    if trains_images and agent is None and spec.transfers and task.space.name == "nb201":
        agent = default_agent()
    study = Study.of(task, spec, settings.seed, agent)
    study.searcher.limits, study.details = measured, task.details()
    with ExitStack() as stack:
        if out is not None:
            fingerprint = digest(task_fingerprint(task), agent_fingerprint)
            code = code_of(task, spec)
            stack.enter_context(recording(study, task, out, settings, fingerprint, code))
        if trains_images and len(study.finished) < settings.budget:
            _announce(task, settings, settings.budget - len(study.finished))
        executor = stack.enter_context(executor_for(task))
        if meters:
            exponent = settings.latency_exponent * (-1 if task.minimize else 1)
            executor = CostingExecutor(executor, meters, settings.latency_target_ms, exponent)
        study.run(executor, settings.budget, on_step)
    study.require_success()
    if trains_images and study.best.reward == 0:
        logger.warning("Every candidate scored 0, so none is better. Search with more --epochs.")
    return study


def with_default_budget(settings: SearchSettings) -> SearchSettings:
    if "budget" in settings.model_fields_set or not names_images(settings.task):
        return settings
    from archferry.tasks.images import training_device

    on_cpu = training_device(settings.task_options()["training"]) == "cpu"
    return settings.model_copy(
        update={"budget": _IMAGE_BUDGET_ON_A_CPU if on_cpu else settings.budget}
    )


def within_limits(
    task: Task, meters: Meters, settings: SearchSettings
) -> tuple[Task, Limits | None]:
    """A table without its rows that cost too much, or else the task with limits to measure."""
    given = {PARAMS: settings.max_params, LATENCY: settings.max_latency_ms}
    limits = {name: float(limit) for name, limit in given.items() if limit}
    if isinstance(task, TableTask) and meters:
        return affordable_rows(task, meters, limits), None
    if not limits:
        return task, None
    from archferry.jobs.limits import MeasuredLimits

    measured = MeasuredLimits(task.space, meters, limits)
    measured.require_possible()
    return task, measured


def _announce(task: Any, settings: SearchSettings, candidates: int) -> None:
    geometry, recipe = task.geometry, task.recipe
    # A cluster's devices and a team of workers cannot be timed from here.
    is_here = not settings.address and recipe.workers == 1
    seconds = task.estimated_seconds() * candidates / settings.workers if is_here else None
    logger.info(
        f"Training {candidates} {task.space.name} candidates for {recipe.epochs} epochs each "
        f"({recipe.recipe} recipe) on {len(task.data.train):,} images of {geometry.height}x"
        f"{geometry.width} pixels" + (f": about {math.ceil(seconds / 60)} min." if seconds else ".")
    )


@contextmanager
def recording(
    study: core.Study,
    task: Task,
    out: str | Path,
    settings: SearchSettings,
    fingerprint: str,
    code: Code,
    checkpoints: bool = True,
) -> Iterator[None]:
    """Keep `study` in a search's run folder, with all that meta-training needs to read it back."""
    is_mended = settings.accept_edits or settings.retry_failed
    if code and not is_mended and "ok" in read_trials(Path(out))["status"].to_pylist():
        require_unedited(out, code)
    with RunFolder.open(out, "search", settings, fingerprint, task.device) as folder:
        record_code(folder, code)
        folder.record(space=study.space.describe(), minimize=study.minimize)
        with study.kept_in(folder, checkpoints, settings.retry_failed):
            yield


def task_fingerprint(task: Task) -> str:
    return digest(task.fingerprint(), task.space.describe(), task.minimize)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
