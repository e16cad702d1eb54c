"""The inputs of timing_table.py: each in a small size, and ten times as large.

python benchmarks/timing_inputs.py FOLDER NAME...
"""

import bz2
import io
import pickle
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

import archferry
from archferry.core.space import as_designs

SCALES = (1, 10)
NATS_RECORDS = 15_625


def table(path, scale):
    """A CSV of 100,000 rows, with eight decisions and a measurement beside the reward."""
    rng, rows = np.random.default_rng(0), 100_000 * scale
    designs = np.unravel_index(rng.choice(6**8, rows, replace=False), [6] * 8)
    options = np.array([1, 2, 4, 8, 16, 32]), np.array(list("abcdef"))
    columns = {f"d{n}": options[n % 2][column] for n, column in enumerate(designs)}
    columns |= {"latency_ms": rng.random(rows), "valid_acc": sum(designs) + rng.random(rows)}
    pd.DataFrame(columns).to_csv(path, index=False, float_format="%.4f")


def images(path, scale):
    """300 JPEG files of 32 pixels, in three classes."""
    pixels = np.random.default_rng(0).integers(256, size=(300 * scale, 32, 32, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (path / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / str(number % 3) / f"{number}.jpg")


def trained(path, scale):
    cell = archferry.load_space("nb201").format((3, 3, 3, 1, 3, 2))
    archferry.train(cell, "digits", path, epochs=1, cells=3 * scale, channels=4, image_size=8)


def sweep(path, scale):
    settings = {"task": "nb201/cifar10", "searcher": "random"}
    config = {"job": "search", "settings": settings, "seeds": list(range(10 * scale))}
    path.write_text(yaml.safe_dump(config))


def searches(path, scale):
    task = archferry.load_task("nb201/cifar10")
    for seed in range(10 * scale):
        archferry.search(task, searcher="random", seed=seed, out=path / str(seed))


def results(path, scale):
    """A search's folder whose 1,000 trials are repeated to 100,000 rows."""
    archferry.search("nb201/cifar10", searcher="random", budget=1000, out=path)
    trials = pq.read_table(path / "trials.parquet")
    pq.write_table(pa.concat_tables([trials] * 100 * scale), path / "trials.parquet")


def archive(path, scale):
    """NATS-Bench's layout and size: at ten times, 15,625 records of some 85 kB."""
    rng, space = np.random.default_rng(0), archferry.load_space("nb201")

    def run(epochs):
        def curve(names):
            return dict(zip(names, rng.random(len(names), np.float32).tolist(), strict=True))

        last = [f"{split}@{epochs - 1}" for split in ("x-valid", "x-test")]
        scored = [f"ori-test@{epoch}" for epoch in range(epochs)] + last
        curves = {f"train_{name}": curve(range(epochs)) for name in ("acc1es", "losses", "times")}
        curves |= {f"eval_{name}": curve(scored) for name in ("acc1es", "losses", "times")}
        return curves | {"epochs": epochs, "params": 0.5, "flop": 70.0, "latency": [0.01]}

    marker = 0x7A7B7C7D
    data_sets = ("cifar10-valid", "cifar10", "cifar100", "ImageNet16-120")
    record = {
        str(epochs): {"all_results": {(d, s): run(epochs) for d in data_sets for s in range(seeds)}}
        for epochs, seeds in ((12, 1), (200, 3))
    }
    record["200"] |= {"arch_str": space.format(as_designs(space.sample(rng, 1))[0])}
    record["200"] |= {"arch_index": marker}
    # bzip2 streams can be joined, so only each record's own index has to be compressed anew.
    head, tail = pickle.dumps(record).split(struct.pack("<i", marker))
    head = bz2.compress(head)
    with tarfile.open(path, "w") as tar:
        for index in range(NATS_RECORDS * scale // 10):
            content = head + bz2.compress(struct.pack("<i", index) + tail)
            member = tarfile.TarInfo(f"NATS-tss-simple/{index:06d}.pickle.pbz2")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


MAKERS = {
    maker.__name__: maker for maker in (table, images, trained, sweep, searches, results, archive)
}

if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in names:
        for scale in SCALES:
            path = Path(folder, f"{name}-{scale}")
            if not path.exists():
                MAKERS[name](path, scale)
