"""Trains a classifier with a recipe."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from archferry.data import augment
from archferry.data.batches import Batch, Batches, Part
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.stores import Geometry
from archferry.networks.classifier import Classifier
from archferry.networks.operations import DropPath
from archferry.spaces.architecture import Architecture
from archferry.trainers.execution import Execution
from archferry.trainers.loop import Averages, Row
from archferry.trainers.recipes import Recipe
from archferry.trainers.supervised import Metrics, SupervisedTrainer
from archferry.trainers.team import ALONE, Team


class ClassificationTrainer(SupervisedTrainer):
    columns: Mapping[str, type] = dict.fromkeys(
        [f"{split}_{metric}" for split in ("train", "valid", "test") for metric in ("loss", "acc")]
        + ["auxiliary_loss", "learning_rate"],
        float,
    )
    network: Classifier

    def __init__(
        self,
        architecture: Architecture,
        data: ImageData,
        recipe: Recipe,
        execution: Execution,
        team: Team = ALONE,
    ) -> None:
        super().__init__(architecture, data, recipe, execution, team)
        # The kernels and the replayed step are for one pass of one device, with batch statistics.
        self._is_plain = team.size == len(self._parts) == 1 and recipe.norm != "group"
        self._fused = execution.fusion() if self._is_plain else None
        self._replay = execution.replay(self._is_plain)
        self._drop_rate = torch.zeros((), device=execution.device)
        for module in self.network.modules():
            if isinstance(module, DropPath) and recipe.drop_path:
                module.rate = self._drop_rate
        self._train = self._batches(data.train, self._uncropped_geometry())
        self._valid = None if data.valid is None else self._batches(data.valid, self.geometry)

    def train_epoch(self, epochs_done: int) -> Row:
        self._drop_rate.fill_(self.settings.drop_path * epochs_done / self.settings.epochs)
        return super().train_epoch(epochs_done)

    def _training_batches(self, order: Tensor) -> Iterator[Batch]:
        return _at(self._train, self._split.cut(order))

    def _take_step(self, batches: Iterator[Batch], learning_rate: float) -> list[Metrics]:
        if self._is_plain:
            return [self._replay(self._step, next(batches), learning_rate)]
        return super()._take_step(batches, learning_rate)

    def _step(self, batch: Batch, learning_rate: float | Tensor) -> Metrics:
        loss, metrics = self._augmented_loss(batch, self._parts[0])
        self._descent.step(loss, learning_rate)
        return metrics

    def _augmented_loss(self, batch: Batch, part: Part) -> tuple[Tensor, Metrics]:
        recipe, images = self.settings, batch.images
        if recipe.resized_crop:
            images = augment.resized_crop(images, self.geometry.height, self.geometry.width, part)
        if recipe.colour_jitter:
            images = augment.jitter_colours(images, recipe.colour_jitter, part)
        images = augment.shift_and_flip(images, recipe.shift, recipe.flip, part)
        if recipe.cutout:
            images = augment.cut_out(images, recipe.cutout, self.network.standardise.mean, part)
        return self.loss(Batch(images, batch.labels))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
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

    def _batches(self, images: ImageSet, geometry: Geometry) -> Batches:
        return Batches(images, geometry, self.execution.device, self.settings.resident_gb)

    def _uncropped_geometry(self) -> Geometry:
        channels, kept = self.geometry.channels, 1 - 2 * self.geometry.border
        return Geometry(
            channels, round(self.geometry.height / kept), round(self.geometry.width / kept)
        )

    def _score(self, images: ImageSet, own: list[Tensor]) -> Row:
        held = self._valid if images is self._data.valid else None
        averages = Averages()
        for batch in _at(held or self._batches(images, self.geometry), own):
            logits, labels = self.network(self.execution.lay_out(batch.images)), _labels(batch)
            losses = cross_entropy(logits, labels, reduction="none")
            averages.add({"loss": losses, "acc": logits.argmax(1) == labels})
        return averages.result(self.team)


def _at(images: Batches, batches: list[Tensor]) -> Iterator[Batch]:
    return images.at(torch.cat(batches), list(map(len, batches))) if batches else iter(())


def _labels(batch: Batch) -> Tensor:
    assert batch.labels is not None  # `ImageData.require_classes` has refused data without labels.
    return batch.labels
