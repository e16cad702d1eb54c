"""Does `catch` with 10 trainings find as good a network as random search with 30?

    python benchmarks/image_search.py IMAGES --out runs/image-search

Everything uses the defaults of `archferry search IMAGES`. Random search is resampled from one pool
of trained cells. Each search picks by validation accuracy, and its pick is then scored on the test
images. Repeating the command resumes it.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn
from torchvision.models.resnet import BasicBlock

import archferry
from archferry.core.space import as_designs
from archferry.data.load import load_images
from archferry.data.splits import hold_out
from archferry.networks.backbone import Backbone
from archferry.networks.cost import count_parameters
from archferry.networks.darts import conv_norm
from archferry.networks.deployment import candidate_latency_ms
from archferry.networks.operations import conv
from archferry.spaces.architecture import Architecture, NetworkSize
from archferry.trainers.classification import ClassificationTrainer
from archferry.trainers.execution import Execution
from archferry.trainers.loop import fit

RESAMPLES = 10_000


class ResNet20(Backbone):
    """The CIFAR network of He et al. (2016), with projection shortcuts."""

    channels, strides = (64,), (4,)

    def __init__(self, image_channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(conv_norm(image_channels, 16), nn.ReLU())
        for before, width in ((16, 16), (16, 32), (32, 64)):
            stride = width // before
            projection = nn.Sequential(conv(before, width, 1, stride), nn.BatchNorm2d(width))
            self.layers.append(
                BasicBlock(before, width, stride, projection if stride > 1 else None)
            )
            self.layers.extend(BasicBlock(width, width) for _ in range(2))

    def forward(self, images):
        return [self.layers(images)]


class ResNet20Architecture(Architecture):
    def size(self, scale, cells=None, channels=None):
        return NetworkSize(scale, 9, 16)

    def backbone(self, size, image_channels):
        return ResNet20(image_channels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pool", type=int, default=60)
    arguments = parser.parse_args()
    task = archferry.load_task(arguments.images)
    recipe = task.recipe
    test = hold_out(load_images(arguments.images), recipe.valid_fraction, recipe.test_fraction).test
    arguments.out.mkdir(parents=True, exist_ok=True)
    record = arguments.out / "trained.json"
    known = json.loads(record.read_text()) if record.exists() else {}

    def trained(architecture: Architecture) -> dict[str, float]:
        if architecture.text not in known:
            data, execution = replace(task.data, test=test), Execution.choose()
            trainer = ClassificationTrainer(architecture, data, recipe, execution)
            last, geometry = fit(trainer)[-1], trainer.geometry
            shape = geometry.channels, geometry.height, geometry.width
            known[architecture.text] = {
                "valid_acc": last["valid_acc"],
                "test_acc": last["test_acc"],
                "parameters": count_parameters(trainer.network),
                "latency_ms": candidate_latency_ms(trainer.network.cpu(), shape),
            }
            record.write_text(json.dumps(known, indent=1))
        return known[architecture.text]

    rows = {"ResNet-20": trained(ResNet20Architecture("resnet", "ResNet-20"))}
    for seed in range(arguments.seeds):
        out = arguments.out / f"catch-{seed}"
        best = archferry.search(arguments.images, budget=10, seed=seed, out=out).best
        rows[f"catch, 10 trainings, seed {seed}"] = trained(Architecture.parse(best.arch))
    rng = np.random.default_rng(0)
    cells = map(task.space.format, as_designs(task.space.sample(rng, 2 * arguments.pool)))
    cells = list(dict.fromkeys(cells))[: arguments.pool]
    pool = pd.DataFrame(trained(Architecture.parse(cell)) for cell in cells)
    for budget in (10, 30):
        draws = rng.permuted(np.tile(np.arange(len(pool)), (RESAMPLES, 1)), axis=1)[:, :budget]
        winners = pool.iloc[draws[np.arange(RESAMPLES), pool.valid_acc.values[draws].argmax(1)]]
        rows[f"random, {budget} trainings, mean"] = winners.mean()
        for share in (0.025, 0.975):
            rows[f"random, {budget} trainings, {share:.1%}"] = winners.quantile(share)
    rows["the pool's median"] = pool.median()
    print(pd.DataFrame(rows).T.round(4).to_string())


if __name__ == "__main__":
    main()
