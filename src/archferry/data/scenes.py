"""Batches of annotated images, each scaled onto a canvas together with its boxes or its mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from archferry.data.annotated import entries_of, fitted_size
from archferry.data.batches import read_ahead
from archferry.data.image_set import ImageSet
from archferry.data.masks import IGNORED, Mask
from archferry.data.stores import Geometry, in_threads, open_image


@dataclass(frozen=True)
class View:
    """An image of ``size`` is resized, perhaps mirrored, and cut to ``window``, padded if need be.

    Sizes are (width, height), and the window is (left, top, right, bottom).
    """

    size: tuple[int, int]
    resized: tuple[int, int]
    window: tuple[int, int, int, int]
    mirrored: bool = False

    def of_image(self, image: Image.Image, resampling: Image.Resampling) -> np.ndarray:
        image = image.resize(self.resized, resampling)
        return np.array((ImageOps.mirror(image) if self.mirrored else image).crop(self.window))

    def of_labels(self, labels: np.ndarray) -> np.ndarray:
        # Pillow pads with 0, which must come out as the ignored label.
        return self.of_image(Image.fromarray(labels - IGNORED), Image.Resampling.NEAREST) + IGNORED

    def of_boxes(self, xywh: np.ndarray) -> np.ndarray:
        """The visible part of each box, as (left, top, right, bottom)."""
        corners = np.stack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1)
        corners = corners.clip(0, self.size) * np.divide(self.resized, self.size)
        if self.mirrored:
            corners[..., 0] = self.resized[0] - corners[:, ::-1, 0]
        return (corners.clip(self.window[:2], self.window[2:]) - self.window[:2]).reshape(-1, 4)

    def undo_boxes(self, corners: np.ndarray) -> np.ndarray:
        """For a plain view: back to (x, y, width, height) in the image's own pixels."""
        points = corners.reshape(-1, 2, 2) * np.divide(self.size, self.resized)
        points = points.clip(0, self.size)
        return np.concatenate([points[:, 0], points[:, 1] - points[:, 0]], axis=1)


@dataclass(frozen=True)
class Variation:
    """How views are drawn for training. The scale changes by up to ``zoom`` times either way."""

    width: int
    height: int
    zoom: float
    flip: bool

    def draw(self, size: tuple[int, int], canvas: Geometry, seed: int) -> View:
        rng = np.random.RandomState(seed)
        resized = fitted_size(size, canvas, self.zoom ** rng.uniform(-1, 1))
        left, top = (
            int(rng.randint(max(0, length - kept) + 1))
            for length, kept in zip(resized, (self.width, self.height), strict=True)
        )
        window = left, top, left + self.width, top + self.height
        return View(size, resized, window, self.flip and bool(rng.randint(2)))


class Scene(NamedTuple):
    view: View
    annotation: Any
    seed: int
    """In training: all that is random about this image comes from it, whichever worker has it."""
    labels: np.ndarray
    """A mask, as the view shows it in training and as it is in evaluation. Boxes have none."""


class SceneBatch(NamedTuple):
    images: Tensor
    """float32 in 0..1, shaped (batch, 3, height, width)."""
    scenes: Sequence[Scene]


class Scenes:
    """Streams from disk, since each visit to an image shows it at another scale."""

    def __init__(self, images: ImageSet, canvas: Geometry, device: torch.device) -> None:
        self.entries = entries_of(images)
        self._canvas, self._device = canvas, device

    def __len__(self) -> int:
        return len(self.entries)

    def plain(self, batches: Sequence[Tensor]) -> Iterator[SceneBatch]:
        """The images at each tensor's positions, whole, in the canvas's top left corner."""
        return self._read([[(p, 0) for p in batch.tolist()] for batch in batches], None)

    def varied(self, batches: Sequence[Tensor], variation: Variation) -> Iterator[SceneBatch]:
        """Each tensor has a row of (position, seed) for each image."""
        return self._read([batch.tolist() for batch in batches], variation)

    def _read(self, batches: Sequence[Any], variation: Variation | None) -> Iterator[SceneBatch]:
        def read(batch: Sequence[Any]) -> list[tuple[np.ndarray, Scene]]:
            return in_threads(lambda row: self._scene(row[0], row[1], variation), batch)

        for batch in read_ahead(read, batches):
            pixels, scenes = zip(*batch, strict=True)
            images = torch.from_numpy(np.stack(pixels)).to(self._device)
            yield SceneBatch(images.permute(0, 3, 1, 2) / 255, scenes)

    def _scene(
        self, position: int, seed: int, variation: Variation | None
    ) -> tuple[np.ndarray, Scene]:
        (file, annotation), canvas = self.entries[position], self._canvas
        labels = annotation.read() if isinstance(annotation, Mask) else np.empty(0)
        if variation is None:
            window = 0, 0, canvas.width, canvas.height
            view = View(file.size, fitted_size(file.size, canvas), window)
        else:
            view = variation.draw(file.size, canvas, seed)
            labels = view.of_labels(labels) if labels.size else labels
        image = open_image(file.path, max(view.resized))[0].convert("RGB")
        pixels = view.of_image(image, Image.Resampling.BILINEAR)
        return pixels, Scene(view, annotation, seed, labels)
