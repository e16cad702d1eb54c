"""`archferry compare`."""

from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import progress_bar, results
from archferry.cli.search import SEARCHER_HELP

_SEARCHERS_HELP = f"The first is tested against each of the others. Each is {SEARCHER_HELP}"


def compare(
    out: options.Out,
    tasks: Annotated[list[str] | None, Argument(help=options.TASK_HELP)] = None,
    searchers: Annotated[str | None, Option(metavar="A,B", help=_SEARCHERS_HELP)] = None,
    seeds: Annotated[
        int | None, Option(help="Searches per task and searcher (default 100).")
    ] = None,
    budget: Annotated[int | None, Option(help="Evaluations per search (default 50).")] = None,
    source_budget: Annotated[
        int | None, Option(help="Evaluations of each other task (default 250; 0 for no transfer).")
    ] = None,
    score: Annotated[
        str | None, Option(metavar="COLUMN", help="Judge by this column. No searcher sees it.")
    ] = None,
    workers: Annotated[int | None, Option(help="Processes (default: one per CPU).")] = None,
    space: options.Space = None,
    reward: options.Reward = None,
    minimize: options.Minimize = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Run searchers side by side. Transfer is from the other tasks, leaving one out."""
    from archferry.core.settings import gather
    from archferry.jobs.search_settings import CompareSettings

    flags = {"tasks": tasks or None, "searchers": searchers, "seeds": seeds, "budget": budget}
    flags |= {"source_budget": source_budget, "score": score, "workers": workers}
    flags |= {"space": space, "reward": reward, "minimize": minimize}
    settings = CompareSettings.create(**gather(config, flags, assignments))

    from archferry import api
    from archferry.analysis.comparison import MEASURE_TITLES

    with progress_bar("Comparing", 100) as show:
        comparison = api.compare(
            out=out,
            on_progress=lambda stage, done, total: show(100 * done // total, stage),
            **settings.model_dump(),
        )
    results.print(
        f"After {settings.budget} evaluations, over {settings.seeds} seeds [95 % interval]"
    )
    for measure in comparison.measures:
        table = comparison.table(measure).rename_axis(index=None, columns=None)
        results.print(f"\n{MEASURE_TITLES[measure]}\n{table.to_string()}")
    results.print("", *comparison.conclusions(), sep="\n")
    results.print(f"Trials, curves and tests are in {out}")
