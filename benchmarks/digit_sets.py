"""What the digit benchmarks share: disjoint samples of the digit sets, and intervals over seeds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from archferry.core.files import replacing
from archferry.data.load import load_images


def save_sample(images: str, folder: Path, count: int, from_end: bool = False) -> Path:
    """Save ``count`` training images and all test images as a folder of .npz files.

    MNIST-M's image i is MNIST's digit i. So MNIST is taken from the end and MNIST-M from the
    start, and no handwritten digit is in both domains.
    """
    data = load_images(images)
    positions = np.arange(len(data.train))
    splits = {"train": data.train.take(positions[-count:] if from_end else positions[:count])}
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in (splits | ({"test": data.test} if data.test else {})).items():
        with replacing(folder / f"{name}.npz") as scratch, scratch.open("wb") as file:
            np.savez(file, images=split.read(data.geometry), labels=split.labels)
    return folder


def interval(values: Sequence[float], digits: int = 1) -> str:
    """The mean, with the half-width of its 95 % Student interval."""
    half_width = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{np.mean(values):.{digits}f} ± {half_width:.{digits}f}"
