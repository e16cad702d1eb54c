"""Everything that needs one machine's Ray. Its GPU is logical: Ray only counts it."""

import contextlib
import io
import ipaddress
import os
import pickle
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import ray
from ray import tune
from rich.console import Console

import archferry
from archferry.catch.algorithm import CATCH, CATCHConfig
from archferry.core.errors import InputError
from archferry.core.settings import dump_yaml
from archferry.platform.ray_train import ray_venue

X = {"x": list(range(8))}
CHOICES = {"net": {"width": tune.choice([16, 32, 64])}, "act": tune.choice(["relu", "gelu"])}


@pytest.fixture(scope="module", autouse=True)
def context():
    with archferry.local_ray(cpus=3, num_gpus=1, object_store_memory=10**8):
        yield ray.get_runtime_context()


def test_ray_listens_on_loopback_only():
    listening = []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            listening += [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(listening) >= 3  # At least the GCS, the raylet and this driver.
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


@pytest.mark.parametrize(
    ("variables", "admitted"),
    [({}, True), ({"RAY_AUTH_TOKEN": "wrong"}, False), ({"RAY_AUTH_MODE": "disabled"}, False)],
)
def test_ray_needs_its_token(context, variables, admitted):
    script = f"import ray; ray._raylet.GcsClient({context.gcs_address!r}).get_all_node_info()"
    client = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert (client.returncode == 0, "Authentication" in client.stderr) == (admitted, not admitted)


def test_workers_see_the_users_home():
    assert ray.get(ray.remote(lambda: Path.home()).remote()) == Path.home()


@pytest.mark.parametrize(
    ("system", "workers", "device"), [("darwin", 2, "cpu"), ("linux", 1, "cuda")]
)
def test_workers_leave_a_macs_gpu_alone(monkeypatch, system, workers, device):
    plan = SimpleNamespace(useful_workers=workers, recipe=SimpleNamespace(device=None))
    monkeypatch.setattr(sys, "platform", system)
    with ray_venue(plan, None) as venue:
        assert (venue.workers, venue.device) == (workers, device)


def test_workers_evaluate_side_by_side_and_no_design_twice(objectives):
    task = f"{objectives}:meeting"
    study = archferry.search(task, space=X, searcher="random", budget=20, workers=2, out="out")
    assert sorted(study.trials["reward"]) == X["x"]
    assert study.trials["pid"].nunique() == 2


def test_meta_training_shares_a_gpu_and_loads_each_task_once_per_worker(objectives):
    sources = [f"{objectives}:first", f"{objectives}:second"]
    searcher = "catch-paper+meta_episode=3+passes=1"
    archferry.meta_train(sources, searcher=searcher, budget=6, workers=3, out="out")

    trials, loads = archferry.read_results("out"), Path("loads").read_text().splitlines()
    assert trials.groupby("task")["arch"].nunique().to_dict() == {"first": 6, "second": 6}
    # Each evaluation takes half of the one GPU, so the third worker has no room.
    assert (trials["pid"].nunique(), set(trials["gpu"])) == (2, {0})
    assert len(loads) == len(set(loads)) == 4


def test_a_design_that_kills_its_worker_is_a_failed_row(objectives):
    task, space = f"{objectives}:crash_on_three", {"x": [1, 2, 3]}
    trials = archferry.search(task, space=space, searcher="random", workers=2).trials
    assert sorted(trials["reward"].dropna()) == [1, 2]
    assert "worker died 3 times" in trials["error"].dropna().item()


def test_a_task_that_cannot_be_sent_is_explained():
    lock = threading.Lock()
    task = archferry.FunctionTask(archferry.ChoiceSpace(X), lambda _: lock.locked())
    with pytest.raises(InputError, match="cannot be sent to workers"):
        archferry.search(task, searcher="random", workers=2)


def test_compare_on_two_workers_equals_one(objectives):
    tasks = ["nb201/cifar10", "nb201/cifar100"]
    searchers = ["evolution", "replay", f"{objectives}:Downwards"]
    settings = {"searchers": searchers, "seeds": 2, "budget": 4, "source_budget": 5, "agents": 1}
    for workers in (1, 2):
        archferry.compare(tasks, out=str(workers), workers=workers, **settings)
    one, two = (archferry.read_results(name).drop(columns="seconds") for name in "12")
    assert len(one) == 2 * 3 * 2 * 4
    pd.testing.assert_frame_equal(one, two)


@pytest.mark.parametrize(("gpus", "workers"), [(0.5, 2), (0.6, 1)])
def test_runs_share_a_gpu_as_far_as_their_fractions_fit(searches, gpus, workers):
    if workers == 1:
        Path("present-0").touch()
    rows = archferry.sweep(searches("meeting", seeds=[0, 1, 2], gpus=gpus), out="out").rows
    assert (rows["pid"].nunique(), set(rows["gpu"])) == (workers, {0})


def test_a_request_that_no_node_meets_is_refused(searches):
    with pytest.raises(InputError, match="No node has 1 CPU and 2 GPU; the most on one is 3 CPU"):
        archferry.sweep(searches("plain", gpus=2), out="out")


def test_failing_cells_are_reported_while_the_others_finish(cli, searches):
    config = searches("crash", "nan", "plain", "crash_after_each", budget=3, retries=1)
    Path("sweep.yaml").write_text(dump_yaml(config))
    result = cli("sweep", "sweep.yaml", "--out", "out")

    swept = archferry.read_sweep("out")
    errors = dict(zip(swept.failures["variant"], swept.failures["error"], strict=True))
    assert errors.keys() == {"crash", "nan"}
    assert "worker died" in errors["crash"]
    assert "not a finite number" in errors["nan"]
    # It died twice, which one retry allows for since it made progress in between.
    assert swept.final["variant"].tolist() == ["plain", "crash_after_each"]
    assert result.code == 1
    assert f"Best cell: {swept.best['cell']}\n" in result.out
    assert "2 of 4 runs failed" in result.err


def test_a_terminal_shows_a_live_table(cli, searches, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        "archferry.cli.sweep.notices", Console(file=screen, force_terminal=True, _environ={})
    )
    monkeypatch.setattr("archferry.jobs.sweep.run.Pace.due", True)
    config = searches("plain")
    config["variants"] = {"[red]": config["variants"]["plain"]}
    Path("sweep.yaml").write_text(dump_yaml(config))
    assert cli("sweep", "sweep.yaml", "--out", "out").code == 0
    assert "0 of 1 runs finished, 1 running" in screen.getvalue()
    assert "variant=[red]" in screen.getvalue()


def test_asha_stops_poor_runs_by_the_standard_of_earlier_ones(searches):
    def config(*functions):
        return searches(*functions, values=range(10, 19), budget=9, asha={"grace": 3})

    archferry.sweep(config("plain"), out="out")
    swept = archferry.sweep(config("plain", "halved"), out="out")
    ends = swept.rows.dropna(subset="outcome")[["variant", "step", "outcome"]]
    assert ends.to_numpy().tolist() == [["plain", 9, "finished"], ["halved", 3, "stopped"]]
    swept = archferry.sweep(config("plain", "halved"), out="out", asha=False)
    assert swept.final["best_reward"].tolist() == [18, 9]


def test_tune_searcher_covers_its_space_and_records_failures(tmp_path):
    def objective(config):
        if config["net"]["width"] == 64:
            raise ValueError("too wide")
        return {"loss": config["net"]["width"] * config["scale"] + (config["act"] == "relu")}

    searcher = archferry.TuneSearcher()
    grid = tune.Tuner(
        objective,
        param_space=CHOICES | {"scale": 2},
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            metric="loss",
            mode="min",
            num_samples=10,
            max_concurrent_trials=2,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(name="run", storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert (len(grid), grid.num_errors) == (6, 2)
    assert sorted(searcher.study.trials["reward"].dropna()) == [32, 33, 64, 65]
    assert searcher.study.best.choices == {"net/width": 16, "act": "gelu"}

    restored = archferry.TuneSearcher()
    restored.restore_from_dir(str(tmp_path / "run"))
    assert restored.study.best == searcher.study.best


def test_tune_searcher_with_an_agent_follows_the_study_through_a_restore(tmp_path):
    task = archferry.load_task("nb201/cifar100")
    agent = archferry.meta_train("nb201/cifar10", searcher="catch-paper", budget=3)
    options = {"searcher": "catch-paper", "agent": agent, "seed": 3}
    study = archferry.Study(task.space, **options)
    searcher = archferry.TuneSearcher(space="nb201", metric="acc", mode="max", **options)

    trials = [study.ask() for _ in range(3)]
    assert [searcher.suggest(name) for name in "abc"] == [trial.choices for trial in trials]
    searcher.on_trial_complete("c", {"acc": 60})
    searcher.save(str(tmp_path / "state"))
    searcher = archferry.TuneSearcher(space="nb201", **options)
    searcher.restore(str(tmp_path / "state"))
    searcher.on_trial_complete("b", {"acc": 99}, error=True)
    searcher = pickle.loads(pickle.dumps(searcher))
    searcher.on_trial_complete("a", {"acc": 70})

    for trial, reward in zip(reversed(trials), (60, None, 70), strict=True):
        study.tell(trial, reward)
    assert searcher.suggest("d") == study.ask().choices


@pytest.mark.parametrize("domain", [tune.uniform(0, 1), tune.grid_search([1, 2])])
def test_tune_searcher_refuses_other_domains(domain):
    with pytest.raises(InputError, match=r"rate is not a `tune\.choice`"):
        archferry.TuneSearcher().set_search_properties("loss", "min", CHOICES | {"rate": domain})


@pytest.mark.parametrize("searcher", ["catch", "catch-paper"])
def test_the_rllib_algorithm_trains_and_restores_exactly(tmp_path, searcher):
    def weights(algorithm):
        return [value.numpy().copy() for value in algorithm.get_module().state_dict().values()]

    config = CATCHConfig().search("nb201/cifar100", searcher=searcher, evaluations_per_iteration=4)
    algorithm = config.debugging(seed=1).build_algo()
    untrained = weights(algorithm)
    algorithm.train()
    restored = CATCH.from_checkpoint(algorithm.save_to_path(tmp_path))
    assert all(map(np.array_equal, weights(restored), weights(algorithm)))
    results = [each.train() for each in (algorithm, restored)]

    alone = archferry.search("nb201/cifar100", searcher=searcher, budget=8, seed=1)
    for each, result in zip((algorithm, restored), results, strict=True):
        assert each.study.trials["arch"].tolist() == alone.trials["arch"].tolist()
        assert (result["evaluations"], result["training_iteration"]) == (8, 2)
        assert result["best_reward"] == pytest.approx(alone.best.reward)
    assert all(map(np.array_equal, weights(restored), weights(algorithm)))
    assert not all(map(np.array_equal, untrained, weights(algorithm)))
    algorithm.stop()
    restored.stop()


def test_stock_ppo_learns_the_design_environment():
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "stock_ppo.py"))["train"]
    rewards = list(train(iterations=4, runners=1))
    # A uniform policy scores the table's mean. The margin is four standard errors of 200 designs.
    table = archferry.load_task("nb201/cifar100").rewards
    assert rewards[-1] > table.mean() + 4 * table.std() / 200**0.5
