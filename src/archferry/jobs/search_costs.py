"""From a search's settings to the meters of its costs."""

import functools
from collections.abc import Callable
from typing import Any

from archferry.core.errors import InputError, UnknownName
from archferry.core.space import Design
from archferry.core.task import Task
from archferry.jobs.search_settings import SearchSettings
from archferry.tasks.costs import LATENCY, PARAMS, Meters, column_meter
from archferry.tasks.table import TableTask

_USUAL_COLUMNS = {PARAMS: ("params", "params_m"), LATENCY: ("latency_ms", "latency_s")}
_REMEDIES = {
    PARAMS: "Leave out --max-params.",
    LATENCY: "Name the latency with --set latency_column=NAME, and --set latency_table=FILE.",
}
_METHODS = {PARAMS: "parameters", LATENCY: "latency_ms"}


def cost_meters(settings: SearchSettings, task: Task, named: Any) -> Meters:
    """A task that can measure a cost always does. A table's column is read when it is asked for.

    `named` is what `task` was loaded from.
    """
    meters: dict[str, Callable[[Design], float]] = {
        cost: functools.cache(getattr(task, method))
        for cost, method in _METHODS.items()
        if hasattr(task, method)
    }
    own = named if isinstance(task, TableTask) and not isinstance(named, Task) else None
    if settings.max_params and PARAMS not in meters:
        meters[PARAMS] = _from_table(PARAMS, None, own, task)
    limited = settings.max_latency_ms or settings.latency_target_ms
    if settings.latency_table or settings.latency_column or (limited and LATENCY not in meters):
        table = settings.latency_table or own
        meters[LATENCY] = _from_table(LATENCY, settings.latency_column, table, task)
    return meters


def _from_table(cost: str, column: str | None, table: Any, task: Task) -> Callable[[Design], float]:
    if table is None:
        raise InputError(f"{task.name} has no {cost} to go by. {_REMEDIES[cost]}")
    for name in [column] if column else _USUAL_COLUMNS[cost]:
        try:
            return column_meter(table, name, task.space)
        except UnknownName as error:
            missing = error
    usual = " or ".join(_USUAL_COLUMNS[cost])
    raise missing if column else InputError(f"Looked for {usual}. {missing}\n{_REMEDIES[cost]}")
