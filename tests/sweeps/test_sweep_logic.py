"""What a sweep plans, records and concludes. The runs execute in this process, without Ray."""

import json
import re
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import archferry
from archferry.analysis import storage
from archferry.analysis.sweep import SweepResults
from archferry.core.errors import InputError, RunError
from archferry.jobs.sweep import run as sweep_run
from archferry.jobs.sweep.job import run_sweep
from archferry.jobs.sweep.plan import SweepPlan
from archferry.jobs.sweep.settings import shipped_sweeps, sweep_settings

LAUNCH_FILES = Path(__file__).parents[2] / "tune_configs" / "clusters"
TINY_ADAPT = {
    "job": "adapt",
    "settings": {"source": "digits", "target": "digits-m", "epochs": 2, "steps_per_epoch": 1}
    | {"channels": 2, "evaluation_images": 16},
    "grid": {"learning_rate": [0.05]},
    "then": {"target": {"data": "$target", "epochs": 1, "cells": 3, "channels": 2}},
}


def sweep_here(config, out, after_update=lambda: None, **overrides):
    def schedule(sweep, runs):
        for run in runs:

            def publish(rows, run=run):
                sweep.update(run, rows)
                after_update()

            try:
                sweep.update(run, run.execute(sweep.storage, publish), "finished")
            except RunError as error:
                sweep.fail(run, str(error))

    return run_sweep(sweep_settings(config, overrides), out, schedule, lambda _: None)


def evaluations():
    return len(Path("evaluations").read_text().splitlines())


def timeless(rows):
    return rows.drop(columns=[name for name in rows if name.endswith("seconds")])


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def every_step_published(monkeypatch):
    monkeypatch.setattr(sweep_run.Pace, "due", True)


def test_one_row_per_cell_seed_and_step(searches):
    swept = sweep_here(searches("plain", "halved", seeds=[3, 1]), "out")

    rows = archferry.read_results("out")
    cells = ["variant=plain", "variant=halved"]
    keys = [(cell, seed, step) for cell in cells for seed in (1, 3) for step in (1, 2, 3, 4)]
    assert list(zip(rows["cell"], rows["seed"], rows["step"], strict=True)) == keys
    assert swept.final["best_reward"].tolist() == [3, 3, 1.5, 1.5]
    assert swept.best["variant"] == "plain"
    own = archferry.read_results(Path("out", rows["folder"][0]))
    assert own["arch"].tolist() == rows["arch"][:4].tolist()


def test_a_minimised_task_ranks_the_lowest_first(searches):
    swept = sweep_here(searches("plain", "halved"), "out", space={"x": [2, 4]}, minimize=True)
    assert (swept.best["variant"], swept.best["mean"]) == ("halved", 1)


def test_late_metrics_and_mixed_settings_have_one_type(searches):
    config = searches("late_metric", grid={"minimize": [False]})
    config["variants"]["other"] = config["variants"]["late_metric"] | {"space": {"x": [1]}}
    sweep_here(config, "out")

    table = pq.read_table("out/results.parquet")
    assert table["late"].to_pylist() == [None, None, 1, 1, 1]
    assert table["step"].to_pylist() == [1, 2, 3, 4, 1]
    assert table["step_step"].to_pylist() == [None, None, 7, 7, 7]
    types = [str(table[name].type) for name in ("late", "space", "minimize")]
    assert types == ["double", "string", "bool"]
    assert table.schema.metadata[b"archferry.format"] == b"1"


def test_a_failed_evaluation_does_not_fail_its_run(searches):
    swept = sweep_here(searches("odd_fails"), "out")
    assert sorted(swept.rows["status"]) == ["failed", "failed", "ok", "ok"]
    assert swept.failures.empty


def test_a_failing_cell_gets_one_row_and_never_wins(searches):
    for _ in range(2):
        with pytest.raises(archferry.SweepFailed, match="1 of 2 runs failed") as raised:
            sweep_here(searches("nan", "plain"), "out")
        swept = raised.value.results
        assert swept.rows.groupby("variant")["step"].agg(list)["nan"] == [1, 2, 3, 4, 5]
        assert "not a finite number" in swept.failures["error"].item()
        assert swept.best["variant"] == archferry.read_sweep("out").best["variant"] == "plain"
    assert evaluations() == 4


def test_more_seeds_cells_and_budget_extend_a_sweep(searches):
    sweep_here(searches("plain", values=range(20), budget=3), "out")
    shutil.move("out", "moved")
    larger = searches("plain", "halved", values=range(20), budget=5, seeds=[0, 1])
    extended = sweep_here(larger, "moved")
    assert evaluations() == 2 * 5
    pd.testing.assert_frame_equal(timeless(extended.rows), timeless(sweep_here(larger, "b").rows))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"searcher": "evolution"}, "settings.searcher was random, now evolution"),
        ({"minimize": True}, "settings.minimize was not set, now True"),
        ({"budget": 2}, "settings.budget was 4, now 2"),
        ({"seeds": [1]}, r"seeds was \[0\], now \[1\]"),
    ],
)
def test_other_changes_are_refused_with_the_difference(searches, change, message):
    sweep_here(searches("plain"), "out")
    before = Path("out/config.yaml").read_text()
    with pytest.raises(InputError, match=message):
        sweep_here(searches("plain"), "out", **change)
    assert Path("out/config.yaml").read_text() == before


def test_changed_data_is_refused(tmp_path):
    table = tmp_path / "table.csv"
    config = {"job": "search", "settings": {"task": str(table), "searcher": "random"}}
    table.write_text("x,reward\n1,1\n2,2\n")
    sweep_here(config, tmp_path / "out")
    table.write_text("x,reward\n1,1\n2,3\n")
    with pytest.raises(InputError, match="its data has changed"):
        sweep_here(config, tmp_path / "out")


@pytest.mark.usefixtures("every_step_published")
def test_a_sweep_at_a_uri_resumes_from_there(searches, tmp_path):
    uri, config = (tmp_path / "bucket").as_uri(), searches("plain")
    with pytest.raises(KeyboardInterrupt):
        sweep_here(config, uri, interrupt)
    assert archferry.read_results(uri)["step"].tolist() == [1]

    resumed = sweep_here(config, uri)
    assert evaluations() == 4
    pd.testing.assert_frame_equal(timeless(resumed.rows), timeless(sweep_here(config, "b").rows))
    assert archferry.read_sweep(uri).best["mean"] == 3
    assert not list(tmp_path.glob("bucket/**/journal.jsonl"))


def test_a_uri_has_one_writer_and_outlives_a_killed_one(searches, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_RENEW_EVERY_S", 0.1)
    uri, lease = (tmp_path / "bucket").as_uri(), tmp_path / "bucket" / ".lease"
    with storage.sole_writer(uri) as first:
        with pytest.raises(InputError, match="Another process is writing"):
            sweep_here(searches("plain"), uri)
        while not first.lease.is_lost:
            lease.write_text("of a process that took over and was killed")
        with pytest.raises(RunError, match="taken this --out over"):
            first.push()
    lease.write_text("of a process that was killed")
    assert sweep_here(searches("plain"), uri).best["mean"] == 3
    assert not lease.exists()


def test_a_search_of_images_has_the_commands_default_budget():
    config = {"job": "search", "settings": {"task": "digits", "device": "cpu"}}
    assert SweepPlan.of(sweep_settings(config, {})).cells[0].values["budget"] == 10
    assert SweepPlan.of(sweep_settings(config, {"budget": 50})).cells[0].steps == 50


@pytest.mark.usefixtures("every_step_published")
def test_an_interrupted_adapt_and_its_retraining_equal_an_unbroken_one(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep_here(TINY_ADAPT, tmp_path / "a", interrupt)
    resumed, whole = (sweep_here(TINY_ADAPT, tmp_path / name) for name in "ab")

    pd.testing.assert_frame_equal(timeless(resumed.rows), timeless(whole.rows), check_like=True)
    assert whole.rows["target.test_acc"].notna().tolist() == [False, True]
    assert whole.rows["learning_rate"].tolist() == [0.05, 0.05]
    assert whole.rows["step_learning_rate"].nunique() == 2
    assert whole.metric == "target.valid_acc"
    retrained = json.loads(next(tmp_path.glob("b/runs/*/then/*/architecture.json")).read_text())
    assert retrained["arch"] == whole.final["genotype"].item()


def test_meta_training_is_followed_by_a_search_with_its_agent(tmp_path):
    sources = ["nb201/cifar10", "nb201/cifar100"]
    config = {"job": "meta-train", "settings": {"sources": sources, "budget": 3}}
    config["then"] = {"new": {"task": "nb201/imagenet16", "budget": 2}}
    swept = sweep_here(config, tmp_path, searcher="catch-paper", seeds=[5])

    agent = archferry.meta_train(sources, searcher="catch-paper", budget=3, seed=5)
    study = archferry.search(
        "nb201/imagenet16", searcher="catch-paper", agent=agent, budget=2, seed=5
    )
    assert swept.rows["source"].tolist() == np.repeat(sources, 3).tolist()
    assert swept.best["mean"] == study.best.reward
    mean_best = np.mean([history.rewards.max() for history in agent.histories])
    assert swept.final["best_reward"].item() == pytest.approx(mean_best)


def test_an_unknown_metric_costs_no_run(searches):
    with pytest.raises(InputError, match="Did you mean 'best_reward'"):
        sweep_here(searches("plain"), "out", metric="best_rewad")
    assert sweep_here(searches("plain"), "out", metric="best_reward").best["mean"] == 3
    assert evaluations() == 4


def test_a_run_that_its_scheduler_drops_has_failed(searches):
    def drop(*_):
        assert archferry.read_sweep("out").best is None

    with pytest.raises(archferry.SweepFailed, match="without a result"):
        run_sweep(sweep_settings(searches("plain"), {}), "out", drop, lambda _: None)


def test_python_values_are_taken_and_objects_refused(searches):
    swept = sweep_here(searches("plain"), "out", seeds=range(2), space={"x": np.arange(3)})
    assert swept.final["best_reward"].tolist() == [2, 2]
    with pytest.raises(InputError, match="module:name"):
        sweep_here(searches("plain"), "other", space=archferry.ChoiceSpace({"x": [1]}))


def test_sweeps_are_read_together_though_a_column_differs_in_type(searches):
    sweep_here(searches("plain", grid={"minimize": [True]}), "all/a")
    sweep_here(searches("plain", grid={"minimize": [None]}), "all/b")
    rows = archferry.read_results("all")
    assert rows.groupby("run")["minimize"].count().tolist() == [4, 0]


def test_leaderboard_intervals_and_order():
    scores = {"nan": [np.nan] * 3, "partial": [9, np.inf, 9], "low": [1, 2, 3], "high": [4, 5, 6]}
    rows = pd.DataFrame(
        {"cell": cell, "seed": seed, "outcome": "finished", "score": score}
        for cell, values in scores.items()
        for seed, score in enumerate(values)
    )
    highest, lowest = (
        SweepResults(rows, [], "score", minimize, list(scores), [0, 1, 2])
        for minimize in (False, True)
    )
    assert highest.leaderboard["cell"].tolist() == ["high", "low", "partial", "nan"]
    assert lowest.leaderboard["cell"].tolist() == ["low", "high", "partial", "nan"]
    # Student's t at 97.5 % with two degrees of freedom is 4.303, and the deviation is 1.
    assert highest.best["high"] == pytest.approx(5 + 4.303 / 3**0.5, abs=1e-3)
    assert SweepResults(rows[:3], [], "score", False, ["nan"], [0, 1, 2]).best is None


def test_random_ranges_are_covered_and_more_samples_keep_the_first():
    ranges = {
        "learning_rate": {"log_uniform": [1e-4, 1]},
        "cutout": {"uniform": [0, 0.5]},
        "cells": {"integer": [3, 5]},
        "flip": {"choice": [True, False]},
    }
    config = {"job": "train", "settings": {"architecture": "darts-v2", "data": "digits"}}
    few, many = (
        pd.DataFrame(c.varied for c in SweepPlan.of(sweep_settings(config, changes)).cells)
        for changes in ({"random": ranges, "samples": count} for count in (5, 300))
    )
    pd.testing.assert_frame_equal(few, many[:5])
    # Each share is a half, with a standard error of 0.03.
    assert (many["learning_rate"] < 1e-2).mean() == pytest.approx(0.5, abs=0.1)
    assert (many["cutout"] < 0.25).mean() == pytest.approx(0.5, abs=0.1)
    assert (set(many["cells"]), set(many["flip"])) == ({3, 4, 5}, {True, False})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("grid.alpha=[0, 2]", "In the cell alpha=2 beta=0.5: Setting alpha=2 is not valid"),
        ("grid.alpha=[1, 1.0]", "List each value once"),
        ("grid.beta=[0.5, 0.01]", "In the cell alpha=0 beta=0.01: beta 0.01 needs"),
        ("alpha=1", "varied and also given"),
        ("epoch=1", "Did you mean 'epochs'"),
        ("seed=1", "List the sweep's `seeds`"),
        ("target=absent", "There are no images at 'absent'"),
        ("then.target.data=$targt", r"In then.target: .* Did you mean '\$target'"),
        ("random.momentum={log_uniform: [0, 1]}", "is no range"),
        ("gpus=1.5", "whole"),
        (f"seeds={list(range(700))}", "10,500 runs, and the limit is 10,000"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_sweeps_are_refused_before_any_work(cli, tmp_path, assignment, message):
    result = cli("sweep", "alpha-beta-small", "--out", tmp_path / "out", "--set", assignment)
    assert result.code == 2
    assert re.search(message, result.err)
    assert not (tmp_path / "out").exists()


def test_refusing_and_reading_load_neither_ray_nor_torch(searches):
    sweep_here(searches("plain"), "out")
    script = """
import sys, archferry
try:
    archferry.sweep("alpha-beta-small", out="refused", grid={"beta": [0.5, 0.01]})
except archferry.InputError:
    print(archferry.read_sweep("out").best["cell"], {"ray", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"variant=plain set()\n"


@pytest.mark.parametrize(
    ("name", "cells"),
    [("alpha-beta", 15), ("hybrid-loss", 3), ("gamma", 3), ("rotation", 4), ("catch-ablations", 4)],
)
def test_shipped_sweeps_are_valid(name, cells):
    data = {} if name.startswith("catch") else {"source": "digits", "target": "digits-m"}
    for settings in (sweep_settings(name, data), sweep_settings(f"{name}-small", {})):
        plan = SweepPlan.of(settings)
        assert (len(plan.cells), len(plan.cells[0].then)) == (cells, 2)
    assert len(shipped_sweeps()) == 10


def test_the_launcher_file_fits_rays_schema():
    import jsonschema

    schema = json.loads((resources.files("ray") / "autoscaler" / "ray-schema.json").read_text())
    config = yaml.safe_load((LAUNCH_FILES / "launcher-aws.yaml").read_text())
    assert list(jsonschema.Draft7Validator(schema).iter_errors(config)) == []
    assert config["head_node_type"] in config["available_node_types"]


def test_every_kuberay_pod_mounts_the_sweeps_storage():
    spec = yaml.safe_load((LAUNCH_FILES / "kuberay.yaml").read_text())["spec"]
    out = Path(re.search(r"--out (\S+)", spec["entrypoint"])[1])
    cluster = spec["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        assert any(out.is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", LAUNCH_FILES / "slurm.sbatch"]).returncode == 0
