"""How good a design each searcher finds. Every table is one resumable `archferry.compare` run.

python benchmarks/search_quality.py TABLE --out DIR [--seeds N] [--searchers A,B]
"""

import argparse
from types import SimpleNamespace

import numpy as np
import pandas as pd

import archferry
from archferry.analysis.plots import plot_comparison
from archferry.analysis.statistics import mean_with_interval
from archferry.core.run_folder import RunFolder

TUNING_HALF = [f"graph/{name}" for name in ("arxiv", "citeseer", "computers", "cora")]
UNSEEN_HALF = [f"graph/{name}" for name in ("cs", "photo", "physics", "pubmed")]
GRAPH = TUNING_HALF + UNSEEN_HALF
NB201 = ["nb201/cifar10", "nb201/cifar100", "nb201/imagenet16"]
SYNE_TUNE = "syne_tune_peer:SyneTune"
PEERS = ["random", "evolution", "reinforce", "optuna-tpe", "optuna-gp", "replay", SYNE_TUNE]
ABLATIONS = [
    f"catch+{option}"
    for option in (
        *("encoder=false", "ppo=false", "evaluator=false", "wiring=false"),
        *("refit=false", "meta_rounds=0", "trust=0"),
    )
]


class Landscape(archferry.Task):
    """An NK landscape: the mean of 16 random tables, each over a decision and two others."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.name = f"nk{seed}"
        self.space = archferry.ChoiceSpace({f"d{i}": list("abcd") for i in range(16)})
        others = [rng.choice(np.delete(np.arange(16), i), 2, replace=False) for i in range(16)]
        self.neighbours = np.column_stack([np.arange(16), others])
        self.tables = rng.random((16, 4, 4, 4))

    def evaluate(self, design):
        return self.tables[(np.arange(16), *np.array(design)[self.neighbours].T)].mean()


def protocol(table):
    """The settings of `archferry.compare` for a table."""
    graph = {"tasks": GRAPH, "source_budget": 200, "seeds": 50}
    if table == "graph":
        return graph | {"searchers": ["catch", "catch-cold", *PEERS]}
    if table == "ablation":
        return graph | {"searchers": ["catch", *ABLATIONS], "seeds": 20}
    if table == "misleading":
        negated = [archferry.load_task(name, minimize=True) for name in GRAPH]
        return graph | {"searchers": ["catch", "catch-cold"], "sources": negated}
    if table == "nb201":
        searchers = ["catch", "catch+trust=0", "catch-cold", *PEERS]
        return {"tasks": NB201, "searchers": searchers, "seeds": 50}
    searchers = ["catch-cold", "catch-cold+ppo=false", "catch-cold+refit=false"]
    searchers += ["evolution", "optuna-tpe", "random"]
    return {"tasks": [Landscape(seed) for seed in range(5)], "searchers": searchers} | {
        "budget": 100,
        "seeds": 10,
    }


def pooled(comparison, column, evaluations, task_sets):
    """Print each searcher's best rank or reward, pooled over each set of tasks."""
    config = RunFolder(comparison.path).config
    trials = archferry.read_results(comparison.path)
    seen = trials[trials["trial"] < evaluations].groupby(["searcher", "seed", "task"], sort=False)
    best = (np.log(seen["rank"].min()) if column == "rank" else seen[column].max()).unstack()
    print(f"\n{column} after {evaluations} evaluations: {', '.join(task_sets)}")
    for searcher in trials["searcher"].unique():
        values = np.column_stack([best.loc[searcher][ts].mean(axis=1) for ts in task_sets.values()])
        seeds = best.loc[searcher].index.to_numpy()
        groups = seeds % config["agents"] if searcher in comparison.transfer else seeds
        estimates = mean_with_interval(values, groups).T
        estimates, digits = (np.exp(estimates), 1) if column == "rank" else (estimates, 3)
        cells = ("{:.{n}f} [{:.{n}f}, {:.{n}f}]".format(*row, n=digits) for row in estimates)
        print(f"| {searcher.rpartition(':')[2]} | {' | '.join(cells)} |")


def draw_pooled_ranks(comparison, title):
    """The README's picture: the geometric mean over tasks of the best rank so far."""
    agents = RunFolder(comparison.path).config["agents"]
    trials = archferry.read_results(comparison.path).sort_values("trial")
    trials["best"] = np.log(trials.groupby(["searcher", "seed", "task"])["rank"].cummin())
    curves = []
    for searcher, own in trials.groupby("searcher"):
        values = own.pivot_table("best", "seed", "trial")
        seeds = values.index.to_numpy()
        groups = seeds % agents if searcher in comparison.transfer else seeds
        value, low, high = np.exp(mean_with_interval(values.to_numpy(), groups))
        curve = {"evaluations": values.columns + 1, "value": value, "low": low, "high": high}
        names = {"task": title, "searcher": searcher.rpartition(":")[2], "measure": "rank"}
        curves.append(pd.DataFrame(curve | names))
    figure = plot_comparison(SimpleNamespace(curves=pd.concat(curves)), "rank")
    figure.savefig(comparison.path / "pooled.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["graph", "ablation", "misleading", "nb201", "nk"])
    parser.add_argument("--out", required=True)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--searchers", help="In place of the table's own.")
    parser.add_argument("--workers", type=int)
    arguments = vars(parser.parse_args())
    table = arguments.pop("table")
    settings = protocol(table) | {name: v for name, v in arguments.items() if v is not None}
    comparison = archferry.compare(**settings)
    if table == "nk":
        pooled(comparison, "reward", 100, {"all": [task.name for task in settings["tasks"]]})
    elif table == "nb201":
        for evaluations in (10, 50):
            regrets = comparison.table("regret", evaluations).T
            print(f"\nregret after {evaluations}\n{regrets.to_string()}")
    else:
        for evaluations in (25, 50):
            halves = {"all": GRAPH, "tuning half": TUNING_HALF, "unseen half": UNSEEN_HALF}
            pooled(comparison, "rank", evaluations, halves)
        draw_pooled_ranks(comparison, f"NAS-Bench-Graph, {len(GRAPH)} tasks")
    print("", *comparison.conclusions(), sep="\n")


if __name__ == "__main__":
    main()
