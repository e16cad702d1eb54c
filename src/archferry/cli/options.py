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
