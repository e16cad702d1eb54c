"""From a comparison's trials to its curves, tests and conclusions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from archferry.analysis import statistics
from archferry.core.errors import InputError
from archferry.core.files import replacing, write_parquet
from archferry.core.run_folder import RunFolder
from archferry.core.trial_log import TRIAL_COLUMNS, TRIALS_FILE

POOLED = "the tasks pooled"
SIGNIFICANCE = 0.05
MEASURE_TITLES = {
    "rank": "Rank of the best design (geometric mean; 1 is the table's best)",
    "regret": "Mean regret",
    "reward": "Mean best reward",
    "score": "Mean score of the design with the best reward",
    "best_score_seen": "Mean best score among all evaluated designs, which no search could know",
}
_TEXT, _NUMBER = pa.string(), pa.float64()
_CURVE_COLUMNS = {"task": _TEXT, "searcher": _TEXT, "measure": _TEXT, "evaluations": pa.int64()}
_CURVE_COLUMNS |= {"value": _NUMBER, "low": _NUMBER, "high": _NUMBER}
_TEST_COLUMNS = {"task": _TEXT, "searcher": _TEXT, "other": _TEXT, "measure": _TEXT}
_TEST_COLUMNS |= {"win_chance": _NUMBER, "p": _NUMBER, "p_holm": _NUMBER, "verdict": _TEXT}

Curves = dict[str, np.ndarray]
"""Each measure of the best design so far, shaped (seeds, evaluations). Rank is its logarithm."""


@dataclass(frozen=True)
class Comparison:
    path: Path
    curves: pd.DataFrame
    tests: pd.DataFrame
    transfer: dict[str, str | None]
    """Each searcher that had sources, with the one that stands for it without them."""

    @classmethod
    def load(cls, path: str | Path) -> "Comparison":
        folder = RunFolder(path)
        if not (folder.path / "tests.parquet").exists():
            raise InputError(f"{path} is no finished comparison. Repeat its `compare` command.")
        curves, tests = (pd.read_parquet(folder.path / f"{n}.parquet") for n in ("curves", "tests"))
        return cls(folder.path, curves, tests, folder.info["transfer"])

    @property
    def measures(self) -> list[str]:
        return list(self.curves["measure"].unique())

    def table(self, measure: str, evaluations: int | None = None) -> pd.DataFrame:
        """Tasks by searchers, as text with 95 % intervals; by default at the full budget."""
        at = evaluations or self.curves["evaluations"].max()
        rows = self.curves[(self.curves["measure"] == measure) & (self.curves["evaluations"] == at)]
        digits = ".1f" if measure == "rank" else ".4g"
        text = [
            f"{value:{digits}}" + ("" if np.isnan(low) else f" [{low:{digits}}, {high:{digits}}]")
            for value, low, high in rows[["value", "low", "high"]].to_numpy()
        ]
        table = rows.assign(text=text).pivot(index="task", columns="searcher", values="text")
        return table.loc[rows["task"].unique(), rows["searcher"].unique()]

    def conclusions(self) -> list[str]:
        """What the corrected tests say, in words."""
        lines = []
        for (searcher, other), tests in self.tests.groupby(["searcher", "other"], sort=False):
            tasks = tests.groupby("verdict")["task"].agg(", ".join)
            if self.transfer.get(searcher) == other:
                words = {"worse": "transfer HURT", "better": "transfer helped"}
            else:
                words = {"better": "better", "worse": "worse"}
            words["unclear"] = "no measurable difference"
            findings = [f"{text} on {tasks[key]}" for key, text in words.items() if key in tasks]
            lines.append(f"{searcher} against {other}: {'; '.join(findings)}.")
        return lines + [
            f"Whether transfer helped {name} is unknown. Add its counterpart without sources: "
            "catch-cold, NAME+meta=false or random."
            for name, twin in self.transfer.items()
            if twin is None
        ]


def write_comparison(folder: RunFolder, trials: pd.DataFrame) -> Comparison:
    """Analyse `trials`, and write them with the curves, the tests and a plot."""
    from archferry.analysis.plots import plot_comparison

    config, transfer = folder.config, folder.info["transfer"]

    def lower_is_better(task: str, measure: str) -> bool:
        """A score whose name gives no direction has the reward's."""
        named = {"rank": True, "score": folder.info["score_minimized"]}.get(measure)
        return task in folder.info["minimized"] if named is None else named

    curves: dict[tuple[str, str], Curves] = {
        (task, searcher): _curves(rows, config["budget"], functools.partial(lower_is_better, task))
        for (task, searcher), rows in trials.groupby(["task", "searcher"], sort=False)
    }
    tasks, searchers = list(trials["task"].unique()), list(trials["searcher"].unique())
    # Ranks are the one measure whose unit all tasks share.
    if len(tasks) > 1 and all("rank" in measures for measures in curves.values()):
        for searcher in searchers:
            ranks = np.mean([curves[task, searcher]["rank"] for task in tasks], axis=0)
            curves[POOLED, searcher] = {"rank": ranks}

    def groups(*names: str) -> np.ndarray:
        """Seeds that share an agent are not independent."""
        seeds = np.arange(config["seeds"])
        return seeds % config["agents"] if transfer.keys() & names else seeds

    curve_rows = [
        (task, searcher, measure, evaluations, *estimates)
        for (task, searcher), measures in curves.items()
        for measure, values in measures.items()
        for evaluations, estimates in enumerate(_estimates(measure, values, groups(searcher)), 1)
    ]
    pairs = [(name, twin) for name, twin in transfer.items() if twin]
    pairs = [(searchers[0], o) for o in searchers[1:] if (o, searchers[0]) not in pairs] + pairs
    test_rows = [
        (task, *pair, *_test(curves, task, pair, groups(*pair), lower_is_better))
        for pair in dict.fromkeys(pairs)
        for task in dict.fromkeys(task for task, _ in curves)
    ]
    tests = pd.DataFrame(test_rows, columns=[*list(_TEST_COLUMNS)[:6], "verdict"])
    tests["p_holm"] = statistics.holm(tests["p"].to_numpy(float))
    tests["verdict"] = tests["verdict"].where(tests["p_holm"] < SIGNIFICANCE, "unclear")

    metrics = {name: _NUMBER for name in trials if name not in TRIAL_COLUMNS}
    for name, frame, columns in (
        (TRIALS_FILE, trials, TRIAL_COLUMNS | metrics),
        ("curves.parquet", pd.DataFrame(curve_rows, columns=list(_CURVE_COLUMNS)), _CURVE_COLUMNS),
        ("tests.parquet", tests, _TEST_COLUMNS),
    ):
        table = pa.Table.from_pandas(frame, pa.schema(columns), preserve_index=False)
        write_parquet(folder.path / name, table.replace_schema_metadata())
    comparison = Comparison.load(folder.path)
    with replacing(folder.path / "curves.png") as scratch:
        plot_comparison(comparison).savefig(scratch, format="png")
    return comparison


def _curves(trials: pd.DataFrame, budget: int, lower_is_better: Callable[[str], bool]) -> Curves:
    @functools.cache
    def grid(column: str) -> np.ndarray:
        wide = trials.pivot(index="seed", columns="trial", values=column)
        return wide.reindex(columns=range(min(budget, trials["trial"].max() + 1))).to_numpy(float)

    def of_best(judge: str, measure: str) -> np.ndarray:
        """The value of the earliest best trial so far, held to the end of the budget."""
        by = np.nan_to_num(grid(judge) * (-1 if lower_is_better(judge) else 1), nan=-np.inf)
        before = np.pad(np.maximum.accumulate(by, 1), ((0, 0), (1, 0)), constant_values=-np.inf)
        leaders = np.maximum.accumulate((by > before[:, :-1]) * np.arange(by.shape[1]), 1)
        curve = np.take_along_axis(grid(measure), leaders, 1)
        return np.pad(curve, ((0, 0), (0, budget - curve.shape[1])), mode="edge")

    known = [c for c in ("rank", "regret", "reward", "score") if c in trials and trials[c].count()]
    known = known or ["reward"]
    curves = {measure: of_best("reward", measure) for measure in known}
    if "rank" in curves:
        curves["rank"] = np.log(curves["rank"])
    if "score" in curves:
        curves["best_score_seen"] = of_best("score", "score")
    return curves


def _estimates(measure: str, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    estimates = statistics.mean_with_interval(values, groups).T
    return np.exp(estimates) if measure == "rank" else estimates


def _test(
    curves: dict[tuple[str, str], Curves],
    task: str,
    pair: tuple[str, str],
    groups: np.ndarray,
    lower_is_better: Callable[[str, str], bool],
) -> tuple[str, float, float, str]:
    """The measure, the effect size, the p-value and the direction, at the full budget."""
    measure = next(m for m in ("score", "rank", "reward") if m in curves[task, pair[0]])
    sign = -1 if lower_is_better(task, measure) else 1
    first, second = (sign * curves[task, name][measure][:, -1] for name in pair)
    both = np.isfinite(first - second)
    first, second, groups = first[both], second[both], groups[both]
    p_value = statistics.paired_p_value(first - second, groups)
    direction = "better" if first.sum() > second.sum() else "worse"
    return measure, statistics.chance_of_winning(first, second), p_value, direction
