"""Repeatable splits and samples of an image set."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from archferry.core.errors import InputError
from archferry.data.image_set import ImageData, ImageSet

# Not the run's seed: every run on a data set must hold out the same images, or one run's test
# images would be another's training images.
_HOLD_OUT_SEED = 0

_SCHEMA = pa.schema([("split", pa.string()), ("image", pa.string()), ("class", pa.string())])


def draw(images: ImageSet, count: int, seed: int, stratified: bool) -> tuple[ImageSet, ImageSet]:
    """``count`` random images, and the rest. A stratified draw keeps the classes' shares."""
    # RandomState's stream is frozen, so a split outlives a numpy upgrade. Ranking the whole store
    # keeps an image's rank whatever was drawn before it.
    ranks = np.random.RandomState(seed).permutation(len(images.store))[images.indices]
    order = np.argsort(ranks)
    if stratified and images.labels is not None:
        labels = images.labels[order]
        sizes = np.bincount(labels)
        place = np.empty(len(labels))
        place[np.argsort(labels, kind="stable")] = np.concatenate(
            [(np.arange(size) + 0.5) / size for size in sizes if size]
        )
        order = order[np.argsort(place, kind="stable")]
    return images.take(np.sort(order[:count])), images.take(np.sort(order[count:]))


def hold_out(
    data: ImageData, valid_fraction: float, test_fraction: float, stratified: bool = True
) -> ImageData:
    """Make the missing splits from shares of the training images. A share of 0 makes none."""
    total = len(data.train)
    for name, fraction in (("test", test_fraction), ("valid", valid_fraction)):
        if getattr(data, name) is None and fraction > 0:
            count = max(1, round(total * fraction))
            held, train = draw(data.train, count, _HOLD_OUT_SEED, stratified)
            data = replace(data, train=train, **{name: held})  # type: ignore[arg-type]
            require_images(data.name, train, 2)
    return data


def require_images(name: str, images: ImageSet, least: int) -> None:
    if len(images) < least:
        raise InputError(
            f"{name} leaves {len(images)} training image(s), and at least {least} are needed. "
            "Add images."
        )


def split_table(splits: Mapping[str, ImageSet]) -> pa.Table:
    """One row per image, saying which split it is in."""
    columns: dict[str, list[str | None]] = {name: [] for name in _SCHEMA.names}
    for name, images in splits.items():
        columns["split"] += [name] * len(images)
        columns["image"] += [images.store.name(index) for index in images.indices]
        if images.labels is None:
            columns["class"] += [None] * len(images)
        else:
            columns["class"] += [images.classes[label] for label in images.labels]
    return pa.table(columns, _SCHEMA)
