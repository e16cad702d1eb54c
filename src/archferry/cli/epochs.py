"""How `adapt` and `train` show their epochs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from archferry.cli.console import notices, progress_bar
from archferry.data.kinds import SCORE_TITLES

_SHARES = tuple(f"_{score}" for score in SCORE_TITLES)


def describe(row: Mapping[str, Any], titles: Mapping[str, str]) -> str:
    """The row's metrics under their titles, without those that it lacks."""
    return ", ".join(
        f"{title} {row[name]:.1%}" if name.endswith(_SHARES) else f"{title} {row[name]:.2f}"
        for name, title in titles.items()
        if row.get(name) is not None
    )


@contextmanager
def showing_epochs(
    total: int, titles: Mapping[str, str]
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield an ``on_step`` that moves a bar on a terminal, and writes a line per epoch to a log."""
    with progress_bar("Epochs", total) as show:

        def on_step(row: dict[str, Any]) -> None:
            show(row["epoch"], describe(row, titles))
            if not notices.is_terminal:
                notices.print(f"Epoch {row['epoch']}/{total}: {describe(row, titles)}")

        yield on_step
