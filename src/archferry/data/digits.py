"""The built-in digit sets, and MNIST-M's blend of digits with photographs (Ganin et al., 2016)."""

from collections.abc import Sequence

import numpy as np

from archferry.data.arrays import from_arrays
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.splits import hold_out
from archferry.data.stores import Geometry

_BUILT_IN_GEOMETRY = Geometry(channels=1, height=16, width=16)
_HELD_OUT_SHARE = 0.15
_INK_LEVELS = 16


def digits() -> ImageData:
    """scikit-learn's 1,797 handwritten digits, enlarged from 8 to 16 pixels."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    enlarged = from_arrays("digits", bunch.images / _INK_LEVELS).read(_BUILT_IN_GEOMETRY)
    everything = ImageData("digits", from_arrays("digits", enlarged, bunch.target))
    return hold_out(everything, _HELD_OUT_SHARE, _HELD_OUT_SHARE)


def digits_m() -> ImageData:
    """The same digits in the same splits, over scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images

    return blend("digits-m", digits(), load_sample_images().images)


def blend(name: str, data: ImageData, photographs: Sequence[np.ndarray]) -> ImageData:
    """Replace each image by its absolute difference from a random patch of an RGB photograph."""
    geometry = Geometry(3, data.geometry.height, data.geometry.width)
    random = np.random.RandomState(0)

    def patch() -> np.ndarray:
        photograph = photographs[random.randint(len(photographs))]
        top = random.randint(photograph.shape[0] - geometry.height + 1)
        left = random.randint(photograph.shape[1] - geometry.width + 1)
        return photograph[top : top + geometry.height, left : left + geometry.width]

    def blended(split: str, images: ImageSet) -> ImageSet:
        ink, patches = images.read(geometry), np.stack([patch() for _ in range(len(images))])
        difference = np.maximum(ink, patches) - np.minimum(ink, patches)
        return from_arrays(split, difference, images.labels, images.classes)

    return ImageData(name, **{split: blended(split, images) for split, images in data.splits()})
