"""Meta-training, agents and the demo."""

import subprocess
import sys

import numpy as np
import optuna
import pandas as pd
import pytest

import archferry

OPTIONS = {"Net-Width": [16, 32, 64, 128], "act": ["relu", "gelu", "tanh"], "depth": [1, 2, 3, 4]}
SPACE = archferry.ChoiceSpace(OPTIONS)
BEST = {"Net-Width": 64, "act": "gelu", "depth": 2}


def matches(choices):
    return sum(choices[name] == BEST[name] for name in BEST)


def first_choices(agent, space=SPACE):
    return archferry.Study(space, agent=agent).ask().choices


def test_the_demo_finds_a_top_cell(cli, tmp_path):
    result = cli("demo", "--out", tmp_path)
    trials = pd.read_parquet(tmp_path / "catch" / "trials.parquet")
    assert (len(trials), set(trials["searcher"])) == (50, {"catch"})
    assert trials["reward"].max() > 46.733 - 1.86 / 2  # Half of random search's mean regret.
    assert f"{trials['reward'].max():.2f} %" in result.out
    assert "random" in result.out


def test_meta_trained_catch_paper_halves_random_searchs_regret():
    agent = archferry.meta_train(
        ["nb201/cifar10", "nb201/imagenet16"], searcher="catch-paper", budget=160
    )
    found = [
        archferry.search(
            "nb201/cifar100", searcher="catch-paper", agent=agent, seed=seed
        ).best.reward
        for seed in range(3)
    ]
    assert 73.493 - np.mean(found) < 2.55 / 2


def test_an_agent_proposes_the_same_in_a_new_process(tmp_path):
    agent = archferry.meta_train(["graph/cora"], searcher="catch-paper", budget=25)
    agent.save(tmp_path)
    code = """
import archferry
proposed = [
    list(archferry.search("graph/cs", searcher=name, agent=agent, budget=6).trials["arch"])
    for name in ("catch-paper", "catch")
]
"""
    here = {"agent": agent}
    exec(code, here)
    there = [sys.executable, "-c", f"agent = {str(tmp_path)!r}{code}print(proposed)"]
    assert subprocess.check_output(there, text=True).strip() == str(here["proposed"])
    with pytest.raises(archferry.InputError, match="already"):
        agent.save(tmp_path)


@pytest.mark.parametrize("searcher", ["catch", "catch-paper"])
def test_interrupted_meta_training_resumes_exactly(searcher, tmp_path):
    calls = []

    def interrupted(choices):
        calls.append(choices)
        if len(calls) == 31:
            raise KeyboardInterrupt
        return matches(choices)

    def train(score, out=None):
        tasks = [archferry.FunctionTask(SPACE, score, name) for name in "ab"]
        return archferry.meta_train(tasks, searcher=searcher, budget=25, out=out)

    with pytest.raises(KeyboardInterrupt):
        train(interrupted, tmp_path)
    train(interrupted, tmp_path)
    assert len(calls) == len(archferry.read_results(tmp_path)) + 1 == 51
    np.testing.assert_equal(archferry.Agent.load(tmp_path).learned, train(matches).learned)


def test_finished_studies_and_runs_teach_at_no_cost(tmp_path):
    calls = []
    losses = archferry.FunctionTask(SPACE, lambda c: calls.append(c) or -matches(c), minimize=True)
    study = archferry.search(losses, searcher="random", budget=30, out=tmp_path)
    for source in (study, tmp_path, study.trials):
        assert first_choices(archferry.meta_train([source])) == BEST
    assert len(calls) == 30


def test_optuna_and_tune_tables_teach():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(
        lambda t: -matches({n: t.suggest_categorical(n, o) for n, o in OPTIONS.items()}), 40
    )
    frame = study.trials_dataframe()
    with pytest.raises(archferry.InputError, match="direction"):
        archferry.meta_train([frame])
    assert first_choices(archferry.meta_train([frame], minimize=True)) == BEST
    tune = pd.DataFrame({f"config/{n}": frame[f"params_{n}"] for n in OPTIONS})
    assert first_choices(archferry.meta_train([tune.assign(score=-frame["value"], pid=7)])) == BEST


def test_tables_that_lack_different_options_share_an_agent(tmp_path):
    rows = pd.DataFrame([SPACE.choices(design) for design in SPACE.designs()])
    rows["score"] = [matches(row) for row in rows.to_dict("records")]
    rows[rows["Net-Width"] > 16].to_csv(tmp_path / "a.csv")
    rows[rows["depth"] < 4].iloc[::-1, ::-1].to_csv(tmp_path / "b.csv")
    agent = archferry.meta_train([tmp_path / "a.csv", tmp_path / "b.csv"], budget=25)
    assert first_choices(agent) == BEST


def test_z_tells_which_source_the_new_task_is_like():
    def counting(option):
        return archferry.FunctionTask(space, lambda c: list(c.values()).count(option), option)

    space = archferry.ChoiceSpace({f"layer{i}": list("abc") for i in range(10)})
    agent = archferry.meta_train([counting(option) for option in "abc"], budget=40)

    def final_z(option, seed, searcher="catch"):
        study = archferry.search(
            counting(option), searcher=searcher, agent=agent, budget=12, seed=seed
        )
        return study.searcher.latents[-1]

    first, second = (np.array([final_z(option, seed) for option in "abc"]) for seed in (0, 1))
    assert list(np.linalg.norm(first[:, None] - second, axis=2).argmin(1)) == [0, 1, 2]
    assert not final_z("a", 0, "catch+encoder=false").any()


@pytest.mark.parametrize("other", ["nb201", {"width": [16]}, OPTIONS | {"depth": [1, 2]}])
def test_an_agent_for_another_space_is_refused(other):
    agent = archferry.meta_train(
        [archferry.FunctionTask(SPACE, matches)], searcher="replay", budget=2
    )
    with pytest.raises(archferry.InputError, match="another space"):
        archferry.Study(other, agent=agent)


def test_sources_of_two_spaces_are_refused_before_any_work(cli, tmp_path):
    result = cli("meta-train", "nb201/cifar10", "graph/cora", "--out", tmp_path / "agent")
    assert (result.code, (tmp_path / "agent").exists()) == (2, False)
    assert "graph/cora is in another space" in result.err
