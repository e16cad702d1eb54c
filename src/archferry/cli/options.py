"""Options that several commands share. A default of None leaves the choice to the settings."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[Path, typer.Option(help="Run folder. Repeat the command to resume.")]
Seed = Annotated[int | None, typer.Option(help="Random seed (default 0).")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or mps (default: the best present).")]
Config = Annotated[Path | None, typer.Option(help="YAML file of settings. Flags override it.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting; repeatable.")
]

TASK_HELP = (
    "A folder of images, a built-in table such as nb201/cifar10 or graph/cora, a CSV or Parquet "
    "file, FILE:task, or module:function."
)
Space = Annotated[
    str | None, typer.Option(help="nb201, darts, residual, residual-small, graph or module:name.")
]
Reward = Annotated[str | None, typer.Option(metavar="COLUMN", help="The table's column to search.")]
Epochs = Annotated[int | None, typer.Option(help="For images: epochs for each candidate.")]
Workers = Annotated[
    int | None, typer.Option(help="Evaluations to run at once, on Ray (default 1).")
]
Minimize = Annotated[
    bool | None, typer.Option("--minimize/--maximize", help="Whether a lower reward is better.")
]
