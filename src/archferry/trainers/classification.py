"""Trains a classifier with a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from archferry.data import augment
from archferry.data.batches import Batch, Batches
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.stores import Geometry
from archferry.networks.classifier import Classifier
from archferry.networks.operations import DropPath
from archferry.spaces.architecture import Architecture
from archferry.trainers.descent import Descent
from archferry.trainers.execution import Execution
from archferry.trainers.loop import BUILD_STREAM, Averages, Row
from archferry.trainers.recipes import Recipe

_CENTRE_CROP = 224 / 256


def input_geometry(data: ImageData, recipe: Recipe) -> Geometry:
    """How images are prepared for the trained network."""
    geometry = data.geometry.capped(recipe.image_size, square=recipe.resized_crop)
    return replace(geometry, border=(1 - _CENTRE_CROP) / 2) if recipe.resized_crop else geometry


class ClassificationTrainer:
    """``data`` must already have its splits. Its test images are read only by ``finish``."""

    columns: Mapping[str, type] = dict.fromkeys(
        [f"{split}_{metric}" for split in ("train", "valid", "test") for metric in ("loss", "acc")]
        + ["auxiliary_loss", "learning_rate"],
        float,
    )

    def __init__(
        self, architecture: Architecture, data: ImageData, recipe: Recipe, execution: Execution
    ) -> None:
        self.settings = recipe
        self.execution = execution
        self.geometry = input_geometry(data, recipe)
        self.size = architecture.size(recipe.scale, recipe.cells, recipe.channels)
        with execution.seeded(recipe.seed, BUILD_STREAM):
            network = Classifier(
                architecture.backbone(self.size, self.geometry.channels),
                len(data.classes),
                *data.train.colour_statistics(self.geometry),
                auxiliary=recipe.auxiliary_weight > 0,
            )
        self.network = execution.place(network)
        self._descent = Descent(self.network.parameters(), recipe)
        self._fused, self._replay = execution.fusion(), execution.replay()
        self._drop_rate = torch.zeros((), device=execution.device)
        for module in self.network.modules():
            if isinstance(module, DropPath) and recipe.drop_path:
                module.rate = self._drop_rate
        self._train = self._batches(data.train, self._uncropped_geometry())
        self._valid = None if data.valid is None else self._batches(data.valid, self.geometry)
        self._test = data.test

    def train_epoch(self, epochs_done: int) -> Row:
        recipe = self.settings
        self.network.train()
        self._drop_rate.fill_(recipe.drop_path * epochs_done / recipe.epochs)
        batch_size = min(recipe.batch_size, len(self._train))
        steps = len(self._train) // batch_size
        averages = Averages()
        for step, batch in enumerate(self._train.shuffled(batch_size, steps)):
            learning_rate = recipe.learning_rate_at(epochs_done + (step + 0.5) / steps)
            averages.add(self._replay(self._step, batch, learning_rate))
        return averages.result() | {"learning_rate": recipe.learning_rate_at(epochs_done + 0.5)}

    def _step(self, batch: Batch, learning_rate: float | Tensor) -> dict[str, Tensor]:
        loss, metrics = self.loss(Batch(self._augment(batch.images), batch.labels))
        self._descent.step(loss, learning_rate)
        return metrics

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss to descend, and the metrics to report."""
        recipe, labels = self.settings, _labels(batch)
        images = self.execution.lay_out(batch.images)
        with self.execution.autocast():
            logits, auxiliary = self.network.training_logits(images, self._fused)

        def smoothed_loss(logits: Tensor) -> Tensor:
            logits = logits.to(batch.images.dtype)
            return cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)

        loss = smoothed_loss(logits)
        metrics = {"train_loss": loss, "train_acc": logits.argmax(1) == labels}
        if auxiliary is not None:
            metrics["auxiliary_loss"] = smoothed_loss(auxiliary)
            loss = loss + recipe.auxiliary_weight * metrics["auxiliary_loss"]
        return loss, metrics

    def evaluate(self) -> Row:
        return {} if self._valid is None else self._score(self._valid, "valid_")

    def finish(self) -> Row:
        if self._test is None:
            return {}
        return self._score(self._batches(self._test, self.geometry), "test_")

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "descent": self._descent.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._descent.load_state_dict(state["descent"])

    def _batches(self, images: ImageSet, geometry: Geometry) -> Batches:
        return Batches(images, geometry, self.execution.device, self.settings.resident_gb)

    def _uncropped_geometry(self) -> Geometry:
        channels, kept = self.geometry.channels, 1 - 2 * self.geometry.border
        return Geometry(
            channels, round(self.geometry.height / kept), round(self.geometry.width / kept)
        )

    def _augment(self, images: Tensor) -> Tensor:
        recipe = self.settings
        if recipe.resized_crop:
            images = augment.resized_crop(images, self.geometry.height, self.geometry.width)
        if recipe.colour_jitter:
            images = augment.jitter_colours(images, recipe.colour_jitter)
        images = augment.shift_and_flip(images, recipe.shift, recipe.flip)
        if recipe.cutout:
            images = augment.cut_out(images, recipe.cutout, self.network.standardise.mean)
        return images

    @torch.no_grad()
    def _score(self, images: Batches, prefix: str) -> Row:
        """In float32, so that the figures are those of the network that a user deploys."""
        self.network.eval()
        averages = Averages()
        for batch in images.in_order(self.settings.batch_size):
            logits, labels = self.network(self.execution.lay_out(batch.images)), _labels(batch)
            losses = cross_entropy(logits, labels, reduction="none")
            averages.add({"loss": losses, "acc": logits.argmax(1) == labels}, prefix)
        return averages.result()


def _labels(batch: Batch) -> Tensor:
    assert batch.labels is not None  # `ImageData.require_classes` has refused data without labels.
    return batch.labels
