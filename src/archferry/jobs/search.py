"""`archferry search`: one study of one task, kept in a run folder if one is named."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from archferry.core import study as core
from archferry.core.run_folder import RunFolder
from archferry.core.settings import Settings
from archferry.core.study import OnStep
from archferry.core.task import Executor, SerialExecutor, Task
from archferry.jobs.search_settings import SearchSettings
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.jobs.study import Study, resolve_agent
from archferry.tasks.loading import load_task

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
    task = load_task(
        objects.get("task", settings.task), **settings.task_options(objects.get("space"))
    )
    agent = resolve_agent(objects.get("agent", settings.agent))
    spec = SearcherSpec.parse(objects.get("searcher", settings.searcher))
    study = Study.of(task, spec, settings.seed, agent)
    with ExitStack() as stack:
        if out is not None:
            fingerprint = digest(task_fingerprint(task), agent and agent.fingerprint())
            stack.enter_context(recording(study, out, settings, fingerprint))
        study.run(stack.enter_context(executor_for(task)), settings.budget, on_step)
    study.require_success()
    return study


@contextmanager
def recording(
    study: core.Study,
    out: str | Path,
    settings: Settings,
    fingerprint: str,
    checkpoints: bool = True,
) -> Iterator[None]:
    """Keep `study` in a search's run folder, with all that meta-training needs to read it back."""
    with RunFolder.open(out, "search", settings, fingerprint) as folder:
        folder.record(space=study.space.describe(), minimize=study.minimize)
        with study.kept_in(folder, checkpoints):
            yield


def task_fingerprint(task: Task) -> str:
    return digest(task.fingerprint(), task.space.describe(), task.minimize)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
