"""A task that trains each candidate briefly on images. The reward is its validation accuracy."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from archferry.core.errors import InputError
from archferry.core.space import Design, Space, as_designs
from archferry.core.task import Task
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.load import load_images
from archferry.data.splits import draw, hold_out
from archferry.data.stores import ArrayStore
from archferry.networks.classifier import Classifier
from archferry.networks.cost import count_parameters
from archferry.spaces.architecture import Architecture
from archferry.spaces.nb201 import PrunedNB201Space
from archferry.trainers.classification import ClassificationTrainer, input_geometry
from archferry.trainers.execution import Execution
from archferry.trainers.loop import explaining_out_of_memory, fit
from archferry.trainers.recipes import Recipe

_ON_A_CPU = {"recipe": "quick", "epochs": 5}
_ON_A_GPU = {"recipe": "nb201"}
_MOST_IMAGES_ON_A_CPU = 5000
_SUBSET_CLASSES = (10, 20, 30)
_SUBSET_SIDES = (16, 32, 224)


def training_device(training: Mapping[str, Any]) -> str:
    """A named device is not checked, since it may exist only on a cluster's workers."""
    return training.get("device") or Execution.choose().device.type


class ImageTask(Task):
    """It holds no test images. The splits are those that `train` makes of the same data.

    `training` overrides the recipe, which is by default a short one on a CPU and NAS-Bench-201's
    12 epochs on a GPU. `max_images` caps the training images, and on a CPU is 5,000 by default.
    """

    def __init__(
        self,
        data: ImageData,
        space: Space,
        training: Mapping[str, Any],
        max_images: int | None = None,
    ) -> None:
        self.name = data.name
        self.space = PrunedNB201Space() if space.name == "nb201" else space
        self._architecture(next(self.space.designs()))
        device = training_device(training)
        on_cpu = device == "cpu"
        self.gpus = float(device.startswith("cuda"))
        defaults = {} if "recipe" in training else _ON_A_CPU if on_cpu else _ON_A_GPU
        self.recipe = Recipe.create(**defaults | dict(training))
        data.require_classes()
        self._data_fingerprint = data.fingerprint()
        data = hold_out(data, self.recipe.valid_fraction, self.recipe.test_fraction)
        if data.valid is None:
            raise InputError("A search needs validation images. Raise training.valid_fraction.")
        most = max_images or (_MOST_IMAGES_ON_A_CPU if on_cpu else len(data.train))
        self.geometry = input_geometry(data, self.recipe)
        self._shape = (self.geometry.channels, self.geometry.height, self.geometry.width)
        train, valid = (draw(s, most, 0, stratified=True)[0] for s in (data.train, data.valid))
        self.data = ImageData(data.name, self._decoded(train), self._decoded(valid))

    def evaluate(self, design: Design) -> float:
        with explaining_out_of_memory("training.batch_size", "training.image_size"):
            return fit(self._trainer(design, self.data))[-1]["valid_acc"]

    def fingerprint(self) -> str:
        recipe = self.recipe.model_dump_json(exclude={"device", "resident_gb"})
        text = f"{self._data_fingerprint} {len(self.data.train)} {recipe}"
        return hashlib.sha256(text.encode()).hexdigest()

    def details(self) -> dict[str, Any]:
        size = self._architecture(next(self.space.designs())).size(*self._size)
        return {
            "size": asdict(size),
            "image_size": self.recipe.image_size,
            "input": asdict(self.geometry),
            "classes": self.data.classes,
        }

    def parameters(self, design: Design) -> int:
        with torch.device("meta"):
            return count_parameters(self._network(design))

    def latency_ms(self, design: Design) -> float:
        from archferry.networks.deployment import candidate_latency_ms

        with torch.random.fork_rng(devices=[]):
            return candidate_latency_ms(self._network(design), self._shape)

    def estimated_seconds(self) -> float:
        """For one candidate, from a few steps of a random one."""
        count = min(len(self.data.train), 4 * self.recipe.batch_size)
        sample = replace(self.data, train=self.data.train.take(np.arange(count)), valid=None)
        designs = as_designs(self.space.sample(np.random.default_rng(0), 5))
        trainer = self._trainer(sorted(designs, key=self.parameters)[3], sample)
        with trainer.execution.seeded(0, 0):
            trainer.train_epoch(0)  # The first steps also choose kernels.
            started = time.perf_counter()
            trainer.train_epoch(0)
        return (time.perf_counter() - started) * len(self.data.train) / count * self.recipe.epochs

    @property
    def _size(self) -> tuple[Any, ...]:
        return self.recipe.scale, self.recipe.cells, self.recipe.channels

    def _architecture(self, design: Design) -> Architecture:
        architecture = Architecture.parse(self.space.format(design))
        if architecture is None:
            raise InputError(
                f"Designs of the {self.space.name} space are not image networks. "
                "Use --space nb201, darts, residual or residual-small."
            )
        return architecture

    def _network(self, design: Design) -> Classifier:
        architecture, channels = self._architecture(design), self.geometry.channels
        backbone = architecture.backbone(architecture.size(*self._size), channels)
        return Classifier(backbone, len(self.data.classes), [0.5] * channels, [0.25] * channels)

    def _trainer(self, design: Design, data: ImageData) -> ClassificationTrainer:
        execution = Execution.choose(self.recipe.device, self.recipe.tuned)
        return ClassificationTrainer(self._architecture(design), data, self.recipe, execution)

    def _decoded(self, images: ImageSet) -> ImageSet:
        """Decoded once for all candidates, unless they are too many or are cropped anew."""
        size = len(images) * np.prod(self._shape)
        if self.recipe.resized_crop or size > self.recipe.resident_gb * 2**30:
            return images
        store = ArrayStore(images.read(self.geometry), self.name)
        return ImageSet.whole(store, images.labels, images.classes)


def image_task(
    name: str, subset: int | None, space: Space, training: Mapping[str, Any], max_images: int | None
) -> ImageTask:
    """With `subset`, one of the tasks that CATCH meta-trains on: some classes, at some size."""
    data = load_images(name)
    if subset is None:
        return ImageTask(data, space, training, max_images)
    data.require_classes()
    rng, classes = np.random.RandomState(subset), data.classes
    fewer = [n for n in _SUBSET_CLASSES if n < len(classes)] or [max(2, len(classes) // 2)]
    chosen = np.sort(rng.choice(len(classes), rng.choice(fewer), replace=False))
    own_side = max(data.geometry.height, data.geometry.width)
    largest = min(own_side, Recipe.create(**training).image_size)
    side = int(rng.choice([s for s in _SUBSET_SIDES if s <= largest] or [max(4, largest)]))
    splits = {
        split: images.take(np.flatnonzero(np.isin(images.labels, chosen))).relabelled(
            [classes[i] for i in chosen]
        )
        for split, images in data.splits()
        if images.labels is not None
    }
    data = ImageData(
        f"{name}#{subset}", **{k: images for k, images in splits.items() if len(images)}
    )
    return ImageTask(data, space, {**training, "image_size": side}, max_images)
