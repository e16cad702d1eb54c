"""Studies, run folders and the `search` command."""

import json
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import archferry

SPACE = archferry.ChoiceSpace({"width": [16, 32, 64, 128], "depth": [1, 2, 3, 4, 5]})


def area(choices):
    return choices["width"] * choices["depth"]


def without_times(trials):
    return trials.drop(columns="seconds")


@pytest.mark.parametrize("searcher", ["catch", "catch-paper"])
def test_twenty_extended_to_forty_in_a_moved_folder(searcher, tmp_path, cli):
    command = ("search", "graph/cora", "--searcher", searcher, "--out")
    cli(*command, tmp_path / "whole", "--budget", 40)
    cli(*command, tmp_path / "first", "--budget", 20)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert cli(*command, tmp_path / "moved", "--budget", 40).code == 0
    whole, moved = (archferry.read_results(tmp_path / name) for name in ("whole", "moved"))
    assert len(whole) == 40
    assert without_times(whole).equals(without_times(moved))
    best = json.loads((tmp_path / "moved" / "architecture.json").read_text())
    assert best["arch"] == whole["arch"][whole["reward"].idxmax()]


@settings(max_examples=8)
@given(
    stops=st.sets(st.integers(1, 11), max_size=3),
    searcher=st.sampled_from(["catch", "catch-paper", "evolution"]),
)
def test_interrupts_anywhere_change_nothing(tmp_path_factory, stops, searcher):
    calls = []

    def interrupted(choices):
        calls.append(choices)
        if len(calls) in stops:
            raise KeyboardInterrupt
        return area(choices)

    def search(score, out=None):
        task = archferry.FunctionTask(SPACE, score, "area")
        return archferry.search(task, searcher=searcher, budget=12, out=out).trials

    out = tmp_path_factory.mktemp("run")
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            search(interrupted, out)
    assert without_times(search(interrupted, out)).equals(without_times(search(area)))
    assert len(calls) == 12 + len(stops)


OBJECTIVE = """
import os, pathlib
def score(choices):
    with open("calls", "a") as calls:
        calls.write(".")
    if pathlib.Path("calls").stat().st_size == 8:
        os.kill(os.getpid(), {signal})
    return list(choices.values()).count("nor_conv_3x3")
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_loses_no_finished_evaluation(tmp_path, stop):
    (tmp_path / "objective.py").write_text(OBJECTIVE.format(signal=int(stop)))
    command = [sys.executable, "-m", "archferry", "search", "objective:score", "--out", "run"]
    command += ["--searcher", "evolution", "--budget", "15"]
    stopped = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert stopped.returncode != 0
    assert "Traceback" not in stopped.stderr
    assert len(archferry.read_results(tmp_path / "run")) == 7
    with (tmp_path / "run" / "journal.jsonl").open("a") as journal:
        journal.write('{"task": "cut sho')
    subprocess.run(command, cwd=tmp_path, check=True)
    assert pq.read_table(tmp_path / "run" / "trials.parquet")["trial"].to_pylist() == [*range(15)]
    assert len((tmp_path / "calls").read_text()) == 16


def test_failures_become_rows():
    def flaky(choices):
        if choices["depth"] == 1:
            raise MemoryError("too deep")
        return (
            float("nan") if choices["depth"] == 2 else archferry.Outcome(area(choices), {"cost": 2})
        )

    study = archferry.search(archferry.FunctionTask(SPACE, flaky), budget=100)
    trials = study.trials
    assert trials["status"].value_counts().to_dict() == {"ok": 12, "failed": 8}
    assert (trials["error"] == "MemoryError: too deep").sum() == 4
    assert trials["cost"].sum() == 24
    assert study.best.reward == 640


def test_an_objective_that_always_fails_stops_with_the_cause(tmp_path):
    task = archferry.FunctionTask(SPACE, lambda choices: choices["widht"])
    with pytest.raises(archferry.RunError, match=r"All 5 .* KeyError: 'widht'"):
        archferry.search(task, searcher="random", out=tmp_path)
    assert list(archferry.read_results(tmp_path)["status"]) == ["failed"] * 5


def test_a_mended_objective_gets_its_whole_budget(tmp_path):
    def search(score, out):
        task = archferry.FunctionTask(SPACE, score, "area")
        return without_times(
            archferry.search(task, searcher="evolution", budget=12, out=out).trials
        )

    # Each repeat gets five designs further, in case those before it just cannot work.
    for count in (5, 10):
        with pytest.raises(archferry.RunError, match=f"All {count} "):
            search(lambda choices: choices["widht"], tmp_path)
    assert search(area, tmp_path).equals(search(area, None))
    assert pq.read_table(tmp_path / "failed.parquet").num_rows == 15


def test_failures_are_retried_on_request(tmp_path):
    calls = []

    def search(score, **settings):
        task = archferry.FunctionTask(SPACE, lambda c: calls.append(c) or score(c))
        return archferry.search(task, searcher="random", budget=20, out=tmp_path, **settings).trials

    search(lambda choices: area(choices) / (choices["depth"] < 5))
    assert search(area)["reward"].count() == 16
    assert sorted(search(area, retry_failed=True)["trial"]) == [*range(20)]
    assert [choices["depth"] for choices in calls[20:]] == [5] * 4
    assert json.loads((tmp_path / "architecture.json").read_text())["reward"] == 640


def test_ask_and_tell():
    study = archferry.Study({"width": [1, 2]}, searcher="random", minimize=True)
    trials = study.ask(), study.ask()
    with pytest.raises(archferry.SpaceExhausted):
        study.ask()
    for trial in trials:
        study.tell(trial, trial.choices["width"])
    assert study.best.choices == {"width": 1}
    with pytest.raises(archferry.InputError, match="once"):
        study.tell(trials[0], 0)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["nb201/cifar1"], "Did you mean 'nb201/cifar10'"),
        (["missing.csv"], "no file missing.csv"),
        (["no_such_module:f"], "Cannot import"),
        (["nb201/cifar10", "--reward", "acc"], "valid_acc"),
        (["nb201/cifar10", "--budget", "0"], "greater than 0"),
        (["nb201/cifar10", "--set", "budgte=3"], "Did you mean 'budget'"),
        (["nb201/cifar10", "--searcher", "cach"], "Did you mean 'catch'"),
        (["nb201/cifar10", "--searcher", "catch+encodr=false"], "Did you mean 'encoder'"),
        (["nb201/cifar10", "--searcher", "replay"], "--agent"),
        (["nb201/cifar10", "--agent", "nowhere"], "meta-train"),
        ([], "'task' is missing"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, tmp_path, arguments, remedy):
    result = cli("search", *arguments, "--out", tmp_path / "run")
    assert result.code == 2
    assert remedy in result.err
    assert len(result.err.splitlines()) <= 2
    assert not (tmp_path / "run").exists()


def test_another_run_is_never_overwritten(cli, tmp_path):
    command = ("search", "--searcher", "random", "--out", tmp_path)
    cli(*command, "nb201/cifar10", "--budget", 5)
    before = (tmp_path / "trials.parquet").read_bytes()
    assert "seed was 0, now 1" in cli(*command, "nb201/cifar10", "--seed", 1).err
    assert "budget was 5, now 4" in cli(*command, "nb201/cifar10", "--budget", 4).err
    assert "now 'nb201/cifar100'" in cli(*command, "nb201/cifar100").err
    assert (tmp_path / "trials.parquet").read_bytes() == before


def test_flags_override_the_config_file(cli, tmp_path):
    (tmp_path / "c.yaml").write_text("task: nb201/cifar10\nsearcher: random\nbudget: 9\nseed: 4\n")
    cli("search", "--config", tmp_path / "c.yaml", "--budget", 3, "--out", tmp_path / "run")
    assert list(archferry.read_results(tmp_path / "run")["seed"]) == [4] * 3


REFUSED = [
    "train darts-v2 digits --device gpu",
    "search digits --device gpu",
    "search nb201/cifar10 --searcher catch+lr=-1",
    "search digits --space nb202",
    "search digits --set training.learning_rate=-1",
    "search nb201/cifar10 --agent nowhere",
    "meta-train nb201/cifar10 --budget 0",
    "meta-train nb201/cifar10 --searcher random",
    "compare nb201/cifar10 --searchers catch,randm",
    "adapt digits digits-m --alpha 2",
    "adapt digits nowhere",
    "train darts-v2 digits --recipe cifr",
    "train darts-v3 digits",
    "export nowhere",
    "sweep gamma-small --set epochs=0",
    "report nowhere",
    "inspect darts-v2 --scale huge",
    "import nowhere.pth",
    "demo --seed -1",
]


def test_reading_results_and_refusing_settings_load_neither_torch_nor_ray(tmp_path):
    archferry.search("nb201/cifar10", searcher="random", budget=3, out=tmp_path)
    code = f"""
import sys, archferry
from archferry.cli.main import main
assert len(archferry.read_results({str(tmp_path)!r})) == 3
for command in {REFUSED!r}:
    try:
        main([*command.split(), *["--out", "x.parquet"] * ("inspect" not in command)])
    except SystemExit as stop:
        print(command, stop.code, sorted({{"torch", "ray"}} & sys.modules.keys()))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    assert printed.splitlines() == [f"{command} 2 []" for command in REFUSED]
