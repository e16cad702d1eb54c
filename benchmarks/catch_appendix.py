"""The figures and Table 1 of CATCH's appendix, with `catch-paper`.

    python benchmarks/catch_appendix.py PART TABLE.parquet --out DIR [--seeds N] [--agents N]

TABLE.parquet is NAS-Bench-201 as `archferry import` writes it. As in the paper, the reward is the
12-epoch validation accuracy, and a search is judged by the best fully trained accuracy it has seen.
The paper meta-trains on class subsets of ImageNet16; here it is on the other two tables.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import archferry
from archferry.analysis.plots import plot_comparison, principal_components
from archferry.catch.paper import PaperCatch

TASKS = ("cifar10-valid", "cifar100", "ImageNet16-120")
REWARD = {"reward": "valid_acc_12ep"}
# The paper's maxima are those of the benchmark's second training run.
PROTOCOL = REWARD | {"score": "valid_acc_run1"}
ABLATIONS = ["catch-paper", "catch-paper+meta=false", "catch-paper+evaluator=false"]
RIVALS = ["catch", "random", "optuna-tpe", "optuna-gp", "syne_tune_peer:SyneTune"]


def oracle_for(task):
    class OracleEvaluator(PaperCatch):
        """Reads every candidate's true reward without paying for it. No real search can."""

        def rate(self, candidates, z):
            if self.agent is None:  # Meta-training on the other tasks.
                return super().rate(candidates, z)
            return np.array([task.evaluate(design) for design in candidates])

    return OracleEvaluator


def save(comparisons, path):
    curves = pd.concat([comparison.curves for comparison in comparisons])
    curves["task"] = curves["task"].str.rpartition(":")[2]
    joined = replace(comparisons[0], curves=curves)
    figure = plot_comparison(joined, "best_score_seen")
    for axes in figure.axes:
        top = axes.dataLim.y1
        axes.set_ylim(top - 4, top + 0.2)
    figure.savefig(path, dpi=80)
    print(f"Best fully trained accuracy seen\n{joined.table('best_score_seen').T.to_string()}")


def print_test_accuracy(table, comparisons):
    """What a user would get: the test accuracy of the cell with the best reward."""
    trials = archferry.read_results([comparison.path for comparison in comparisons])
    chosen = trials.loc[trials.groupby(["searcher", "task", "seed"])["reward"].idxmax()]
    chosen = chosen.assign(task=chosen["task"].str.rpartition(":")[2])
    chosen = chosen.merge(pd.read_parquet(table, columns=["task", "arch", "test_acc"]))
    print(chosen.pivot_table("test_acc", "searcher", "task")[list(TASKS)].round(2).to_string())


def figure_1(tasks, table, out, **size):
    searchers = ["catch-paper", "evolution", "reinforce", "random"]
    settings = PROTOCOL | {"seeds": 500, "budget": 500} | size
    comparison = archferry.compare(tasks, searchers=searchers, out=out / "figure1", **settings)
    save([comparison], out / "catch-figure-1.png")


def figure_2(tasks, table, out, **size):
    """One agent adapts to each task while only its encoder learns."""
    agent = archferry.meta_train(tasks[:2], searcher="catch-paper", **REWARD)
    loaded = [archferry.load_task(task, **REWARD) for task in tasks]
    searcher = "catch-paper+learning=encoder"
    studies = [
        archferry.Study(task.space, searcher, agent=agent, seed=i) for i, task in enumerate(loaded)
    ]
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, epoch in zip(figure.subplots(1, 4), (2, 10, 30, 50), strict=True):
        for task, study in zip(loaded, studies, strict=True):
            while len(study.finished) < epoch:
                trial = study.ask()
                study.tell(trial, task.evaluate(trial.design))
        draws = np.array([[study.searcher.draw_z() for _ in range(100)] for study in studies])
        for name, points in zip(
            TASKS, np.split(principal_components(np.vstack(draws)), 3), strict=True
        ):
            axes.scatter(*points.T, s=8, label=name)
        axes.set_title(f"after {epoch} evaluations")
        between = draws.mean(1).var(0).sum() / np.vstack(draws).var(0).sum()
        print(f"After {epoch} evaluations, {between:.0%} of the variance of z lies between tasks")
    axes.legend()
    figure.savefig(out / "catch-figure-2.png", dpi=80)


def table_1(tasks, table, out, **size):
    """With Figure 3, which shows the same runs as curves."""
    settings = PROTOCOL | size
    comparisons = [archferry.compare(tasks, searchers=ABLATIONS, out=out / "table1", **settings)]
    for position, task in enumerate(tasks):
        oracle = oracle_for(archferry.load_task(task, **REWARD))
        folder = out / f"oracle{position}"
        comparisons.append(
            archferry.compare(task, sources=tasks, searchers=[oracle], out=folder, **settings)
        )
    save(comparisons, out / "catch-figure-3.png")
    print_test_accuracy(table, comparisons)


def rivals(tasks, table, out, **size):
    """The default `catch` and its peers under Table 1's protocol."""
    comparison = archferry.compare(tasks, searchers=RIVALS, out=out / "rivals", **PROTOCOL | size)
    save([comparison], out / "rivals.png")
    print_test_accuracy(table, [comparison])


PARTS = {"figure1": figure_1, "figure2": figure_2, "table1": table_1, "rivals": rivals}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("table")
    parser.add_argument("--out", type=Path, required=True)
    for name in ("--seeds", "--agents", "--workers"):
        parser.add_argument(name, type=int)
    arguments = {name: v for name, v in vars(parser.parse_args()).items() if v is not None}
    arguments["out"].mkdir(parents=True, exist_ok=True)
    PARTS[arguments.pop("part")]([f"{arguments['table']}:{task}" for task in TASKS], **arguments)
