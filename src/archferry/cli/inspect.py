"""`archferry inspect`."""

import json
from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import results
from archferry.cli.train import ARCHITECTURE_HELP


def inspect(
    architecture: Annotated[str, Argument(help=ARCHITECTURE_HELP)],
    scale: Annotated[
        str | None, Option(help="quick, cifar or imagenet (default: as trained, or else cifar).")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Show ARCHITECTURE with its parameters and multiply-accumulates.

    --set takes cells, channels, image_size and classes.
    """
    from archferry.core.settings import gather
    from archferry.jobs.inspect import InspectSettings, run_inspect

    flags = {"architecture": architecture, "scale": scale}
    facts = run_inspect(InspectSettings.create(**gather(config, flags, assignments)))
    if as_json:
        results.print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        results.print(f"{name:16} {value:,}" if isinstance(value, int) else f"{name:16} {value}")
