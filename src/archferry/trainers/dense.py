"""What training for detection and for segmentation share: whole scenes on a canvas."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from archferry.data import augment
from archferry.data.annotated import whole_strides
from archferry.data.batches import Part
from archferry.data.image_set import ImageSet
from archferry.data.scenes import SceneBatch, Scenes, Variation
from archferry.data.stores import Geometry
from archferry.trainers.loop import Row
from archferry.trainers.supervised import Metrics, SupervisedTrainer

_SIDE_FOR_STATISTICS = 64


def metric_columns(losses: list[str], scores: list[str]) -> dict[str, type]:
    columns: dict[str, type] = dict.fromkeys(["train_loss", *losses], float)
    for split in ("valid", "test"):
        columns |= {f"{split}_{name}": float for name in scores} | {f"{split}_images": int}
    return columns | {"learning_rate": float}


class DenseTrainer(SupervisedTrainer):
    @abstractmethod
    def loss(self, batch: SceneBatch) -> tuple[Tensor, Metrics]:
        """The mean of the images' losses, and the metrics to report."""

    @abstractmethod
    def _observe(self, batches: Iterator[SceneBatch]) -> Any:
        """All that `_summarise` needs to know of one worker's images."""

    @abstractmethod
    def _summarise(self, images: Scenes, observed: list[Any]) -> Row: ...

    def _geometry_for_statistics(self) -> Geometry:
        return self.geometry.capped(_SIDE_FOR_STATISTICS)

    def _training_batches(self, order: Tensor) -> Iterator[SceneBatch]:
        recipe = self.settings
        width, height = (
            min(side, whole_strides(recipe.crop_size or side))
            for side in (self.geometry.width, self.geometry.height)
        )
        seeded = torch.stack([order, torch.randint(2**31, order.shape)], dim=1)
        scenes = Scenes(self._data.train, self.geometry, self.execution.device)
        variation = Variation(width, height, recipe.zoom, recipe.flip)
        return scenes.varied(self._split.cut(seeded), variation)

    def _augmented_loss(self, batch: SceneBatch, part: Part) -> tuple[Tensor, Metrics]:
        images = batch.images
        if self.settings.colour_jitter:
            images = augment.jitter_colours(images, self.settings.colour_jitter, part)
        return self.loss(SceneBatch(self.execution.lay_out(images), batch.scenes))

    def _score(self, images: ImageSet, own: list[Tensor]) -> Row:
        scenes = Scenes(images, self.geometry, self.execution.device)
        shares = self.team.gather((sum(map(len, own)), self._observe(scenes.plain(own))))
        counts, observed = zip(*shares, strict=True)
        return self._summarise(scenes, list(observed)) | {"images": sum(counts)}
