"""`archferry search`."""

from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import results
from archferry.cli.trials import showing_trials

SEARCHER_HELP = (
    "catch (default), catch-cold, catch-paper, random, evolution, reinforce, replay, optuna-tpe, "
    "optuna-gp or module:Class. Options follow a plus: catch-paper+evaluator=false."
)


def search(
    out: options.Out,
    task: Annotated[str | None, Argument(help=options.TASK_HELP)] = None,
    searcher: Annotated[str | None, Option(help=SEARCHER_HELP)] = None,
    agent: Annotated[str | None, Option(help="A folder that meta-train wrote.")] = None,
    budget: Annotated[
        int | None, Option(help="Evaluations (default 50; 10 for images on a CPU).")
    ] = None,
    seed: options.Seed = None,
    space: options.Space = None,
    reward: options.Reward = None,
    minimize: options.Minimize = None,
    max_latency_ms: Annotated[float | None, Option(help="Train no slower design.")] = None,
    max_params: Annotated[int | None, Option(help="Train no larger design.")] = None,
    epochs: options.Epochs = None,
    device: options.Device = None,
    workers: options.Workers = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Find the best design for TASK within a budget of evaluations."""
    from archferry.core.settings import gather
    from archferry.jobs.search_settings import SearchSettings

    flags: dict[str, object] = {
        "task": task,
        "searcher": searcher,
        "agent": agent,
        "budget": budget,
        "seed": seed,
    }
    flags |= {"space": space, "reward": reward, "minimize": minimize, "workers": workers}
    flags |= {"epochs": epochs, "device": device}
    flags |= {"max_latency_ms": max_latency_ms, "max_params": max_params}
    settings = SearchSettings.create(**gather(config, flags, assignments))

    from archferry import api
    from archferry.analysis.pareto import COSTS, pareto_front
    from archferry.jobs.search import with_default_budget

    settings = with_default_budget(settings)
    with showing_trials("Searching", settings.budget) as on_step:
        study = api.search(out=out, on_step=on_step, **settings.model_dump())
    count, failed = len(study.finished), [t for t in study.finished if t.status == "failed"]
    if count < settings.budget:
        results.print(f"The space is exhausted: {count} designs were all that it had to try.")
    if failed:
        results.print(f"{len(failed)} of {count} evaluations failed. The last: {failed[-1].error}")
        results.print("Once that is mended, --set retry_failed=true spends their budget again.")
    if len(front := pareto_front(study.trials, minimize=study.minimize)):
        columns = [c for c in ("trial", "raw_reward", "reward", *COSTS, "arch") if c in front]
        table = front[columns].to_string(
            index=False, float_format=lambda v: f"{v:,.0f}" if v >= 1000 else f"{v:.4g}"
        )
        results.print(f"Pareto front:\n{table}")
    results.print(f"Best of {count} evaluations: {study.best.arch}")
    results.print(
        f"Reward {study.best.reward:.6g}, at trial {study.best.number}. Run folder: {out}"
    )
