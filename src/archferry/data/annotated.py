"""Image files that each come with boxes or a mask, and the canvas on which a network sees them."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from archferry.core.errors import InputError
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.splits import hold_out
from archferry.data.stores import FileStore, Geometry, ScannedFile

SWAPPED_SIDES = (
    "Swapped sides mean a photo that was labelled without its EXIF rotation: remove the tag"
)

_COARSEST_STRIDE = 32
_PROBLEMS_SHOWN = 20


class Annotation(Protocol):
    @property
    def digest(self) -> bytes: ...

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to learn from or to score."""


class AnnotatedStore(FileStore):
    def __init__(self, entries: Iterable[tuple[ScannedFile, Annotation]], root: Path) -> None:
        self.entries = sorted(entries, key=lambda entry: (entry[0].digest, entry[1].digest))
        super().__init__((file for file, _ in self.entries), root)
        marks = b"".join(annotation.digest for _, annotation in self.entries)
        self.digest = hashlib.sha256(self.digest.encode() + marks).hexdigest()


def entries_of(images: ImageSet) -> list[tuple[ScannedFile, Any]]:
    """Each image's file and annotation."""
    assert isinstance(images.store, AnnotatedStore)
    return [images.store.entries[index] for index in images.indices]


def refuse(problems: Sequence[str], remedy: str) -> None:
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        lines = [*problems[:_PROBLEMS_SHOWN], *[f"and {more:,} more"] * (more > 0)]
        raise InputError("\n  ".join([f"{len(problems):,} problem(s). {remedy}", *lines]))


def hold_out_annotated(data: ImageData, valid_fraction: float, test_fraction: float) -> ImageData:
    """Make the missing splits, so that each holds something to score."""
    given = dict(data.splits())
    data = hold_out(data, valid_fraction, test_fraction)
    for name, images in data.splits():
        spare = _annotated_indices(data.train)
        if name not in given and len(spare) > 1 and not len(_annotated_indices(images)):
            train = data.train.take(np.flatnonzero(data.train.indices != spare[0]))
            images = replace(images, indices=np.sort(np.append(images.indices, spare[0])))
            data = replace(data, train=train, **{name: images})  # type: ignore[arg-type]
    require_annotations(data)
    return data


def require_annotations(data: ImageData) -> None:
    for name, images in data.splits():
        if not len(_annotated_indices(images)):
            raise InputError(
                f"No {name} image of {data.name} has an object or a labelled pixel. "
                "Add some that do."
            )


def _annotated_indices(images: ImageSet) -> np.ndarray:
    return images.indices[[not annotation.is_empty for _, annotation in entries_of(images)]]


def canvas_for(images: ImageSet, longest_side: int, enlarge: bool) -> Geometry:
    """The least canvas that holds every image, with sides that every stride divides."""
    sizes = np.array([file.size for file, _ in entries_of(images)])
    longest_side = longest_side if enlarge else min(longest_side, sizes.max())
    width, height = (sizes / sizes.max(1, keepdims=True)).max(0) * longest_side
    return Geometry(3, whole_strides(height), whole_strides(width))


def whole_strides(length: float) -> int:
    """At least two, since a norm over a single pixel of a single image has no variance."""
    return _COARSEST_STRIDE * max(2, math.ceil(round(length) / _COARSEST_STRIDE))


def fitted_size(size: tuple[int, int], canvas: Geometry, zoom: float = 1) -> tuple[int, int]:
    """An image's (width, height) once it is scaled to just fit the canvas, times ``zoom``."""
    scale = zoom * min(canvas.width / size[0], canvas.height / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
