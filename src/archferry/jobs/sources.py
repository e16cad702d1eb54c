"""SOURCE, as users name it: a task that is still to be evaluated, or evaluations already made."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from archferry.core.agent import History
from archferry.core.errors import InputError
from archferry.core.run_folder import RunFolder
from archferry.core.space import Space
from archferry.core.study import Study
from archferry.core.task import Task
from archferry.core.trial_log import read_trials
from archferry.spaces.choices import ChoiceSpace, InferredSpace
from archferry.spaces.registry import SPACES, load_space
from archferry.spaces.residual import ResidualSpace
from archferry.tasks.loading import load_task, names_images, resolve_space
from archferry.tasks.table import TableTask


@dataclass(frozen=True)
class Finished:
    """Evaluations that cost nothing more."""

    space: Space
    history: History

    @property
    def name(self) -> str:
        return self.history.task


def load_source(source: Any, **task_options: Any) -> Task | Finished:
    if isinstance(source, Study):
        finished = Finished(source.space, source.history())
    elif isinstance(source, str | Path) and RunFolder.holds_run(source):
        finished = _from_run(RunFolder(source), task_options["space"])
    elif hasattr(source, "columns"):
        finished = _from_frame(source, task_options)
    else:
        return load_task(source, **task_options)
    if not np.isfinite(finished.history.rewards).any():
        raise InputError(f"The source {finished.name} has no successful trial. Leave it out.")
    return finished


def with_subsets(sources: list[str], count: int) -> list[str]:
    """Each image set becomes `count` tasks: IMAGES#0, IMAGES#1 and so on."""
    images = [s for s in sources if not RunFolder.holds_run(s) and names_images(s)]
    if not images:
        raise InputError(
            "--subsets makes tasks from images, and no source is images. Leave it out."
        )
    return [
        f"{s}#{n}" if s in images else s
        for s in sources
        for n in range(count if s in images else 1)
    ]


def _from_run(folder: RunFolder, given_space: Any) -> Finished:
    if folder.job != "search" or "space" not in folder.info:
        raise InputError(f"{folder.path} is not a search's run folder. Give a task or a search.")
    space = _space_of(folder, given_space)
    trials = read_trials(folder.path)
    designs = np.array([space.parse(text) for text in trials["arch"].to_pylist()], dtype=np.int64)
    rewards = trials["reward"].to_numpy() * (-1 if folder.info["minimize"] else 1)
    name = trials["task"][0].as_py() if len(trials) else str(folder.path)
    return Finished(space, History(name, designs, rewards))


def _space_of(folder: RunFolder, given: Any) -> Space:
    description = folder.info["space"]
    if description["name"] == "choices":
        kind = InferredSpace if description.get("inferred") else ChoiceSpace
        return kind(description["decisions"])
    if description["name"] == "residual":
        return ResidualSpace.described(description)
    if description["name"] in SPACES:
        return load_space(description["name"])
    if given is None:
        raise InputError(f"{folder.path} searched your own space. Pass it as --space module:name.")
    return resolve_space(given)


def _from_frame(frame: Any, options: dict[str, Any]) -> Finished:
    """Any table, Optuna's `trials_dataframe()` or Tune's `get_dataframe()`."""
    for prefix, reward in (("params_", "value"), ("config/", None)):
        names = {c: c.removeprefix(prefix) for c in map(str, frame.columns) if c.startswith(prefix)}
        is_optuna = {"state", "value"} <= set(frame.columns)
        if names and is_optuna == (prefix == "params_"):
            if is_optuna and options["minimize"] is None:
                raise InputError("Optuna's table has no direction. Pass minimize=True or False.")
            frame = frame[frame["state"] == "COMPLETE"] if is_optuna else frame
            frame = frame.drop(columns=list(names.values()), errors="ignore").rename(columns=names)
            options = options | {"reward": reward or options["reward"]}
            options["decisions"] = options["decisions"] or list(names.values())
    table = load_task(frame, **options | {"training": None, "max_images": None})
    assert isinstance(table, TableTask)
    rewards = -table.rewards if table.minimize else table.rewards
    return Finished(table.space, History(table.name, table.designs, rewards))
