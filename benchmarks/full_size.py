"""Full-size runs. They are meant for a GPU, and take hours on a CPU.

    python benchmarks/full_size.py search-epoch            # AdaptNAS-C Rot-1 at the paper's size
    python benchmarks/full_size.py accuracy CIFAR10        # the tuned path beside the plain one
    python benchmarks/full_size.py ranking CIFAR10 TABLE   # our training beside NAS-Bench-201's

TABLE is what `archferry import` makes of NAS-Bench-201, with a `valid_acc_12ep` column.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import stats

from archferry.data.arrays import from_arrays
from archferry.data.image_set import ImageData
from archferry.data.load import load_images
from archferry.data.splits import draw
from archferry.spaces.architecture import Architecture
from archferry.trainers.adaptnas import AdaptNasTrainer
from archferry.trainers.classification import ClassificationTrainer
from archferry.trainers.domains import prepare_domains
from archferry.trainers.execution import Execution
from archferry.trainers.loop import fit
from archferry.trainers.plan import Plan
from archferry.trainers.recipes import Recipe, SearchRecipe

DOMAIN_IMAGES, DISTINCT_IMAGES = 50_000, 500
PAPER_EPOCHS = 200
CELL = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|none~1|nor_conv_3x3~2|"


def noise(side: int) -> ImageData:
    """An epoch takes as long on noise as on photographs that are already on the device."""
    pixels = np.random.default_rng(side).integers(256, size=(DISTINCT_IMAGES, side, side, 3))
    pixels = np.tile(pixels.astype(np.uint8), (DOMAIN_IMAGES // DISTINCT_IMAGES, 1, 1, 1))
    return ImageData("noise", from_arrays("noise", pixels, np.arange(DOMAIN_IMAGES) % 10))


def search_epoch(arguments: argparse.Namespace) -> None:
    """Each epoch includes its validation. The first also compiles, tunes and records."""
    for side in arguments.sides:
        recipe = SearchRecipe.create(preset="paper", epochs=4, target_size=side)
        domains = prepare_domains(noise(32), noise(side), recipe, "rot1")
        torch.cuda.reset_peak_memory_stats()
        rows = fit(AdaptNasTrainer(*domains, "rot1", recipe, Execution.choose("cuda")))
        first, *steady, _with_the_distance_probe = (row["seconds"] for row in rows)
        print(
            f"{side}-pixel target: first epoch {first:.1f} s, then {np.mean(steady):.2f} s, so "
            f"{PAPER_EPOCHS} take {(first + (PAPER_EPOCHS - 1) * np.mean(steady)) / 60:.1f} min; "
            f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        )


def trained(cell: str, data: ImageData, **settings: object) -> dict[str, float]:
    """The benchmark's 12 epochs, then the accuracy on `data.test`, in percent."""
    recipe, started = Recipe.create(recipe="nb201", **settings), time.perf_counter()
    execution = Execution.choose(tuned=recipe.tuned)
    last = fit(ClassificationTrainer(Architecture.parse(cell), data, recipe, execution))[-1]
    return {"accuracy": 100 * last["test_acc"], "seconds": time.perf_counter() - started}


def halves(images: str) -> ImageData:
    """As the benchmark's cifar10-valid: train on half of the training set, score on the other."""
    data = load_images(images)
    train, scored = draw(data.train, len(data.train) // 2, 0, stratified=True)
    return replace(data, train=train, valid=None, test=scored)


def accuracy(arguments: argparse.Namespace) -> None:
    data = halves(arguments.images)
    for seed in range(arguments.seeds):
        for tuned in (True, False):
            result = trained(CELL, data, seed=seed, tuned=tuned)
            print(f"seed {seed}, tuned {tuned}: {result}", flush=True)


def benchmark_training(images: str) -> Callable[[str], dict[str, float]]:
    return partial(trained, data=halves(images))


def cpu_proxy(images: str) -> Callable[[str], dict[str, float]]:
    """What `archferry search` does with each candidate on a CPU."""
    from archferry.tasks.loading import load_task

    task = load_task(images, training={"device": "cpu"})

    def train(cell: str) -> dict[str, float]:
        started = time.process_time()
        last = fit(Plan(Architecture.parse(cell), task.data, task.recipe).trainer())[-1]
        return {"accuracy": 100 * last["valid_acc"], "seconds": time.process_time() - started}

    return train


def ranking(arguments: argparse.Namespace) -> None:
    table = pd.read_parquet(arguments.table)
    train = (cpu_proxy if arguments.cpu else benchmark_training)(arguments.images)
    cells = table[table.task == "cifar10-valid"].sort_values("arch").sample(20, random_state=0)
    results = pd.DataFrame(map(train, cells.arch))
    results["table"], results["arch"] = cells.valid_acc_12ep.values, cells.arch.values
    print(results.sort_values("table").round(2).to_string(index=False))
    pairs = results.accuracy.values, results.table.values

    def spearman(ours: np.ndarray, theirs: np.ndarray) -> float:
        return stats.spearmanr(ours, theirs).statistic

    interval = stats.bootstrap(pairs, spearman, paired=True, n_resamples=2000, rng=0)
    low, high = interval.confidence_interval
    print(f"Spearman {spearman(*pairs):.3f}, 95 % bootstrap interval {low:.2f} to {high:.2f}")
    print(f"Mean difference {np.subtract(*pairs).mean():+.2f} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)

    def command(run):
        subparser = commands.add_parser(run.__name__.replace("_", "-"))
        subparser.set_defaults(run=run)
        return subparser

    command(search_epoch).add_argument("--sides", type=int, nargs="+", default=[32, 224])
    compared, ranked = command(accuracy), command(ranking)
    for subparser in (compared, ranked):
        subparser.add_argument("images")
    compared.add_argument("--seeds", type=int, default=3)
    ranked.add_argument("table")
    ranked.add_argument("--cpu", action="store_true", help="the default search's short training")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
