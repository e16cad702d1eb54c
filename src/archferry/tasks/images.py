"""A task that trains each candidate briefly on images. The reward is its validation score."""

import gc
import hashlib
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from archferry.core.errors import InputError
from archferry.core.space import Design, Space, as_designs
from archferry.core.task import Task
from archferry.data.annotated import require_annotations
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.kinds import SCORES, Kind, kinds_of
from archferry.data.splits import draw
from archferry.data.stores import ArrayStore
from archferry.networks.cost import count_parameters
from archferry.spaces.architecture import Architecture
from archferry.spaces.nb201 import PrunedNB201Space
from archferry.trainers.blueprint import Blueprint
from archferry.trainers.execution import Execution
from archferry.trainers.labelled_data import input_geometry, load_labelled, with_splits
from archferry.trainers.loop import Row, run_epochs
from archferry.trainers.plan import Plan
from archferry.trainers.recipes import Recipe, with_recipe_for

_ON_A_CPU = {"recipe": "quick", "epochs": 5}
_ON_A_GPU: dict[Kind, str] = {
    "classification": "nb201",
    "detection": "coco-partial",
    "segmentation": "cityscapes-partial",
}
_MOST_IMAGES_ON_A_CPU: dict[Kind, int] = {
    "classification": 5000,
    "detection": 200,
    "segmentation": 200,
}
_SUBSET_CLASSES = (10, 20, 30)
_SUBSET_SIDES = (16, 32, 224)
_PLACEMENT = {"device", "resident_gb", "workers", "micro_batch_size"}
_OPTIONAL = {"norm", "head_width", "zoom", "anchor_scale", "regions", "crop_size", "ignore_label"}
"""At their defaults these stay out of the fingerprint, which run folders that lack them share."""


def training_device(training: Mapping[str, Any]) -> str:
    """A named device is not checked, since it may exist only on a cluster's workers."""
    device = training.get("device") or Execution.choose().device.type
    # Several workers cannot share Apple's GPU, so they take CPUs.
    return "cpu" if device == "mps" and int(training.get("workers", 1)) > 1 else device


def candidate_recipe(data: str, training: Mapping[str, Any]) -> Recipe:
    """By default a short one on a CPU. On a GPU, NAS-Bench-201's or CATCH's partial training."""
    on_cpu = training_device(training) == "cpu"
    defaults = _ON_A_CPU if on_cpu else {"recipe": _ON_A_GPU[kinds_of(data)[0]]}
    values = dict(training) if "recipe" in training else defaults | dict(training)
    return Recipe.create(**with_recipe_for(data, values))


class ImageTask(Task):
    """It holds no test images. The splits are those that `train` makes of the same data.

    `training` overrides `candidate_recipe`. `max_images` caps the training images, and on a CPU is
    5,000 by default, or 200 for detection and segmentation.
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
        self.device = device = training_device(training)
        self.gpus = float(device.startswith("cuda"))
        self.recipe = candidate_recipe(data.name, training)
        self._data_fingerprint = data.fingerprint()
        data = with_splits(data, self.recipe)
        if data.valid is None:
            raise InputError("A search needs validation images. Raise training.valid_fraction.")
        on_a_cpu = _MOST_IMAGES_ON_A_CPU[self.recipe.kind]
        most = max_images or (on_a_cpu if device == "cpu" else len(data.train))
        train, valid = (draw(s, most, 0, stratified=True)[0] for s in (data.train, data.valid))
        self.geometry = input_geometry(replace(data, train=train), self.recipe)
        self.data = ImageData(data.name, self._decoded(train), self._decoded(valid))
        if self.recipe.kind != "classification":
            require_annotations(self.data)
            if device == "cpu" and not {"recipe", "epochs"} & training.keys():
                # After a few steps every detector scores 0, so a small set gets more epochs.
                epochs = round(self.recipe.epochs * max(1, min(on_a_cpu / len(train), 12)))
                self.recipe = self.recipe.model_copy(update={"epochs": epochs})

    def evaluate(self, design: Design) -> float:
        if self.recipe.norm == "group":
            # torch keeps standardised weights in reference cycles, so the last candidate's remain.
            gc.collect()
        plan = self.plan(design)
        with plan.explaining_out_of_memory("training."):
            *_, last = run_epochs(plan.trainer(), None, plan.score_each)
        return self.reward(last["rows"])

    def plan(self, design: Design) -> Plan:
        return Plan(self._architecture(design), self.data, self.recipe, score_each=False)

    def reward(self, rows: list[Row]) -> float:
        return rows[-1][f"valid_{SCORES[self.recipe.kind]}"]

    def fingerprint(self) -> str:
        unused = _OPTIONAL - self.recipe.model_dump(exclude_defaults=True).keys()
        recipe = self.recipe.model_dump_json(exclude=_PLACEMENT | unused)
        text = f"{self._data_fingerprint} {len(self.data.train)} {recipe}"
        return hashlib.sha256(text.encode()).hexdigest()

    def details(self) -> dict[str, Any]:
        details = self._blueprint(next(self.space.designs())).details()
        if self.space.name == "residual":  # Each design has its own size.
            details["size"] |= {"cells": None, "channels": None}
        if self.recipe.kind == "segmentation":
            details["ignore_label"] = self.recipe.ignore_label
        return details | self.recipe.model_dump(include={"image_size", "test_fraction"})

    def parameters(self, design: Design) -> int:
        with torch.device("meta"):
            return count_parameters(self._blueprint(design).build())

    def latency_ms(self, design: Design) -> float:
        from archferry.networks.deployment import candidate_latency_ms

        blueprint = self._blueprint(design)
        return candidate_latency_ms(blueprint.deployed(), blueprint.shape)

    def estimated_seconds(self) -> float:
        """For one candidate, from a few steps of a random one."""
        steps = 4 if self.recipe.kind == "classification" else 1
        count = min(len(self.data.train), steps * self.recipe.batch_size)
        sample = replace(self.data, train=self.data.train.take(np.arange(count)), valid=None)
        designs = as_designs(self.space.sample(np.random.default_rng(0), 5))
        plan = replace(self.plan(sorted(designs, key=self.parameters)[3]), data=sample)
        with plan.explaining_out_of_memory("training."):
            trainer = plan.trainer()
            with trainer.execution.seeded(0, 0):
                trainer.train_epoch(0)  # The first steps also choose kernels.
                started = time.perf_counter()
                trainer.train_epoch(0)
        seconds = time.perf_counter() - started
        # A worker may need this GPU next, and torch would keep a whole step's memory reserved.
        del trainer
        gc.collect()
        torch.cuda.empty_cache()
        return seconds * len(self.data.train) / count * self.recipe.epochs

    def _architecture(self, design: Design) -> Architecture:
        architecture = Architecture.parse(self.space.format(design))
        if architecture is None:
            raise InputError(
                f"Designs of the {self.space.name} space are not image networks. "
                "Use --space nb201, darts, residual or residual-small."
            )
        return architecture

    def _blueprint(self, design: Design) -> Blueprint:
        architecture = self._architecture(design)
        return Blueprint.of(architecture, self.recipe, self.geometry, self.data.classes)

    def _decoded(self, images: ImageSet) -> ImageSet:
        """Decoded once for all candidates, unless they are too many or are cropped anew."""
        recipe, geometry = self.recipe, self.geometry
        size = len(images) * geometry.channels * geometry.height * geometry.width
        is_cropped = recipe.resized_crop or recipe.kind != "classification"
        if is_cropped or size > recipe.resident_gb * 2**30:
            return images
        store = ArrayStore(images.read(self.geometry), self.name)
        return ImageSet.whole(store, images.labels, images.classes)


def image_task(
    name: str, subset: int | None, space: Space, training: Mapping[str, Any], max_images: int | None
) -> ImageTask:
    """With `subset`, one of the tasks that CATCH meta-trains on: some classes, at some size."""
    recipe = candidate_recipe(name, training)
    if subset is not None and recipe.kind != "classification":
        raise InputError(f"Subsets are of classification data, and {name} is for {recipe.kind}.")
    data = load_labelled(name, recipe.kind, recipe.ignore_label)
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
