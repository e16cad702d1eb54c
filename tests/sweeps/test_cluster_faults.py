"""The `archferry` command on a two-node Ray cluster on loopback, under kills."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import archferry
from archferry.core.settings import dump_yaml
from archferry.platform.cluster import loopback_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The second node has another home, and so lacks the files in this one."""
    home = tmp_path_factory.mktemp("other-home")
    with loopback_cluster(num_cpus=1) as started:
        started.add_worker = lambda **more: started.add_node(
            **{"num_cpus": 1, "env_vars": {"HOME": str(home)}} | more
        )
        started.add_worker()
        yield started


@pytest.fixture
def start(cluster):
    """Start the command as a driver of the cluster. Its output goes to the file `log`."""
    drivers = []

    def driver(*arguments):
        command = [sys.executable, "-m", "archferry", *arguments]
        with Path("log").open("w") as log:
            drivers.append(subprocess.Popen(command, stdout=log, stderr=log))
        return drivers[-1]

    yield driver
    for process in drivers:
        process.kill()
        process.wait()


@pytest.fixture
def start_sweep(cluster, start):
    def driver(config, out="out"):
        Path("sweep.yaml").write_text(dump_yaml(config))
        return start("sweep", "sweep.yaml", "--out", out, "--address", cluster.address)

    return driver


def log():
    return Path("log").read_text()


def until(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline, log()
        time.sleep(0.05)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def held_workers():
    """Wait until both nodes' workers stand at the gate, and give their processes by node."""

    def both():
        names = [path.name.split("-") for path in Path().glob("waiting-*")]
        held = {node: int(pid) for _, pid, node in names if is_alive(int(pid))}
        return len(held) == 2 and held

    return until(both)


def allow(count):
    """Let that many more evaluations begin."""
    done = evaluations()
    Path("allowed").write_bytes(b"." * (done + count))
    until(lambda: evaluations() >= done + count)


def evaluations():
    return len(Path("evaluations").read_text().splitlines()) if Path("evaluations").exists() else 0


def test_a_sweep_survives_the_loss_of_a_worker_a_node_and_its_driver(
    cluster, start_sweep, searches, objectives
):
    seeds, space = range(8), {"x": list(range(100))}
    config = searches("gated", values=space["x"], budget=5, seeds=list(seeds))
    Path("allowed").touch()
    driver = start_sweep(config)
    held_workers()

    allow(7)
    os.kill(worker := next(iter(held_workers().values())), signal.SIGKILL)
    until(lambda: not is_alive(worker))
    held_workers()

    allow(5)
    (node,) = cluster.worker_nodes
    worker = held_workers()[node.node_id]
    cluster.remove_node(node, allow_graceful=False)
    until(lambda: not is_alive(worker))
    cluster.add_worker()
    held_workers()
    until(lambda: archferry.read_sweep("out").best)

    for stop, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)):
        allow(5)
        workers = held_workers().values()
        driver.send_signal(stop)
        assert driver.wait(180) == code
        until(lambda workers=workers: not any(map(is_alive, workers)))
        stopped_log = log()
        driver = start_sweep(config)
        held_workers()

    Path("allowed").write_bytes(b"." * 1000)
    assert driver.wait(180) == 0, log()
    assert evaluations() == 8 * 5
    rows = archferry.read_results("out")
    assert rows["step"].tolist() == [1, 2, 3, 4, 5] * 8
    undisturbed = [
        archferry.search(f"{objectives}:plain", space=space, searcher="random", budget=5, seed=seed)
        for seed in seeds
    ]
    columns = ["seed", "arch", "status", "reward"]
    expected = pd.concat([study.trials[columns] for study in undisturbed], ignore_index=True)
    pd.testing.assert_frame_equal(rows[columns], expected)
    *progress, last = stopped_log.splitlines()
    assert all(line.endswith("of 8 runs finished") for line in progress)
    assert last.startswith("Stopped. Finished work is saved")


def test_a_search_survives_the_loss_of_a_node(cluster, start, objectives):
    Path("allowed").touch()
    settings = {"space": {"x": list(range(6))}, "searcher": "random", "address": cluster.address}
    Path("search.yaml").write_text(dump_yaml(settings))
    task = f"{objectives}:gated"
    driver = start("search", task, "--config", "search.yaml", "--workers", "2", "--out", "out")
    (node,) = cluster.worker_nodes
    worker = held_workers()[node.node_id]
    cluster.remove_node(node, allow_graceful=False)
    until(lambda: not is_alive(worker))
    cluster.add_worker()

    Path("allowed").write_bytes(b"." * 1000)
    assert driver.wait(180) == 0, log()
    assert sorted(archferry.read_results("out")["reward"]) == list(range(6))
    assert log().startswith("A worker was lost. Another takes over its work.\nThe space is")


def test_data_that_a_node_cannot_see_is_reported_first(start_sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez("own.npz", images=np.zeros((20, 8, 8), np.uint8), labels=np.arange(20) % 2)
    config = {"job": "train", "settings": {"architecture": "darts-v2", "data": "~/own.npz"}}
    assert start_sweep(config).wait(180) == 2
    assert "On the node" in log()
    assert "There are no images at '~/own.npz'" in log()
    assert not Path("out/runs").exists()


def test_storage_that_a_node_cannot_see_is_reported_first(start_sweep, searches):
    # This file system of pyarrow's lives in one process's memory.
    assert start_sweep(searches("plain"), out="mock:///sweep").wait(180) == 2
    assert "storage is not visible" in log()
    assert evaluations() == 0


def test_a_growing_cluster_is_waited_for_and_a_fixed_one_is_not(cluster, start_sweep, searches):
    config = searches("plain", gpus=0.25)
    assert start_sweep(config).wait(180) == 2
    assert "No node has 1 CPU and 0.25 GPU; the most on one is 1 CPU and 0 GPU" in log()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_NODE_TYPE_NAME", "launched")
        launched = cluster.add_worker(num_cpus=0)
    driver = start_sweep(config)
    until(lambda: "Waiting for the autoscaler" in log())
    added = cluster.add_worker(num_gpus=1)
    assert driver.wait(180) == 0, log()
    assert evaluations() == 4
    for node in (launched, added):
        cluster.remove_node(node, allow_graceful=False)


def test_an_address_without_a_cluster_is_refused(cli, searches):
    Path("sweep.yaml").write_text(dump_yaml(searches("plain")))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = cli("sweep", "sweep.yaml", "--out", "out", "--address", address)
    assert result.code == 2
    assert f"Cannot join the cluster at {address}" in result.err
