"""Results of a user's code are never mixed with those of its edited version."""

import functools
import os
import subprocess
import sys

import pytest

import archferry
from archferry.jobs.edits import code_of
from archferry.jobs.sweep.job import run_sweep
from archferry.jobs.sweep.settings import sweep_settings

SPACE = archferry.ChoiceSpace({"width": list(range(1, 21))})
PROGRAM = """
import archferry

def helper(width):
    return width * 2

def score(choices):
    return helper(choices["width"]) + (str(choices) in {"a", "b", "c", "d"})

class Mine(archferry.Searcher):
    def ask(self, taken):
        return self.space.sample(self.rng, 1)[0]
"""
EDITED_SCORE, EDITED_SEARCHER = ("* 2", "* -2"), ("1)[0]", "2)[1]")


def program(old="", new=""):
    names = {"__name__": "mine"}
    exec(PROGRAM.replace(old, new), names)
    return archferry.FunctionTask(SPACE, names["score"]), names["Mine"]


def search(out, task, searcher, **settings):
    return archferry.search(task, searcher=searcher, out=out, **settings).trials


def compare(out, task, searcher, **settings):
    archferry.compare(task, searchers=[searcher], seeds=1, out=out, **settings)
    return archferry.read_results(out)


def meta_train(out, task, _, **settings):
    archferry.meta_train(task, searcher="replay", out=out, **settings)
    return archferry.read_results(out)


@pytest.mark.parametrize(
    ("job", "edit", "name"),
    [
        (search, EDITED_SCORE, "objective score"),
        (search, EDITED_SEARCHER, "searcher Mine"),
        (compare, EDITED_SCORE, "objective score"),
        (compare, EDITED_SEARCHER, "searcher Mine"),
        (meta_train, EDITED_SCORE, "objective score"),
    ],
)
def test_an_edit_is_refused_until_it_is_accepted(tmp_path, job, edit, name):
    first = job(tmp_path, *program(), budget=3)
    with pytest.raises(archferry.InputError, match=f"The {name} has been edited"):
        job(tmp_path, *program(*edit), budget=4)
    job(tmp_path, *program(*edit), budget=4, accept_edits=True)
    extended = job(tmp_path, *program(*edit), budget=5)
    assert len(extended) == 5
    assert list(extended["reward"][:3]) == list(first["reward"])


def test_a_searcher_that_has_only_crashed_may_be_mended(tmp_path):
    with pytest.raises(AttributeError):
        compare(tmp_path, *program("self.rng", "self.gnr"), budget=3)
    assert len(compare(tmp_path, *program(), budget=3)) == 3


def test_a_finished_sweep_does_not_answer_for_an_edited_objective(tmp_path, monkeypatch):
    def schedule(sweep, pending):
        for run in pending:
            sweep.update(run, [{"status": "ok", "reward": 1.0, "best_reward": 1.0}], "finished")

    def sweep(task, **settings):
        monkeypatch.setattr(sys.modules[__name__], "objective", task, raising=False)
        monkeypatch.setitem(sys.modules, "edited", sys.modules[__name__])
        config = {"job": "search", "settings": {"task": "edited:objective", "budget": 1}}
        return run_sweep(sweep_settings(config, settings), tmp_path, schedule, lambda _: None)

    sweep(program()[0])
    with pytest.raises(archferry.InputError, match="has been edited"):
        sweep(program(*EDITED_SCORE)[0])
    assert len(sweep(program(*EDITED_SCORE)[0], accept_edits=True).rows) == 1


def test_comments_and_other_functions_are_no_edit():
    commented = program("def score", "def other(): pass\n\n# Higher is better.\ndef score")
    assert code_of(commented[0]) == code_of(program()[0]) != {}


@pytest.mark.parametrize("parameters", ["width, epochs={}", "width, *, epochs={}"])
def test_another_default_is_an_edit(parameters):
    short, long = (program("(width)", f"({parameters.format(n)})")[0] for n in (5, 50))
    assert code_of(short) != code_of(long)


def test_an_edit_shows_through_a_partial():
    def wrapped(*edit):
        return archferry.FunctionTask(SPACE, functools.partial(program(*edit)[0].score))

    assert code_of(wrapped()) != code_of(wrapped(*EDITED_SCORE))


def test_another_process_sees_no_edit():
    ending = "from archferry.jobs.edits import _digest; print(_digest(score))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM + ending], env=environment)
    assert printed.decode().split() == list(code_of(program()[0]).values())


def test_a_searcher_with_its_own_init_is_pointed_to_setup():
    _, searcher = program("    def ask", "    def __init__(self): pass\n    def ask")
    with pytest.raises(archferry.InputError, match=r"Rename it setup\(self\)"):
        archferry.Study(SPACE, searcher=searcher)
