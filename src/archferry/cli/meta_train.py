"""`archferry meta-train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import results
from archferry.cli.trials import showing_trials


def meta_train(
    out: Annotated[Path, Option(help="The agent's folder. Repeat the command to resume.")],
    sources: Annotated[
        list[str] | None, Argument(help="Tasks, or finished searches, which cost no evaluation.")
    ] = None,
    searcher: Annotated[str | None, Option(help="catch (default) or catch-paper.")] = None,
    budget: Annotated[int | None, Option(help="Evaluations of each task (default 250).")] = None,
    seed: options.Seed = None,
    space: options.Space = None,
    reward: options.Reward = None,
    minimize: options.Minimize = None,
    subsets: Annotated[
        int | None,
        Option(
            min=1,
            max=1000,
            help="Make this many tasks from each image set: random classes and sizes.",
        ),
    ] = None,
    epochs: options.Epochs = None,
    device: options.Device = None,
    workers: options.Workers = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Learn from earlier tasks, so that a search of a new one needs few evaluations."""
    from archferry.core.settings import gather
    from archferry.jobs.search_settings import MetaTrainSettings

    flags = {"sources": sources or None, "searcher": searcher, "budget": budget, "seed": seed}
    flags |= {"space": space, "reward": reward, "minimize": minimize, "workers": workers}
    flags |= {"epochs": epochs, "device": device}
    settings = MetaTrainSettings.create(**gather(config, flags, assignments))

    from archferry import api
    from archferry.jobs.sources import with_subsets

    if subsets:
        settings = settings.model_copy(update={"sources": with_subsets(settings.sources, subsets)})

    with showing_trials("Meta-training", settings.budget) as on_step:
        agent = api.meta_train(out=out, on_step=on_step, **settings.model_dump())
    for history in agent.histories:
        results.print(f"Learned from {len(history.rewards)} evaluations of {history.task}.")
    results.print(f"Use the agent with: archferry search TASK --agent {out} --out RUN")
