"""One behavioural suite for every searcher."""

import functools

import numpy as np
import pytest

import archferry
from archferry.jobs.searcher_spec import ALIASES, SEARCHERS
from archferry.tasks.table import TableTask

SPACE = archferry.ChoiceSpace({name: ["w", "x", "y", "z"] for name in "abcde"})


class HillClimber(archferry.Searcher):
    """A user's class with no save or restore of its own."""

    def setup(self):
        self.best = (-np.inf, tuple(self.space.sample(self.rng, 1)[0]))

    def ask(self, taken):
        return self.space.mutate(np.array([self.best[1]]), self.rng)[0]

    def tell(self, design, reward):
        if reward is not None:
            self.best = max(self.best, (reward, design))


ALL = [*SEARCHERS, *ALIASES, HillClimber]


def matches(choices):
    """Five at the one best design. A random design scores 1.25."""
    return sum(chosen == wanted for chosen, wanted in zip(choices.values(), "zxwyz", strict=True))


TASK = archferry.FunctionTask(SPACE, matches)


@functools.cache
def agent_for(searcher):
    return archferry.meta_train([TASK], budget=40, seed=99) if searcher == "replay" else None


def search(searcher, task=TASK, **settings):
    return archferry.search(task, searcher=searcher, agent=agent_for(searcher), **settings)


@pytest.mark.parametrize("searcher", ALL)
def test_a_seed_gives_one_result_and_an_extended_run_equals_a_long_one(searcher, tmp_path):
    long = search(searcher, budget=16, seed=3).trials.drop(columns="seconds")
    search(searcher, budget=12, seed=3, out=tmp_path)
    search(searcher, budget=16, seed=3, out=tmp_path)
    assert archferry.read_results(tmp_path).drop(columns="seconds").equals(long)
    assert long["arch"].is_unique
    if searcher != "replay":
        assert list(search(searcher, budget=8, seed=4).trials["arch"]) != list(long["arch"][:8])


@pytest.mark.parametrize("searcher", ALL)
def test_results_may_fail_and_come_in_any_order(searcher):
    study = archferry.Study(SPACE, searcher, agent=agent_for(searcher))
    for _ in range(4):
        for trial in reversed([study.ask() for _ in range(4)]):
            study.tell(trial, None if trial.number % 3 == 0 else matches(trial.choices))
    assert study.trials["arch"].nunique() == 16
    assert (study.trials["status"] == "failed").sum() == 6


@pytest.mark.parametrize("searcher", ALL)
def test_an_incomplete_table_is_exhausted_exactly(searcher):
    designs = np.unique(SPACE.sample(np.random.default_rng(0), 11), axis=0)
    study = search(searcher, TableTask("t", SPACE, designs, np.arange(11.0)), budget=99)
    assert sorted(study.trials["reward"]) == list(range(11))


@pytest.mark.parametrize("searcher", [s for s in ALL if s not in ("random", "catch-survey")])
def test_it_learns(searcher):
    budget = {"catch-paper": 90, "optuna-gp": 18}.get(searcher, 36)
    late = [search(searcher, budget=budget, seed=s).trials["reward"][-8:] for s in range(3)]
    # 24 random designs average 1.25, with a standard error of 0.2.
    assert np.mean(late) > 1.75


class Audited(TableTask):
    """A table that counts look-ups, and whose rewards can be reached in no other way."""

    def __init__(self, name):
        designs = np.array(list(SPACE.designs()))
        super().__init__(name, SPACE, designs, designs.sum(1) * 1.0)
        self.looked_up = []
        del self.rewards, self.designs

    def evaluate(self, design):
        self.looked_up.append(design)
        return float(sum(design))


@pytest.mark.parametrize("searcher", ALL)
def test_only_counted_evaluations_are_read(searcher):
    sources, target = [Audited("one"), Audited("two")], Audited("three")
    learner = searcher if searcher in ("catch", "catch-paper") else "replay"
    agent = archferry.meta_train(sources, searcher=learner, budget=6)
    archferry.search(target, searcher=searcher, agent=agent, budget=12)
    for table, count in zip([*sources, target], [6, 6, 12], strict=True):
        assert len(table.looked_up) == len(set(table.looked_up)) == count


def test_an_illegal_proposal_is_named():
    class Wild(archferry.Searcher):
        def ask(self, taken):
            return (9, 0, 0, 0, 0)

    with pytest.raises(archferry.RunError, match="Wild proposed"):
        search(Wild)


def test_a_new_searcher_may_answer_with_choices_and_is_told_what_else_is_wrong():
    task = archferry.FunctionTask(archferry.ChoiceSpace({"act": ["relu", "gelu"]}), len)

    def search(**methods):
        return archferry.search(
            task, searcher=type("Mine", (archferry.Searcher,), methods), budget=1
        )

    assert search(ask=lambda *_: {"act": "gelu"}).best.design == (1,)
    for proposal in (None, ("gelu",), (2,), (0, 0)):
        with pytest.raises(archferry.RunError, match="a dict of choices"):
            search(ask=lambda *_, proposal=proposal: proposal)
    with pytest.raises(archferry.InputError, match=r"ask\(self, taken\)"):
        search()
    with pytest.raises(archferry.InputError, match="meta_train"):
        archferry.search(task, agent=[task])
