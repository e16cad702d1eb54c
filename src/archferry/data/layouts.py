"""The files that torchvision downloads for MNIST, USPS, SVHN and CIFAR."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from archferry.core.pickles import load_plain_pickle
from archferry.data.arrays import from_arrays
from archferry.data.image_set import ImageSet


@dataclass(frozen=True)
class Layout:
    folders: tuple[str, ...]
    """Where the files may lie, relative to the folder that the user names."""
    train: str
    test: str
    read: Callable[[Path], ImageSet]

    def find(self, root: Path) -> dict[str, Path]:
        """Each split's file, or nothing if ``root`` does not have this layout."""
        for folder in self.folders:
            found = {
                split: path
                for split, name in (("train", self.train), ("test", self.test))
                for path in (root / folder / f"{name}.gz", root / folder / name)
                if path.is_file()
            }
            if "train" in found:
                return found
        return {}


def _read_idx(path: Path) -> np.ndarray:
    content = path.read_bytes()
    content = gzip.decompress(content) if path.suffix == ".gz" else content
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _read_mnist(path: Path) -> ImageSet:
    labels = path.with_name(path.name.replace("images-idx3", "labels-idx1"))
    return from_arrays(path.name, _read_idx(path), _read_idx(labels))


def _read_usps(path: Path) -> ImageSet:
    from sklearn.datasets import load_svmlight_file

    # Pixels run from -1 to 1, and labels from 1.
    pixels, labels = load_svmlight_file(path, n_features=256, zero_based=False)
    return from_arrays(path.name, (pixels.toarray().reshape(-1, 16, 16) + 1) / 2, labels - 1)


def _read_svhn(path: Path) -> ImageSet:
    from scipy.io import loadmat

    # Images lie along the last axis, and the digit 0 has label 10.
    content = loadmat(path)
    return from_arrays(path.name, content["X"].transpose(3, 0, 1, 2), content["y"] % 10)


def _read_cifar(path: Path, meta: str, prefix: str) -> ImageSet:
    paths = sorted(path.parent.glob("data_batch_?")) if path.name == "data_batch_1" else [path]
    batches = [load_plain_pickle(part) for part in paths]
    images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([batch[f"{prefix}labels"] for batch in batches])
    classes = load_plain_pickle(path.with_name(meta))[f"{prefix}label_names"]
    return from_arrays(path.name.removesuffix("_1"), images, labels, classes)


LAYOUTS = {
    "mnist": Layout(
        ("", "raw", "MNIST/raw"), "train-images-idx3-ubyte", "t10k-images-idx3-ubyte", _read_mnist
    ),
    "usps": Layout(("",), "usps.bz2", "usps.t.bz2", _read_usps),
    "svhn": Layout(("",), "train_32x32.mat", "test_32x32.mat", _read_svhn),
    "cifar10": Layout(
        ("", "cifar-10-batches-py"),
        "data_batch_1",
        "test_batch",
        lambda path: _read_cifar(path, "batches.meta", ""),
    ),
    "cifar100": Layout(
        ("", "cifar-100-python"), "train", "test", lambda path: _read_cifar(path, "meta", "fine_")
    ),
}
