"""A task scores designs. An executor decides where, and how many at a time."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from archferry.core.space import Design, Space


@dataclass(frozen=True)
class Outcome:
    """One evaluation. It failed if `reward` is None. `metrics` become columns of the trials."""

    reward: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, score: object) -> "Outcome":
        """The outcome for whatever an objective returned: only a finite number is a reward."""
        outcome = score if isinstance(score, Outcome) else cls(None)
        value = score.reward if isinstance(score, Outcome) else score
        try:
            reward = math.nan if isinstance(value, str) else float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):
            reward = math.nan
        if math.isfinite(reward):
            return replace(outcome, reward=reward)
        error = outcome.error or f"The score was {value!r:.100}, not a finite number"
        return replace(outcome, reward=None, error=error)


class Task(ABC):
    """Test scores are no part of this interface, so no searcher can reach them."""

    name: str
    space: Space
    minimize: bool = False
    gpus: float = 0
    """What a worker takes for it, if the cluster has any."""
    device: str = "cpu"
    """For run.json."""

    @abstractmethod
    def evaluate(self, design: Design) -> float | Outcome: ...

    def fingerprint(self) -> str:
        """Text that changes when the scores would. A run resumes only on the same one."""
        return self.name

    def details(self) -> dict[str, Any]:
        """What architecture.json should say about the best design, besides the design."""
        return {}


def device_of(tasks: Iterable[Task]) -> str:
    return next((task.device for task in tasks if task.device != "cpu"), "cpu")


def measure(task: Task, design: Design) -> Outcome:
    """Evaluate and time a design. An exception makes a failed outcome."""
    started = time.perf_counter()
    try:
        outcome = Outcome.of(task.evaluate(design))
    except Exception as error:
        outcome = Outcome(None, error=f"{type(error).__name__}: {error}")
    return replace(outcome, seconds=time.perf_counter() - started)


class Executor(Protocol):
    """Evaluates up to `capacity` designs of one task at a time."""

    capacity: int

    def submit(self, design: Design) -> None: ...

    def next_finished(self) -> tuple[Design, Outcome]: ...


class SerialExecutor:
    capacity = 1

    def __init__(self, task: Task) -> None:
        self._task = task

    def submit(self, design: Design) -> None:
        self._design = design

    def next_finished(self) -> tuple[Design, Outcome]:
        return self._design, measure(self._task, self._design)
