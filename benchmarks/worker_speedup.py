"""Evaluations per minute with two one-thread workers, against one. It needs two idle cores.

    python benchmarks/worker_speedup.py

An evaluation is a fixed number of training steps, chosen to take about `--seconds` here.
"""

import argparse
import os
import time

os.environ["OMP_NUM_THREADS"] = "1"

import archferry


def train(steps):
    import torch

    network = torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, 3, padding=1) for _ in range(4)))
    optimiser = torch.optim.SGD(network.parameters(), 0.01)
    images = torch.randn(32, 16, 16, 16)
    for _ in range(steps):
        optimiser.zero_grad()
        loss = (network(images) - images).square().mean()
        loss.backward()
        optimiser.step()
    return -loss.item()


def timed_search(steps, evaluations, workers):
    """Seconds per evaluation: over the whole call, and after each worker's first."""
    space = archferry.ChoiceSpace({"repeat": range(evaluations)})
    task = archferry.FunctionTask(space, lambda _: train(steps))
    ends, started = [], time.perf_counter()
    settings = {"searcher": "random", "budget": evaluations, "workers": workers}
    archferry.search(task, on_step=lambda _: ends.append(time.perf_counter()), **settings)
    whole = (time.perf_counter() - started) / evaluations
    return whole, (sum(ends[-workers:]) - sum(ends[:workers])) / workers / (evaluations - workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=5.5)
    parser.add_argument("--evaluations", type=int, default=50, help="For the two workers.")
    arguments = parser.parse_args()

    print(f"Load average before: {os.getloadavg()[0]:.2f}")
    train(10)
    started = time.perf_counter()
    train(100)
    steps = round(100 * arguments.seconds / (time.perf_counter() - started))
    one = timed_search(steps, 4, workers=1)
    two = timed_search(steps, arguments.evaluations, workers=2)
    print(f"One worker: {one[1]:.2f} s per evaluation")
    print(f"Two workers, once started: {one[1] / two[1]:.2f}x")
    print(f"Over {arguments.evaluations} evaluations, with Ray's start: {one[0] / two[0]:.2f}x")


if __name__ == "__main__":
    main()
