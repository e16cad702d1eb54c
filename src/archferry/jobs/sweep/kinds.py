"""What a sweep needs to know about each job: how to check it, run it and follow it up."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from archferry.core.agent import Agent
from archferry.core.settings import Settings
from archferry.core.task import Task
from archferry.data.kinds import SCORES
from archferry.jobs.adapt import AdaptSettings, run_adapt
from archferry.jobs.architecture_file import resolve_architecture
from archferry.jobs.edits import Code, code_of
from archferry.jobs.meta_train import run_meta_train, source_fingerprint, space_of, student_of
from archferry.jobs.search import (
    digest,
    run_search,
    task_fingerprint,
    with_default_budget,
    within_limits,
)
from archferry.jobs.search_costs import cost_meters
from archferry.jobs.search_settings import MetaTrainSettings, SearchSettings
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.jobs.sources import load_source
from archferry.jobs.study import resolve_agent
from archferry.jobs.train import TrainSettings, run_train
from archferry.spaces.transfer import carry_agent
from archferry.tasks.loading import load_task


@dataclass(frozen=True)
class Inputs:
    """What a job reads, once it is known to be usable."""

    fingerprint: str
    product: Any = None
    """A stand-in for what the job will hand to the next, with which that one can be checked."""
    minimize: bool = False
    gpus: float = 0
    """What a run would use, if the cluster has any."""
    code: Code = field(default_factory=dict)


class Inspector:
    """Makes the checks that the jobs make before they train. It reads each data set once."""

    def __init__(self) -> None:
        self._images = functools.cache(_images)
        self._task = functools.cache(functools.partial(_loaded, load_task, task_fingerprint))
        self._source = functools.cache(functools.partial(_loaded, load_source, source_fingerprint))
        self._agent = functools.cache(resolve_agent)

    def adapt(self, settings: AdaptSettings, _: Any) -> Inputs:
        from archferry.trainers.domains import choose_labels, prepare_domains

        source, source_print = self._images(settings.source)
        target, target_print = self._images(settings.target)
        prepare_domains(source, target, settings, choose_labels(source, target, settings)[0])
        return Inputs(digest(source_print, target_print), "darts-v2", gpus=settings.device != "cpu")

    def train(self, settings: TrainSettings, handed: str | None) -> Inputs:
        from archferry.trainers.labelled_data import with_splits

        architecture, _ = resolve_architecture(handed or settings.architecture)
        architecture.size(settings.scale, settings.cells, settings.channels)
        data, fingerprint = self._images(settings.data, settings.kind, settings.ignore_label)
        with_splits(data, settings)
        return Inputs(digest(fingerprint, architecture.text), gpus=settings.device != "cpu")

    def search(self, settings: SearchSettings, handed: Agent | None) -> Inputs:
        task, fingerprint = self._task(settings.task, json.dumps(settings.task_options()))
        within_limits(task, cost_meters(settings, task, settings.task), settings)
        if agent := handed or self._agent(settings.agent):
            carry_agent(agent, task.space)
            fingerprint = digest(fingerprint, agent.fingerprint())
        code = code_of(task, SearcherSpec.parse(settings.searcher))
        design = task.space.format(next(task.space.designs()))
        return Inputs(fingerprint, design, task.minimize, task.gpus, code)

    def meta_train(self, settings: MetaTrainSettings, _: Any) -> Inputs:
        student_of(settings.searcher)
        options = json.dumps(settings.task_options())
        sources, prints = zip(*(self._source(s, options) for s in settings.sources), strict=True)
        tasks = [source for source in sources if isinstance(source, Task)]
        return Inputs(
            digest(prints),
            Agent(space_of(sources).describe(), (), 0, {}),
            any(task.minimize for task in tasks),
            max((task.gpus for task in tasks), default=0),
            code_of(*tasks),
        )


def _images(name: str, *kind_and_ignore_label: Any) -> tuple[Any, str]:
    from archferry.trainers.labelled_data import load_labelled

    data = load_labelled(name, *kind_and_ignore_label)
    return data, data.fingerprint()


def _loaded(
    load: Callable[..., Any], fingerprint: Callable[[Any], str], name: str, options: str
) -> tuple[Any, str]:
    loaded = load(name, **json.loads(options))
    return loaded, fingerprint(loaded)


@dataclass(frozen=True)
class Kind:
    settings_class: type[Settings]
    inspect: Callable[[Inspector, Any, Any], Inputs]
    run: Callable[..., Any]
    length: str
    """The setting that counts the steps."""
    metric: Callable[[Any], str]
    """From its settings to its validation score, which every step has."""
    follow_up: str | None = None
    """The job of a sweep's `then`."""
    takes: str | None = None
    """As a follow-up: the setting that names the run before it."""
    with_length: Callable[[Any], Settings] = lambda settings: settings
    """Fills in a default length that the settings alone do not give."""


KINDS = {
    "adapt": Kind(
        AdaptSettings, Inspector.adapt, run_adapt, "epochs", lambda _: "target_valid_acc", "train"
    ),
    "train": Kind(
        TrainSettings,
        Inspector.train,
        run_train,
        "epochs",
        lambda settings: f"valid_{SCORES[settings.kind]}",
        takes="architecture",
    ),
    "search": Kind(
        SearchSettings,
        Inspector.search,
        run_search,
        "budget",
        lambda _: "best_reward",
        "train",
        "agent",
        with_default_budget,
    ),
    "meta-train": Kind(
        MetaTrainSettings,
        Inspector.meta_train,
        run_meta_train,
        "budget",
        lambda _: "best_reward",
        "search",
    ),
}
