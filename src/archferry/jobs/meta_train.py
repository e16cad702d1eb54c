"""`archferry meta-train`: evaluate designs on each source task, then learn from all of them."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from archferry.core import study as core
from archferry.core.agent import AGENT_FILE, Agent
from archferry.core.errors import InputError
from archferry.core.files import write_parquet
from archferry.core.run_folder import RunFolder
from archferry.core.searcher import ITSELF
from archferry.core.space import Space
from archferry.core.study import OnStep
from archferry.core.task import Task, device_of
from archferry.core.trial_log import TRIALS_FILE, trials_table
from archferry.jobs.edits import code_of
from archferry.jobs.search import ExecutorFor, digest, recording, serial, task_fingerprint
from archferry.jobs.search_settings import MetaTrainSettings, SearchSettings
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.jobs.sources import Finished, load_source
from archferry.jobs.study import Study
from archferry.spaces.transfer import carry_history, common_space, same_layout

Keep = Callable[[int, core.Study, bool], AbstractContextManager[object]]
"""Records the study of the task at a position, with or without checkpoints."""


def run_meta_train(
    settings: MetaTrainSettings,
    out: str | Path | None,
    on_step: OnStep | None = None,
    executor_for: ExecutorFor = serial,
    **objects: Any,
) -> Agent:
    """`objects` are sources, a space or a searcher that `settings` holds only labels for."""
    spec = student_of(objects.get("searcher", settings.searcher))
    options = settings.task_options(objects.get("space"))
    sources = [load_source(s, **options) for s in objects.get("sources", settings.sources)]
    space_of(sources)
    if out is None:
        return train_agent(spec, sources, settings.budget, settings.seed, on_step, executor_for)

    tasks = [source for source in sources if isinstance(source, Task)]
    studies: list[core.Study] = []

    def keep(position: int, study: core.Study, checkpoints: bool) -> AbstractContextManager[None]:
        studies.append(study)
        task = tasks[position]
        own = SearchSettings(task=task.name, budget=settings.budget, seed=study.searcher.seed)
        own = own.model_copy(
            update={"searcher": study.searcher_name, "accept_edits": settings.accept_edits}
        )
        folder = Path(out) / "sources" / str(position)
        return recording(
            study, task, folder, own, task_fingerprint(task), code_of(task), checkpoints
        )

    fingerprint = digest(*map(source_fingerprint, sources))
    with RunFolder.open(out, "meta-train", settings, fingerprint, device_of(tasks)) as folder:
        agent = train_agent(
            spec, sources, settings.budget, settings.seed, on_step, executor_for, keep
        )
        rows = (study.row(trial) for study in studies for trial in study.finished)
        write_parquet(folder.path / TRIALS_FILE, trials_table(rows))
        agent.write(folder.path / AGENT_FILE)
    return agent


def train_agent(
    spec: SearcherSpec,
    sources: Sequence[Task | Finished],
    budget: int,
    seed: int,
    on_step: OnStep | None = None,
    executor_for: ExecutorFor = serial,
    keep: Keep = lambda *_: nullcontext(),
) -> Agent:
    space = space_of(sources)
    tasks = [source for source in sources if isinstance(source, Task)]
    student: Any = spec.build(space, seed)
    collector = collector_of(spec)
    in_turns = collector is None and all(
        same_layout(task.space.describe(), space.describe()) for task in tasks
    )
    with ExitStack() as stack:
        studies: list[core.Study] = []
        for position, task in enumerate(tasks):
            if in_turns:
                names = {"task_name": task.name, "searcher_name": spec.name}
                studies.append(core.Study(task.space, student, minimize=task.minimize, **names))
            else:
                studies.append(source_study(task, collector or spec, seed))
            stack.enter_context(keep(position, studies[-1], not in_turns))
        turn = student.settings.meta_episode if in_turns else budget
        for reached in [*range(turn, budget, turn), budget]:
            for task, study in zip(tasks, studies, strict=True):
                if in_turns:
                    student.begin_task(task.space, meta_training=True)
                with executor_for(task) as executor:
                    study.run(executor, reached, on_step)
    for study in studies:
        study.require_success()

    evaluated = iter(studies)
    results = [s.history if isinstance(s, Finished) else next(evaluated).history() for s in sources]
    pairs = list(zip(sources, results, strict=True))
    histories = tuple(carry_history(h, source.space.describe(), space) for source, h in pairs)
    if in_turns:
        student.begin_task(space, meta_training=True)
    unseen = [h for s, h in zip(sources, histories, strict=True) if not (in_turns and s in tasks)]
    return Agent(space.describe(), histories, seed, student.learn(unseen))


def student_of(searcher: Any) -> SearcherSpec:
    spec = SearcherSpec.parse(searcher)
    if not spec.transfers:
        raise InputError(f"`{spec.name}` uses no agent. Meta-train `catch` or `catch-paper`.")
    return spec


def collector_of(spec: SearcherSpec) -> SearcherSpec | None:
    """Who evaluates the source tasks. None is the searcher itself, learning as it goes."""
    name = spec.searcher_class.collector
    return None if name == ITSELF else SearcherSpec.parse(name or "random")


def source_study(task: Task, collector: SearcherSpec, seed: int) -> Study:
    """Its seed depends on the task's name, and not on which other sources there are."""
    return Study.of(task, collector, zlib.crc32(f"{seed} {task.name}".encode()) >> 1)


def space_of(sources: Sequence[Task | Finished]) -> Space:
    return common_space([source.name for source in sources], [source.space for source in sources])


def source_fingerprint(source: Task | Finished) -> str:
    if isinstance(source, Task):
        return task_fingerprint(source)
    return digest(source.history.designs.tolist(), source.history.rewards.tolist())
