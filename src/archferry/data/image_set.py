"""A set of images with their labels, and a data set made of up to three of them."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from archferry.core.errors import InputError
from archferry.data.stores import Geometry, ImageStore

_IMAGES_FOR_STATISTICS = 1000


@dataclass(frozen=True)
class ImageSet:
    """Some of a store's images. ``labels`` index ``classes``, and are None if there are none."""

    store: ImageStore
    indices: np.ndarray
    labels: np.ndarray | None
    classes: tuple[str, ...]

    @classmethod
    def whole(
        cls, store: ImageStore, labels: np.ndarray | None = None, classes: Sequence[str] = ()
    ) -> "ImageSet":
        labels = None if labels is None else labels.astype(np.int64)
        return cls(store, np.arange(len(store)), labels, tuple(classes))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, positions: np.ndarray) -> "ImageSet":
        labels = None if self.labels is None else self.labels[positions]
        return replace(self, indices=self.indices[positions], labels=labels)

    def read(self, geometry: Geometry) -> np.ndarray:
        """uint8 pixels, shaped (images, height, width, channels)."""
        return self.store.read(self.indices, geometry)

    def present_classes(self) -> set[str]:
        return set() if self.labels is None else {self.classes[i] for i in np.unique(self.labels)}

    def relabelled(self, classes: Sequence[str]) -> "ImageSet":
        """The same images, with labels that index ``classes``, which must hold all present."""
        if self.labels is None:
            return self
        index_of = {name: index for index, name in enumerate(classes)}
        mapping = np.array([index_of.get(name, -1) for name in self.classes], dtype=np.int64)
        return replace(self, labels=mapping[self.labels], classes=tuple(classes))

    def colour_statistics(self, geometry: Geometry) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation in 0..1, from an even sample."""
        count = min(len(self), _IMAGES_FOR_STATISTICS)
        sample = self.take(np.linspace(0, len(self) - 1, count).astype(int)).read(geometry)
        # Reducing over interleaved channels takes several times as long as parting them first.
        planes = np.ascontiguousarray(sample.reshape(-1, geometry.channels).T)
        return (planes.mean(1) / 255).tolist(), (planes.std(1).clip(min=1) / 255).tolist()


@dataclass(frozen=True)
class ImageData:
    """A data set's splits, all labelled by one list of classes."""

    name: str
    train: ImageSet
    valid: ImageSet | None = None
    test: ImageSet | None = None

    @classmethod
    def from_splits(cls, name: str, splits: Mapping[str, ImageSet]) -> "ImageData":
        """Join splits that were read apart, so that a class missing from one shifts no label."""
        train = splits["train"]
        named = set(train.classes).union(*(split.present_classes() for split in splits.values()))
        empty = sorted(named - train.present_classes())
        if empty:
            raise InputError(
                f"{name} has no training images of class {', '.join(map(repr, empty))}. "
                "Add some, or remove the class from every split."
            )
        return cls(name, **{key: split.relabelled(train.classes) for key, split in splits.items()})

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    @property
    def geometry(self) -> Geometry:
        return self.train.store.geometry

    def require_classes(self) -> None:
        if len(self.classes) < 2:
            raise InputError(
                f"{self.name} has {len(self.classes)} class(es), and a classifier needs two or "
                "more. Put the images in one folder per class, or add `labels` to the .npz file."
            )

    def splits(self) -> Iterator[tuple[str, ImageSet]]:
        for name in ("train", "valid", "test"):
            if (split := getattr(self, name)) is not None:
                yield name, split

    def fingerprint(self) -> str:
        """Changes with any pixel, label or class name, and not with where the data lies."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for name, split in self.splits():
            digest.update(f"{name}{split.store.digest}".encode())
            digest.update(split.indices.astype(np.int64).tobytes())
            digest.update(b"" if split.labels is None else split.labels.tobytes())
        return digest.hexdigest()
