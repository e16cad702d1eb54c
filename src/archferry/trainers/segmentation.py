"""Trains BiSeNet with a recipe."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from archferry.data.masks import IGNORED
from archferry.data.scenes import SceneBatch, Scenes
from archferry.networks.bisenet import BiSeNet, resize
from archferry.trainers.dense import DenseTrainer, metric_columns
from archferry.trainers.loop import Row
from archferry.trainers.metrics import confusion, overlap_scores
from archferry.trainers.supervised import Metrics


class SegmentationTrainer(DenseTrainer):
    columns = metric_columns(["auxiliary_loss"], ["miou", "pixel_acc"])
    network: BiSeNet

    def loss(self, batch: SceneBatch) -> tuple[Tensor, Metrics]:
        """BiSeNet's Eq. 2. Each image weighs the same, however many of its pixels are ignored."""
        labels = self._on_device(np.stack([scene.labels for scene in batch.scenes]))
        labelled = (labels != IGNORED).sum((1, 2)).clamp(min=1)
        with self.execution.autocast():
            outputs = self.network.training_logits(batch.images)
        main, *auxiliary = (
            cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none").sum((1, 2))
            / labelled
            for logits in outputs
        )
        if not auxiliary:
            return main.mean(), {"train_loss": main}
        others = torch.stack(auxiliary).sum(0)
        loss = (main + self.settings.auxiliary_weight * others).mean()
        return loss, {"train_loss": main, "auxiliary_loss": others}

    def _observe(self, batches: Iterator[SceneBatch]) -> Tensor:
        """Pixels are counted at each mask's own size."""
        classes = len(self._data.classes)
        counts = torch.zeros(classes, classes, dtype=torch.int64, device=self.execution.device)
        for images, scenes in batches:
            outputs = self.network(self.execution.lay_out(images))
            for scene, logits in zip(scenes, outputs, strict=True):
                (width, height), truth = scene.view.resized, self._on_device(scene.labels)
                logits = resize(logits[None, :, :height, :width], truth.shape)[0]
                counts += confusion(truth, logits.max(0).indices, classes)
        return counts.cpu()

    def _summarise(self, images: Scenes, observed: list[Tensor]) -> Row:
        return overlap_scores(torch.stack(observed).sum(0))

    def _on_device(self, labels: np.ndarray) -> Tensor:
        return torch.from_numpy(labels).to(self.execution.device).long()
