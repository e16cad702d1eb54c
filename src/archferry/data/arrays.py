"""Images and labels given as arrays, in the forms in which people save them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from archferry.core.errors import InputError
from archferry.data.image_set import ImageSet
from archferry.data.stores import MAX_PIXELS, ArrayStore, plain_colours

MAX_NPZ_BYTES = 16 * 2**30
"""Unpacked. An .npz file is read whole, while folders stream."""


def read_npz(path: Path) -> ImageSet:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
            raise InputError(
                f"{path} unpacks to more than the limit of {MAX_NPZ_BYTES // 2**30} GiB. "
                "Save the images as files in class folders, which stream from disk."
            )
    with np.load(path, allow_pickle=False) as arrays:
        if "images" not in arrays:
            raise InputError(
                f"{path} holds {', '.join(arrays) or 'nothing'} but no `images`. "
                "Save it with numpy.savez(path, images=..., labels=...)."
            )
        classes = arrays["classes"].astype(str).tolist() if "classes" in arrays else None
        return from_arrays(path.name, arrays["images"], arrays.get("labels"), classes)


def from_arrays(
    origin: str,
    images: np.ndarray,
    labels: np.ndarray | None = None,
    classes: Sequence[str] | None = None,
) -> ImageSet:
    """Labels are whole numbers or names. With ``classes``, numbers index that list."""
    store = ArrayStore(_pixels(origin, images), origin)
    if labels is None:
        return ImageSet.whole(store)
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(
            f"{origin} has {len(images)} images but labels of shape {labels.shape}. "
            "Give one class per image."
        )
    labels = labels.ravel()
    if labels.dtype.kind in "biuf":
        if not np.isfinite(labels).all() or (labels != labels.astype(np.int64)).any():
            raise InputError(f"{origin} has labels that are not whole numbers. Use class numbers.")
        labels = labels.astype(np.int64)
    if classes is None or labels.dtype.kind != "i":
        names, labels = np.unique(labels, return_inverse=True)
        return ImageSet.whole(store, labels, names.astype(str).tolist())
    if labels.min() < 0 or labels.max() >= len(classes) or len(set(classes)) < len(classes):
        raise InputError(
            f"{origin} has labels from {labels.min()} to {labels.max()} and {len(set(classes))} "
            "different class names. Each label must index a name of its own in `classes`."
        )
    return ImageSet.whole(store, labels, classes)


def _pixels(origin: str, images: np.ndarray) -> np.ndarray:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[3] not in (1, 3, 4) and shape[1] in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or not images.size:
        raise InputError(
            f"{origin} has images of shape {shape}. "
            "Use (count, height, width, channels), with 1, 3 or 4 channels."
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise InputError(f"{origin} has images above {MAX_PIXELS:,} pixels. Shrink them.")
    if images.dtype != np.uint8:
        low, high = float(images.min()), float(images.max())
        white = 1 if high <= 1 else 65535 if images.dtype == np.uint16 and high > 255 else 255
        if not 0 <= low <= high <= white:
            raise InputError(
                f"{origin} has pixel values from {low:g} to {high:g}. "
                "Save them in 0..255 or 0..1, without normalising."
            )
        images = (images * np.float32(255 / white)).round().astype(np.uint8)
    if images.shape[3] == 4:
        images = np.stack([np.asarray(plain_colours(Image.fromarray(image))) for image in images])
    return images
