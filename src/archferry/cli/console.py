"""What the CLI shows. Results go to standard output; notices and progress to standard error."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

# Markup is off so that users' text, such as a class named "[red]", stays text.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
notices = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notices.print(record.getMessage())


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(completed, note)`. The bar is drawn on a terminal only."""
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with progress.Progress(
        *columns, console=notices, transient=True, disable=not notices.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda completed, note: bar.update(task, completed=completed, note=note)
