"""What a sweep costs per run beside default Tune, and how its driver grows with more runs.

    python benchmarks/sweep_overhead.py

Every trial imports torch and does nothing else, so all of its time is overhead. Each measurement
has a process and a two-CPU Ray of its own, and Ray's start is not counted.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import archferry


def score(choices):
    import torch  # noqa: F401

    return 0.0


def default_tune(trials, out):
    from ray import tune

    run_config = tune.RunConfig(storage_path=out, verbose=0)
    tuner = tune.Tuner(
        score, tune_config=tune.TuneConfig(num_samples=trials), run_config=run_config
    )
    return len(tuner.fit())


def sweep(trials, out):
    settings = {"task": f"{Path(__file__).resolve()}:score", "space": {"x": [0]}}
    config = {"job": "search", "settings": settings | {"searcher": "random", "budget": 1}}
    return len(archferry.sweep(config, out=out, seeds=list(range(trials))).final)


def measure(runner, trials):
    """Wall seconds and driver CPU seconds per trial, and the driver's peak megabytes."""
    import archferry.platform.tune_sweep

    with archferry.local_ray(cpus=2), tempfile.TemporaryDirectory() as out:
        wall, cpu = time.perf_counter(), time.process_time()
        if runner(trials, out) != trials:
            raise SystemExit("Some trials did not finish.")
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall / trials, cpu / trials, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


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
    print(f"{'':14}trials  s per trial  of Tune's  driver CPU ms per trial  driver peak MB")
    for (runner, trials), (wall, cpu, peak) in zip(cases, figures, strict=True):
        share = wall / figures[0][0]
        print(
            f"{runner.__name__:14}{trials:6}{wall:13.3f}{share:11.3f}{1000 * cpu:25.1f}{peak:16.0f}"
        )


if __name__ == "__main__":
    main()
