"""What a sweep costs per run beside default Tune, and how its driver grows with more runs.

    python benchmarks/sweep_overhead.py

Every trial imports torch and does nothing else, so all of its time is overhead. Each measurement
has a process and a two-CPU Ray of its own, and Ray's start is not counted.
"""

import argparse
import importlib
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import archferry


def score(choices):
    import torch  # noqa: F401

    return 0.0


def default_tune(trials, out):
    from ray import tune

    def trial(config):
        import torch  # noqa: F401

    run_config = tune.RunConfig(storage_path=out, verbose=0)
    tuner = tune.Tuner(
        trial, tune_config=tune.TuneConfig(num_samples=trials), run_config=run_config
    )
    return tuner.fit().num_terminated


def sweep(trials, out):
    settings = {"task": f"{Path(__file__).resolve()}:score", "space": {"x": [0]}}
    config = {"job": "search", "settings": settings | {"searcher": "random", "budget": 1}}
    return len(archferry.sweep(config, out=out, seeds=list(range(trials))).final)


def measure(runner, trials):
    """Per trial: wall seconds, the driver's CPU seconds, and the kB by which its peak grew."""
    importlib.import_module("archferry.platform.tune_sweep")

    def meters():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return np.array([time.perf_counter(), time.process_time(), peak])

    with archferry.local_ray(cpus=2), tempfile.TemporaryDirectory() as out:
        before = meters()
        if runner(trials, out) != trials:
            raise SystemExit("Some trials did not finish.")
        return (meters() - before) / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tune-trials", type=int, default=8)
    arguments = parser.parse_args()

    cases = [(default_tune, arguments.tune_trials), *((sweep, n) for n in arguments.sizes)]
    spawn, figures = multiprocessing.get_context("spawn"), []
    for runner, trials in cases:
        with ProcessPoolExecutor(1, spawn) as process:
            figures.append(process.submit(measure, runner, trials).result())
    index = [f"{runner.__name__}, {trials} trials" for runner, trials in cases]
    table = pd.DataFrame(figures, index, ["seconds", "driver CPU seconds", "driver kB"])
    table.insert(1, "share of Tune's", table["seconds"] / figures[0][0])
    print(f"Per trial\n{table.to_string(float_format='{:.3f}'.format)}")


if __name__ == "__main__":
    main()
