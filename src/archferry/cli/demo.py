"""`archferry demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from archferry.cli.console import notices, results
from archferry.cli.trials import showing_trials

_SOURCES = ("nb201/cifar10", "nb201/cifar100")
_TARGET = "nb201/imagenet16"
_SOURCE_BUDGET, _BUDGET = 250, 50


def demo(
    out: Annotated[Path, Option(help="Folder for the agent and both searches.")],
    seed: Annotated[int, Option(help="Random seed.")] = 0,
) -> None:
    """Meta-train on two NAS-Bench-201 tasks, then search a third beside random search."""
    from archferry import api
    from archferry.analysis.report import report
    from archferry.tasks.builtin import builtin_table

    notices.print(f"Meta-training on {' and '.join(_SOURCES)}, {_SOURCE_BUDGET} evaluations each.")
    with showing_trials("Meta-training", _SOURCE_BUDGET) as on_step:
        api.meta_train(
            _SOURCES, budget=_SOURCE_BUDGET, seed=seed, out=out / "agent", on_step=on_step
        )
    table = builtin_table(_TARGET)
    lines = [
        f"Best of {_BUDGET} evaluations on {_TARGET}, where the top is {table.rewards.max():.2f} %:"
    ]
    for searcher, agent in (("catch", out / "agent"), ("random", None)):
        with showing_trials(searcher, _BUDGET) as on_step:
            best = api.search(
                _TARGET,
                searcher=searcher,
                agent=agent,
                budget=_BUDGET,
                seed=seed,
                out=out / searcher,
                on_step=on_step,
            ).best
        assert best.reward is not None
        rank = f"rank {table.rank(best.reward):,} of {len(table.rewards):,}"
        lines.append(
            f"  {searcher:<7} {best.reward:.2f} % validation accuracy, {rank}\n    {best.arch}"
        )
    results.print(*lines, f"The report is {report(out, out / 'report.html')}", sep="\n")
