"""Figure 1d of the AdaptNAS paper, with seeds and a random control.

    python benchmarks/digits_study.py --mnist MNIST --mnist-m MNIST_M --usps USPS --out runs/digits

Cells are searched on the source, with AdaptNAS, and on the target, or drawn at random at
AdaptNAS's size. Each is trained from scratch on the target with one recipe and scored on its test
images. Every pair whose data is given is run. Repeat the command to resume.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from digit_sets import interval, save_sample

import archferry
from archferry.jobs.inspect import InspectSettings, run_inspect
from archferry.spaces.darts import DartsSpace

PAIRS = (("mnist", "mnist-m"), ("mnist", "usps"), ("mnist", "svhn"), ("mnist-m", "svhn"))
BASELINE = "source"
SIZE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Size:
    images: int
    search: dict[str, Any]
    training: dict[str, Any]


SIZES = {
    # Only the cell is kept, so the supernet need not settle.
    "cpu": Size(
        6_000,
        {"preset": "small", "epochs": 10, "settling_share": 0},
        {"recipe": "quick", "epochs": 5, "image_size": 16},
    ),
    # Digits are never mirrored. 29,000 is the most that keeps MNIST and MNIST-M disjoint.
    "gpu": Size(
        29_000,
        {"preset": "full", "epochs": 100, "settling_share": 0, "flip": False, "colour_jitter": 0},
        {"recipe": "cifar", "epochs": 50, "flip": False},
    ),
}


def parameters(architecture: str) -> int:
    return run_inspect(InspectSettings(architecture=architecture, scale="quick"))["params"]


def random_cell_like(architecture: str, seed: int) -> str:
    space, wanted = DartsSpace(), parameters(architecture)
    rng = np.random.default_rng([seed, wanted])
    while True:
        candidate = space.format(space.sample(rng, 1)[0])
        if abs(parameters(candidate) / wanted - 1) <= SIZE_TOLERANCE:
            return candidate


def cells(
    source: Path, target: Path, out: Path, size: Size, seed: int
) -> Iterator[tuple[str, str]]:
    def search(first: Path, second: Path, **settings: Any) -> str:
        folder = out / "searches" / f"{first.name}-to-{second.name}-{seed}"
        result = archferry.adapt(first, second, folder, seed=seed, **size.search, **settings)
        return result.architecture.text

    # A search on one domain fills both halves of each batch from it, with no adversary.
    yield BASELINE, search(source, source, gamma_schedule="off")
    adapted = search(source, target)
    yield "adaptnas", adapted
    yield "target", search(target, target, gamma_schedule="off")
    yield "random", random_cell_like(adapted, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ("mnist", "mnist-m", "usps", "svhn")
    for name in names:
        parser.add_argument(f"--{name}", dest=name, help="images in any layout that `adapt` reads")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    out, size = arguments.out, SIZES[arguments.size]
    given = {name: vars(arguments)[name] for name in names if vars(arguments)[name]}
    pairs = [pair for pair in PAIRS if set(pair) <= set(given)]
    if not pairs:
        parser.error(f"give the data of at least one pair: {PAIRS}")
    sets = {
        name: save_sample(images, out / name, size.images, from_end=name == "mnist")
        for name, images in given.items()
    }
    rows = []
    for seed in range(arguments.seeds):
        for source, target in pairs:
            for method, cell in cells(sets[source], sets[target], out, size, seed):
                folder = out / "trainings" / f"{source}-to-{target}-{method}-{seed}"
                result = archferry.train(cell, sets[target], folder, seed=seed, **size.training)
                row = {"pair": f"{source} to {target}", "method": method, "seed": seed}
                row["test_acc"] = 100 * result.final["test_acc"]
                row["params"] = run_inspect(InspectSettings(architecture=folder))["params"]
                print(row, flush=True)
                rows.append(row)
    table = pd.DataFrame(rows).set_index(["pair", "seed", "method"])
    table["gain"] = table["test_acc"] - table["test_acc"].xs(BASELINE, level="method")
    table.to_parquet(out / "results.parquet")
    summary = table.groupby(["pair", "method"], sort=False).agg(
        test_acc=("test_acc", lambda column: interval(column, 2)),
        gain_over_source=("gain", lambda column: interval(column, 2)),
        params=("params", lambda column: round(column.mean())),
    )
    print(f"\nMeans with 95 % intervals over {arguments.seeds} seeds\n{summary.to_string()}")


if __name__ == "__main__":
    main()
