"""The `archferry` command."""

import logging
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from archferry import __version__
from archferry.cli import (
    adapt,
    compare,
    demo,
    export,
    import_table,
    inspect,
    meta_train,
    report,
    search,
    sweep,
    train,
)
from archferry.cli.console import NoticeHandler, notices, results
from archferry.core.errors import InputError, RunError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "search": search.search,
    "meta-train": meta_train.meta_train,
    "compare": compare.compare,
    "adapt": adapt.adapt,
    "train": train.train,
    "export": export.export,
    "sweep": sweep.sweep,
    "report": report.report,
    "inspect": inspect.inspect,
    "import": import_table.import_table,
}
for _name, _command in _COMMANDS.items():
    # Without `short_help`, the list of commands cuts each summary off at the end of its line.
    app.command(_name, short_help=str(_command.__doc__).splitlines()[0])(_command)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Show it.")] = False) -> None:
    """Neural architecture search that carries over between tasks and domains."""
    if version:
        results.print(f"archferry {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("archferry")
    logger.handlers, logger.propagate = [NoticeHandler()], False
    logger.setLevel(logging.INFO)
    # Schedulers pre-empt with SIGTERM. As Ctrl-C, it unwinds through the code that saves.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="archferry")
    except (InputError, RunError, OSError) as error:
        notices.print(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            notices.print("Stopped. Finished work is saved; repeat the command to go on.")
        raise
