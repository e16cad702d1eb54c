"""Kills a training sweep's workers, nodes and driver at random moments, and checks its results.

    python benchmarks/sweep_kills.py --kills 20

The cluster is two one-CPU nodes on loopback. If the sweep ends before the last kill, a new one
begins. The exit status is non-zero if any result differs from the undisturbed sweep's.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil

import archferry
from archferry.core.settings import dump_yaml
from archferry.platform.cluster import loopback_cluster

SWEEP = {
    "job": "train",
    "settings": {"architecture": "darts-v2", "data": "digits", "epochs": 8}
    | {"cells": 3, "channels": 4, "image_size": 8, "batch_size": 128},
    "grid": {"learning_rate": [0.03, 0.1, 0.3]},
    "seeds": [0, 1, 2, 3],
}
KEY = ["cell", "seed", "step"]


class Victim:
    """One sweep, with every row that it has ever shown."""

    def __init__(self, cluster, out):
        self.cluster, self.out, self.seen = cluster, out, []
        self.start()

    def start(self):
        config = self.out.with_suffix(".yaml")
        config.write_text(dump_yaml(SWEEP))
        command = [sys.executable, "-m", "archferry", "sweep", config, "--out", self.out]
        with self.out.with_suffix(".log").open("a") as log:
            command += ["--address", self.cluster.address]
            self.driver = subprocess.Popen(command, stdout=log, stderr=log)

    def rows(self):
        if (self.out / "results.parquet").exists():
            self.seen.append(archferry.read_results(self.out))
        return len(self.seen[-1]) if self.seen else 0

    def wait_for_a_new_row(self):
        before = self.rows()
        while self.driver.poll() is None and self.rows() == before:
            time.sleep(0.3)

    def kill(self, kind, rng):
        """Whether there was something to kill."""
        self.rows()
        if self.driver.poll() is not None:
            return False
        if kind == "driver":
            self.driver.kill()
            self.driver.wait()
            self.start()
        elif kind == "node":
            self.cluster.remove_node(next(iter(self.cluster.worker_nodes)), allow_graceful=False)
            self.cluster.add_node(num_cpus=1)
        elif workers := list(trial_workers()):
            rng.choice(workers).kill()
        else:
            return False
        return True

    def finish(self):
        if self.driver.wait():
            raise SystemExit(self.out.with_suffix(".log").read_text())
        self.rows()
        return self.seen[-1]


def trial_workers():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::ImplicitFunc"):
                yield process


def faults(victim, expected):
    rows = victim.finish()
    metrics = [name for name in expected if name != "seconds"]
    # An epoch that was trained again would come back with another duration.
    durations = pd.concat(victim.seen).groupby(KEY)["seconds"].nunique()
    return Counter(
        missing=len(expected) - len(rows[KEY].drop_duplicates().merge(expected[KEY])),
        repeated=sum(int(seen.duplicated(KEY).sum()) for seen in victim.seen),
        different=len(rows) - len(rows[metrics].merge(expected[metrics])),
        trained_again=int((durations > 1).sum()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kills, found, sweeps = random.Random(arguments.seed), Counter(), Counter(), 0

    with tempfile.TemporaryDirectory() as scratch, loopback_cluster(num_cpus=1) as cluster:
        cluster.add_node(num_cpus=1)
        expected = Victim(cluster, Path(scratch, "undisturbed")).finish()
        while kills.total() < arguments.kills:
            sweeps += 1
            victim = Victim(cluster, Path(scratch, str(sweeps)))
            while kills.total() < arguments.kills and victim.driver.poll() is None:
                # Most kills fall in training, and the others while something is starting.
                if rng.random() < 0.75:
                    victim.wait_for_a_new_row()
                time.sleep(rng.uniform(0, 2))
                kind = rng.choice(["worker", "node", "driver"])
                kills[kind] += victim.kill(kind, rng)
            found.update(faults(victim, expected))
    print(f"Kills: {dict(kills)}, over {sweeps} sweep(s) of {len(expected)} rows")
    print(f"Rows: {dict(found)}")
    sys.exit(found.total() > 0)


if __name__ == "__main__":
    main()
