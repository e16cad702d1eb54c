import itertools
import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import archferry
from archferry.analysis import statistics
from archferry.tasks.table import TableTask

SPACE = archferry.ChoiceSpace({name: [0, 1, 2, 3] for name in "abcd"})
DESIGNS = np.array(list(SPACE.designs()))


def table(name, sign=1):
    return TableTask(name, SPACE, DESIGNS, sign * DESIGNS @ [1.0, 4, 16, 64])


def test_statistics_against_scipy_and_arithmetic():
    values, seeds = np.random.default_rng(0).normal(0.3, size=200), np.arange(200)
    assert statistics.paired_p_value(values, seeds) == pytest.approx(
        stats.ttest_1samp(values, 0)[1]
    )
    mean, low, high = statistics.mean_with_interval(values[:, None], seeds)[:, 0]
    assert (low, high) == pytest.approx(
        stats.norm.interval(0.95, mean, stats.sem(values)), abs=0.02
    )
    assert statistics.holm(np.array([0.04, 0.01, 0.03])) == pytest.approx([0.06, 0.03, 0.06])
    assert statistics.chance_of_winning(np.array([1, 3]), np.array([1, 2])) == 0.625


def test_copies_within_a_group_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=(10, 1))
    alone = statistics.mean_with_interval(values, np.arange(10))
    copied = statistics.mean_with_interval(np.tile(values, (9, 1)), np.arange(90) % 10)
    assert copied == pytest.approx(alone)


@pytest.mark.parametrize("searcher", ["catch", "catch-paper"])
def test_a_seed_gives_what_search_gives(searcher, tmp_path):
    tasks, common = ["graph/cora", "graph/cs"], {"budget": 6}
    archferry.compare(tasks, searchers=[searcher], seeds=2, source_budget=9, out=tmp_path, **common)
    agent = archferry.meta_train(tasks[:1], searcher=searcher, budget=9, seed=1)
    alone = archferry.search(tasks[1], searcher=searcher, agent=agent, seed=1, **common)
    inside = archferry.read_results(tmp_path).query("task == 'graph/cs' and seed == 1")
    assert list(inside["arch"]) == list(alone.trials["arch"])


def test_curves_equal_a_pandas_computation_and_the_run_extends(cli, tmp_path):
    command = ("compare", "graph/cora", "graph/cs", "--score", "test_perf", "--out", tmp_path)
    cli(*command, "--searchers", "random", "--seeds", 3, "--budget", 12)
    first = archferry.read_results(tmp_path)
    result = cli(*command, "--searchers", "random,evolution", "--seeds", 5, "--budget", 15)
    assert "random against evolution" in result.out
    trials = archferry.read_results(tmp_path)
    assert len(trials) == 2 * 2 * 5 * 15
    assert len(first.merge(trials)) == len(first)  # The times too, so nothing ran again.

    rows = trials.query("task == 'graph/cs' and searcher == 'evolution'")
    best = rows.loc[rows.groupby("seed")["reward"].idxmax()]
    everything = archferry.load_task("graph/cs").rewards
    curves = pd.read_parquet(tmp_path / "curves.parquet")
    end = curves.query("task == 'graph/cs' and searcher == 'evolution' and evaluations == 15")
    assert dict(zip(end["measure"], end["value"], strict=True)) == pytest.approx(
        {
            "rank": stats.gmean([1 + (everything > reward).sum() for reward in best["reward"]]),
            "regret": everything.max() - best["reward"].mean(),
            "reward": best["reward"].mean(),
            "score": best["score"].mean(),
            "best_score_seen": rows.groupby("seed")["score"].max().mean(),
        }
    )


@pytest.mark.parametrize(("sign", "words"), [(1, "transfer helped"), (-1, "transfer HURT")])
def test_it_says_whether_transfer_hurt(sign, words, tmp_path):
    source = TableTask("old", SPACE, DESIGNS, table("new", sign).rewards + 1)
    comparison = archferry.compare(
        table("new"),
        sources=[source],
        searchers="replay,random",
        seeds=8,
        budget=3,
        source_budget=20,
        out=tmp_path,
    )
    assert comparison.conclusions() == [f"replay against random: {words} on new."]


def test_a_copy_of_the_task_is_never_its_source(tmp_path):
    with pytest.raises(archferry.InputError, match="needs earlier tasks"):
        archferry.compare([table("a"), table("copy")], searchers="replay", out=tmp_path)


def test_a_score_has_its_own_direction_and_rows(tmp_path):
    rows = pd.DataFrame(DESIGNS, columns=list("abcd")).assign(val_loss=DESIGNS.sum(1))
    rows.assign(test_acc=100 - rows["val_loss"]).to_csv(tmp_path / "t.csv")
    settings = {
        "reward": "val_loss",
        "minimize": True,
        "score": "test_acc",
        "seeds": 20,
        "budget": 40,
    }
    result = archferry.compare(
        tmp_path / "t.csv",
        searchers="evolution,random",
        out=tmp_path / "run",
        workers=1,
        **settings,
    )
    assert list(result.tests["verdict"]) == ["better"]
    assert result.table("best_score_seen").equals(result.table("score"))


@pytest.mark.parametrize("searcher", ["replay", "catch-paper+meta_episode=2"])
def test_a_stop_loses_no_slow_evaluation(searcher, tmp_path, monkeypatch):
    monkeypatch.setattr("archferry.jobs.compare._SECONDS_AT_RISK", -1e9)
    calls, stops = [], [3, 6, 10]  # In the first source, in the second, and in the search.

    def task(name, weight):
        def score(choices):
            calls.append(choices)
            if len(calls) in stops:
                raise KeyboardInterrupt
            return choices["a"] + weight * choices["b"]

        return archferry.FunctionTask(SPACE, score, name)

    def compare(out):
        sources = [task("old", 2), task("old", -1)]
        settings = {"seeds": 1, "budget": 3, "source_budget": 3}
        archferry.compare(
            task("new", 3), sources=sources, searchers=[searcher], out=out, **settings
        )
        return archferry.read_results(out).drop(columns="seconds")

    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            compare(tmp_path / "stopped")
    resumed, spent = compare(tmp_path / "stopped"), len(calls)
    assert resumed.equals(compare(tmp_path / "whole"))
    assert spent == len(calls) - spent + len(stops)
    assert not list(tmp_path.glob("stopped/[as]*/*.parquet"))


def test_a_bad_start_is_a_result_and_a_mended_objective_starts_afresh(tmp_path):
    def compare(score):
        task = archferry.FunctionTask(SPACE, score)
        archferry.compare(task, searchers="random", seeds=1, budget=9, out=tmp_path)

    with pytest.raises(archferry.RunError, match="KeyError: 'z'"):
        compare(lambda choices: choices["z"])
    calls = itertools.count(1)
    compare(lambda _: 1 / (next(calls) > 6))
    assert list(archferry.read_results(tmp_path)["status"]) == ["failed"] * 6 + ["ok"] * 3


def test_a_slow_task_that_is_exhausted_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("archferry.jobs.compare._SECONDS_AT_RISK", 0)
    task = archferry.FunctionTask(archferry.ChoiceSpace({"a": [1]}), lambda _: time.sleep(0.3) or 1)
    rounds = iter(range(2))  # One to evaluate and one to find nothing left. A third raises.
    archferry.compare(
        task, searchers="random", seeds=1, out=tmp_path, on_progress=lambda *_: next(rounds)
    )
    assert len(archferry.read_results(tmp_path)) == 1
