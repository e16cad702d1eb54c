"""A task that is a Python function."""

from collections.abc import Callable
from typing import Any

from archferry.core.errors import InputError
from archferry.core.space import Design, Space
from archferry.core.task import Outcome, Task


class FunctionTask(Task):
    """`score(choices)` returns a number, or an `Outcome` to record more metrics with it."""

    def __init__(
        self,
        space: Space,
        score: Callable[[dict[str, Any]], float | Outcome],
        name: str | None = None,
        minimize: bool = False,
    ) -> None:
        if not isinstance(space, Space) or not callable(score):
            raise InputError("A FunctionTask takes a space, such as a ChoiceSpace, and a function.")
        self.space = space
        self.score = score
        self.name = name or str(getattr(score, "__name__", "function"))
        self.minimize = minimize

    def evaluate(self, design: Design) -> float | Outcome:
        return self.score(self.space.choices(design))
