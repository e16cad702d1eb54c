"""Progress of the commands that evaluate designs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from archferry.cli.console import progress_bar


@contextmanager
def showing_trials(title: str, budget: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    with progress_bar(title, budget) as show:

        def on_step(row: dict[str, Any]) -> None:
            best = "" if row["best_reward"] is None else f", best {row['best_reward']:.5g}"
            show(row["trial"] + 1, f"{row['task']}{best}")

        yield on_step
