"""Batches of an image set, held on the device when they fit and streamed from disk otherwise."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from archferry.data.image_set import ImageSet
from archferry.data.stores import Geometry, Item, Result

_IMAGES_PER_READ = 4096


class Batch(NamedTuple):
    images: Tensor
    """float32 in 0..1, shaped (batch, channels, height, width), with channels last in memory."""
    labels: Tensor | None


class Part(NamedTuple):
    """The images from ``start`` to ``stop`` of a batch of ``total``."""

    start: int
    stop: int
    total: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Batches:
    """Both ways of holding the images give the same batches."""

    def __init__(
        self, images: ImageSet, geometry: Geometry, device: torch.device, resident_gb: float
    ) -> None:
        self._images, self._geometry, self._device = images, geometry, device
        self._labels = None if images.labels is None else torch.tensor(images.labels, device=device)
        self._resident: Tensor | None = None
        shape = (len(images), geometry.height, geometry.width, geometry.channels)
        if np.prod(shape) <= resident_gb * 2**30:
            self._resident = torch.empty(shape, dtype=torch.uint8, device=device)
            for positions in torch.arange(len(images)).split(_IMAGES_PER_READ):
                self._resident[positions] = self._read(positions).to(device)

    def __len__(self) -> int:
        return len(self._images)

    def shuffled(self, batch_size: int, steps: int) -> Iterator[Batch]:
        """``steps`` full batches. No image returns before all the others have been seen."""
        passes = -(-batch_size * steps // len(self))
        order = torch.cat([torch.randperm(len(self)) for _ in range(passes)])
        return self.at(order[: batch_size * steps], batch_size)

    def at(self, order: Tensor, batch_size: int | list[int]) -> Iterator[Batch]:
        """The images at the positions in ``order``, a tensor on the CPU. Sizes may be listed."""
        on_device = order.to(self._device).split(batch_size)
        resident = self._resident
        if resident is None:
            read = read_ahead(self._read, order.split(batch_size))
            pixels = (batch.to(self._device) for batch in read)
        else:
            pixels = (resident.index_select(0, positions) for positions in on_device)
        for positions, batch in zip(on_device, pixels, strict=True):
            labels = None if self._labels is None else self._labels[positions]
            yield Batch(batch.permute(0, 3, 1, 2) / 255, labels)

    def _read(self, positions: Tensor) -> Tensor:
        return torch.from_numpy(self._images.take(positions.numpy()).read(self._geometry))


def read_ahead(read: Callable[[Item], Result], batches: Sequence[Item]) -> Iterator[Result]:
    """Decodes the next batch while the caller trains on this one."""
    if not batches:
        return
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(read, batches[0])
        for batch in batches[1:]:
            ready, pending = pending, reader.submit(read, batch)
            yield ready.result()
        yield pending.result()
