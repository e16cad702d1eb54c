"""What training for classification, detection and segmentation share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from archferry.data.batches import Part
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.stores import Geometry
from archferry.spaces.architecture import Architecture
from archferry.trainers.blueprint import Blueprint
from archferry.trainers.descent import Descent
from archferry.trainers.execution import Execution
from archferry.trainers.labelled_data import input_geometry
from archferry.trainers.loop import BUILD_STREAM, Averages, Row
from archferry.trainers.recipes import Recipe
from archferry.trainers.team import ALONE, SplitBatch, Team

Metrics = dict[str, Tensor]


class SupervisedTrainer(ABC):
    """``data`` must already have its splits. Its test images are read only by ``finish``.

    Every worker of a ``team`` draws the same batches, and reads only its own parts of them.
    """

    columns: Mapping[str, type]

    def __init__(
        self,
        architecture: Architecture,
        data: ImageData,
        recipe: Recipe,
        execution: Execution,
        team: Team = ALONE,
    ) -> None:
        self.settings, self.execution, self.team, self._data = recipe, execution, team, data
        self.geometry = input_geometry(data, recipe)
        blueprint = Blueprint.of(architecture, recipe, self.geometry, data.classes)
        statistics = data.train.colour_statistics(self._geometry_for_statistics())
        with execution.seeded(recipe.seed, BUILD_STREAM):
            network = blueprint.build(statistics, auxiliary=recipe.auxiliary_weight > 0)
        self.network = team.prepare(execution.place(network), recipe.norm)
        self._descent = Descent(self.network.parameters(), recipe)
        self._batch_size = min(recipe.batch_size, len(data.train))
        self._parts = team.parts(self._batch_size, recipe.micro_batch_size, recipe.least_pass)
        self._split = SplitBatch(self.network, team, self._parts)

    @abstractmethod
    def _training_batches(self, order: Tensor) -> Iterator[Any]:
        """This worker's parts of the batches that ``order`` lists."""

    @abstractmethod
    def _augmented_loss(self, batch: Any, part: Part) -> tuple[Tensor, Metrics]: ...

    @abstractmethod
    def _score(self, images: ImageSet, own: list[Tensor]) -> Row:
        """Over all workers' images. ``own`` holds the positions of this one's batches."""

    def _geometry_for_statistics(self) -> Geometry:
        return self.geometry

    def train_epoch(self, epochs_done: int) -> Row:
        recipe, count = self.settings, len(self._data.train)
        self.network.train()
        steps = count // self._batch_size
        batches = self._training_batches(torch.randperm(count)[: steps * self._batch_size])
        averages = Averages()
        for step in range(steps):
            learning_rate = recipe.learning_rate_at(epochs_done + (step + 0.5) / steps)
            for metrics in self._take_step(batches, learning_rate):
                averages.add(metrics)
        self.team.agree_on_buffers(self.network)
        learning_rate = recipe.learning_rate_at(epochs_done + 0.5)
        return averages.result(self.team) | {"learning_rate": learning_rate}

    def _take_step(self, batches: Iterator[Any], learning_rate: float) -> list[Metrics]:
        metrics = self._split.backward(self._augmented_loss, batches)
        self._descent.descend(learning_rate)
        return metrics

    def evaluate(self) -> Row:
        return self._scores("valid", self._data.valid)

    def finish(self) -> Row:
        return self._scores("test", self._data.test)

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "descent": self._descent.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._descent.load_state_dict(state["descent"])

    @torch.no_grad()
    def _scores(self, split: str, images: ImageSet | None) -> Row:
        """In float32, so that the figures are those of the network that a user deploys."""
        if images is None:
            return {}
        self.network.eval()
        recipe = self.settings
        size = recipe.micro_batch_size or math.ceil(recipe.batch_size / self.team.size)
        scores = self._score(images, self.team.batches_in_order(len(images), size))
        return {f"{split}_{name}": value for name, value in scores.items()}
