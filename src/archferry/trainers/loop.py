"""The one training loop: epochs, checkpoints, resuming and epochs.parquet."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import pyarrow as pa
import torch
from torch import Tensor

from archferry.core.errors import RunError
from archferry.core.files import write_parquet
from archferry.core.run_folder import RunFolder
from archferry.trainers.execution import Execution
from archferry.trainers.recipes import Training
from archferry.trainers.team import ALONE, Team

Row = dict[str, Any]
Checkpoint = dict[str, Any]
"""The `trainer`'s state, and the `rows` of the epochs so far."""
Checkpoints = Generator[Checkpoint, None, None]

BUILD_STREAM = 0
"""The random stream for initial weights. Epoch n uses stream n."""

_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string()}


class Trainer(Protocol):
    """Draws all its randomness from torch's generators, which the loop seeds for each epoch."""

    execution: Execution
    columns: Mapping[str, type]
    """Every metric that it can report. One that an epoch leaves out is stored as null."""

    @property
    def settings(self) -> Training: ...

    def train_epoch(self, epochs_done: int) -> Row: ...

    def evaluate(self) -> Row:
        """Metrics on validation data, after each epoch."""

    def finish(self) -> Row:
        """Metrics that are taken once, after the last epoch."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def fit(
    trainer: Trainer, folder: RunFolder | None = None, on_step: Callable[[Row], None] | None = None
) -> list[Row]:
    """Train to the last epoch, going on from ``folder``'s checkpoint, and return every row."""
    return keep_epochs(lambda start: run_epochs(trainer, start), trainer.columns, folder, on_step)


def run_epochs(trainer: Trainer, start: Checkpoint | None, score_each: bool = True) -> Checkpoints:
    """The checkpoint after each epoch from ``start`` on. Its tensors are the trainer's own.

    An epoch depends only on the state before it, the seed and its number, so a resumed run repeats
    an unbroken one. Without ``score_each``, only the last epoch is validated.
    """
    rows: list[Row] = []
    if start:
        trainer.load_state_dict(start["trainer"])
        rows = start["rows"]
    for epoch in range(len(rows) + 1, trainer.settings.epochs + 1):
        row = _run_epoch(trainer, epoch, score_each)
        rows = [*rows, dict.fromkeys(_all_columns(trainer.columns)) | row]
        yield {"trainer": trainer.state_dict(), "rows": rows}


def keep_epochs(
    epochs_from: Callable[[Checkpoint | None], Iterable[Checkpoint]],
    columns: Mapping[str, type],
    folder: RunFolder | None,
    on_step: Callable[[Row], None] | None,
) -> list[Row]:
    """Save checkpoints, wherever they are made. ``on_step`` gets each row once it is on disk."""
    schema = pa.schema({name: _ARROW_TYPES[kind] for name, kind in _all_columns(columns).items()})
    start = folder.load_checkpoint() if folder else None
    rows: list[Row] = start["rows"] if start else []

    def write_rows(folder: RunFolder) -> None:
        write_parquet(folder.path / "epochs.parquet", pa.Table.from_pylist(rows, schema))

    if folder and start:
        write_rows(folder)  # A kill may have come between the checkpoint and the table.
    for checkpoint in epochs_from(start):
        rows = checkpoint["rows"]
        if folder:
            folder.save_checkpoint(checkpoint)
            write_rows(folder)
        if on_step:
            on_step(dict(rows[-1]))
    return rows


def _all_columns(metrics: Mapping[str, type]) -> dict[str, type]:
    return {"epoch": int, **metrics, "seconds": float}


def _run_epoch(trainer: Trainer, epoch: int, score_each: bool) -> Row:
    started, is_last = time.perf_counter(), epoch == trainer.settings.epochs
    with trainer.execution.seeded(trainer.settings.seed, epoch):
        row = _require_finite(trainer.train_epoch(epoch - 1), epoch)
        with torch.no_grad():
            if score_each or is_last:
                row |= _require_finite(trainer.evaluate(), epoch)
            if is_last:
                row |= trainer.finish()
    return row | {"epoch": epoch, "seconds": time.perf_counter() - started}


def _require_finite(row: Row, epoch: int) -> Row:
    for name, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            kept = f" The checkpoint of epoch {epoch - 1} is kept." if epoch > 1 else ""
            raise RunError(
                f"Training diverged: {name} is {value} in epoch {epoch}.{kept} "
                "Start a new run with a lower learning_rate."
            )
    return row


@contextmanager
def explaining_out_of_memory(*settings_to_lower: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU and MPS allocators raise a plain RuntimeError.
        signs = ("can't allocate memory", "not enough memory", "out of memory")
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_typed and not any(sign in str(error) for sign in signs):
            raise
        first, *others = settings_to_lower
        raise RunError(
            f"Out of memory. Lower {first} with --set {first}=N, or else {', '.join(others)}."
        ) from error


class Averages:
    """Running means that stay on the device, so that a step never waits for the host."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = {}
        self._counts: dict[str, int] = {}

    def add(self, metrics: Mapping[str, Tensor], prefix: str = "") -> None:
        """Each metric is one value per image, or a batch's mean where batches are of one size."""
        for name, values in metrics.items():
            key = prefix + name
            self._parts.setdefault(key, []).append(values.detach().sum(dtype=torch.float32))
            self._counts[key] = self._counts.get(key, 0) + values.numel()

    def result(self, team: Team = ALONE) -> Row:
        """Over all workers' images."""
        own = {n: (torch.stack(p).sum().item(), self._counts[n]) for n, p in self._parts.items()}
        shares = [share for share in team.gather(own) if share]
        return {
            name: sum(share[name][0] for share in shares) / sum(share[name][1] for share in shares)
            for name in (shares[0] if shares else ())
        }
