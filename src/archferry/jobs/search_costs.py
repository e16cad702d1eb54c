"""From a search's settings to the meters of its costs."""

import functools
from collections.abc import Callable
from typing import Any

from archferry.core.errors import InputError, UnknownName
from archferry.core.space import Design
from archferry.core.task import Task
from archferry.jobs.search_settings import SearchSettings
from archferry.tasks.costs import LATENCY, PARAMS, Meters, column_meter
from archferry.tasks.loading import load_task
from archferry.tasks.table import TableTask

_USUAL_COLUMNS = {PARAMS: ("params", "params_m"), LATENCY: ("latency_ms", "latency_s")}
_REMEDIES = {
    PARAMS: "Leave out --max-params.",
    LATENCY: "Name the latency with --set latency_column=NAME, and --set latency_table=FILE.",
}
_METHODS = {PARAMS: "parameters", LATENCY: "latency_ms"}


def cost_meters(
    settings: SearchSettings, task: Task, named: Any, options: dict[str, Any]
) -> Meters:
    """A task that can measure a cost always does. A table's column is read when it is asked for."""
    meters: dict[str, Callable[[Design], float]] = {
        cost: functools.cache(getattr(task, method))
        for cost, method in _METHODS.items()
        if hasattr(task, method)
    }
    if settings.max_params and PARAMS not in meters:
        meters[PARAMS] = _from_table(PARAMS, None, named, options, task)
    wants_latency = settings.max_latency_ms or settings.latency_target_ms or settings.latency_column
    if settings.latency_table:
        meters[LATENCY] = _from_table(
            LATENCY, settings.latency_column, settings.latency_table, {}, task
        )
    elif settings.latency_column or (wants_latency and LATENCY not in meters):
        meters[LATENCY] = _from_table(LATENCY, settings.latency_column, named, options, task)
    return meters


def _from_table(
    cost: str, column: str | None, named: Any, options: dict[str, Any], task: Task
) -> Callable[[Design], float]:
    if isinstance(named, Task) or (options and not isinstance(task, TableTask)):
        raise InputError(f"{task.name} has no {cost} to go by. {_REMEDIES[cost]}")
    for name in [column] if column else _USUAL_COLUMNS[cost]:
        options = options | {"reward": name, "minimize": True}
        try:
            table = load_task(named, **options)
        except UnknownName as error:
            missing = error
        else:
            assert isinstance(table, TableTask)
            return column_meter(table, name, task.space)
    raise missing if column else InputError(f"{missing}\n{_REMEDIES[cost]}")
