"""What a design costs to deploy, and the tasks and executors that take that into account."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from archferry.core.errors import InputError
from archferry.core.space import Design, Space, as_designs
from archferry.core.task import Executor, Outcome
from archferry.spaces.restricted import unrestricted
from archferry.tasks.loading import load_column
from archferry.tasks.table import TableTask

PARAMS, LATENCY = "params", "latency_ms"
Meters = Mapping[str, Callable[[Design], float]]
"""For each cost, the function that finds it. NaN means that it is not known."""

_UNITS = {"params_m": 1e6, "_s": 1e3, "_us": 1e-3}


def column_meter(table: Any, column: str, space: Space) -> Callable[[Design], float]:
    """Costs from a table's column. The ending of its name gives its unit."""
    scale = next((unit for ending, unit in _UNITS.items() if column.endswith(ending)), 1)
    costs = load_column(table, column, space)
    return lambda design: round(costs.get(design, math.nan) * scale, 6)


def impossible(limits: Mapping[str, float], least: Mapping[str, float]) -> InputError:
    """`least` holds the lowest value found of each limited cost."""
    words = {
        LATENCY: "the fastest found takes {:.4g} ms",
        PARAMS: "the smallest found has {:,.0f} parameters",
    }
    found = ", and ".join(words[name].format(least[name]) for name in limits)
    flags = " or ".join(f"--max-{name.replace('_', '-')}" for name in limits)
    return InputError(f"No design is within the limits: {found}. Raise {flags}.")


def affordable_rows(table: TableTask, meters: Meters, limits: Mapping[str, float]) -> TableTask:
    designs = as_designs(table.designs)
    costs = {
        name: np.array([meter(design) for design in designs]) for name, meter in meters.items()
    }
    kept = np.all([costs[name] <= limits.get(name, np.inf) for name in costs], axis=0)
    if not kept.any():
        raise impossible(limits, {name: np.fmin.reduce(costs[name]) for name in limits})
    space = unrestricted(table.space)
    return TableTask(
        table.name, space, table.designs[kept], table.rewards[kept], minimize=table.minimize
    )


class CostingExecutor:
    """Adds each design's costs to its outcome.

    With a `target_ms`, the reward becomes reward * (latency / target) ** exponent, as in MnasNet,
    and the task's own reward is kept as `raw_reward`.
    """

    def __init__(
        self, inner: Executor, meters: Meters, target_ms: float | None, exponent: float
    ) -> None:
        self.capacity = inner.capacity
        self._inner, self._meters = inner, meters
        self._target_ms, self._exponent = target_ms, exponent

    def submit(self, design: Design) -> None:
        self._inner.submit(design)

    def next_finished(self) -> tuple[Design, Outcome]:
        design, outcome = self._inner.next_finished()
        if outcome.reward is None:
            return design, outcome
        metrics = {
            **outcome.metrics,
            **{name: meter(design) for name, meter in self._meters.items()},
        }
        if self._target_ms is None:
            return design, replace(outcome, metrics=metrics)
        # Slowness must make a negative reward worse too.
        exponent = self._exponent if outcome.reward >= 0 else -self._exponent
        reward = outcome.reward * (metrics[LATENCY] / self._target_ms) ** exponent
        metrics["raw_reward"] = outcome.reward
        return design, Outcome.of(replace(outcome, reward=reward, metrics=metrics))
