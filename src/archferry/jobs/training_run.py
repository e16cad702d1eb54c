"""What `adapt` and `train` share: one trainer run in one folder, and its result."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from archferry.core.files import write_parquet
from archferry.core.run_folder import RunFolder
from archferry.spaces.architecture import Architecture

if TYPE_CHECKING:
    import pandas as pd

    from archferry.data.image_set import ImageSet
    from archferry.trainers.execution import Execution
    from archferry.trainers.loop import Trainer

OnStep = Callable[[dict[str, Any]], None]

NameOrPath = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, os.PathLike) else value)
]


@dataclass(frozen=True)
class TrainingResult:
    path: Path
    architecture: Architecture
    rows: list[dict[str, Any]]
    """Those of epochs.parquet."""

    @property
    def final(self) -> dict[str, Any]:
        """The last epoch's row, which also holds the metrics that are taken only at the end."""
        return self.rows[-1]

    @property
    def epochs(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)


def fit_in_folder(
    trainer: "Trainer", folder: RunFolder, splits: Mapping[str, "ImageSet"], on_step: OnStep | None
) -> list[dict[str, Any]]:
    from archferry.trainers.loop import fit

    write_splits(folder, splits)
    folder.record(precision=precision_of(trainer.execution))
    return fit(trainer, folder, on_step)


def write_splits(folder: RunFolder, splits: Mapping[str, "ImageSet"]) -> None:
    from archferry.data.splits import split_table

    if not (folder.path / "splits.parquet").exists():
        write_parquet(folder.path / "splits.parquet", split_table(splits))


def precision_of(execution: "Execution") -> str:
    return "bfloat16" if execution.bfloat16 else "float32"
