"""Trains a detector with a recipe."""

from collections.abc import Iterator

import torch
from torch import Tensor

from archferry.data.scenes import Scene, SceneBatch, Scenes
from archferry.networks.boxes import Truth
from archferry.networks.detector import STAGE_WEIGHTS, Detector
from archferry.trainers.dense import DenseTrainer, metric_columns
from archferry.trainers.loop import Row
from archferry.trainers.metrics import Detections, average_precisions
from archferry.trainers.supervised import Metrics

_LOSSES = ["proposal_loss", *(f"stage{n + 1}_loss" for n in range(len(STAGE_WEIGHTS)))]
_THINNEST_BOX = 0.1
"""In the canvas's pixels. Cropping leaves slivers, whose offsets would have no bound."""


class DetectionTrainer(DenseTrainer):
    columns = metric_columns(_LOSSES, ["map", "ap50", "ap75"])
    network: Detector

    def loss(self, batch: SceneBatch) -> tuple[Tensor, Metrics]:
        truths = [self._truth(scene) for scene in batch.scenes]
        with self.execution.autocast():
            losses = self.network.losses(batch.images, truths)
        total = losses.new_tensor([1, *STAGE_WEIGHTS]) @ losses
        return total.mean(), {"train_loss": total, **dict(zip(_LOSSES, losses, strict=True))}

    def _truth(self, scene: Scene) -> Truth:
        device, is_crowd = self.execution.device, scene.annotation.is_crowd
        corners = scene.view.of_boxes(scene.annotation.xywh).astype("float32")
        counts = (corners[:, 2:] - corners[:, :2] >= _THINNEST_BOX).all(1) & ~is_crowd
        return Truth(
            torch.tensor(corners[counts], device=device),
            torch.tensor(scene.annotation.labels[counts] + 1, device=device),
            torch.tensor(corners[is_crowd], device=device),
            torch.Generator(device).manual_seed(scene.seed),
        )

    def _observe(self, batches: Iterator[SceneBatch]) -> list[Detections]:
        found = []
        for images, scenes in batches:
            outputs = (each.cpu().numpy() for each in self.network(self.execution.lay_out(images)))
            for scene, corners, scores, labels in zip(scenes, *outputs, strict=True):
                xywh = scene.view.undo_boxes(corners)
                kept = (scores > 0) & (xywh[:, 2:] > 0).all(1)
                found.append(Detections(xywh[kept], scores[kept], labels[kept]))
        return found

    def _summarise(self, images: Scenes, observed: list[list[Detections]]) -> Row:
        found = [each for share in observed for each in share]
        return average_precisions([boxes for _, boxes in images.entries], found)
