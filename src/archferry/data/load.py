"""Turns what the user typed into a data set."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from archferry.core.errors import InputError
from archferry.data.arrays import read_npz
from archferry.data.digits import blend, digits, digits_m
from archferry.data.folders import by_split, image_files, read_folders
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.layouts import LAYOUTS
from archferry.data.stores import open_image, scan_files

BUILT_IN = {"digits": digits, "digits-m": digits_m}

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
    *(OSError, EOFError, ValueError, KeyError, IndexError, TypeError),
)
_PHOTOGRAPH_SIDE = 512


def load_images(name: str | Path) -> ImageData:
    """Read a built-in set, a path, ``LAYOUT:PATH`` or ``mnist-m:DIGITS+PHOTOGRAPHS``."""
    name = str(name)
    if name in BUILT_IN:
        return BUILT_IN[name]()
    prefix, colon, rest = name.partition(":")
    if colon and prefix == "mnist-m":
        return _mnist_m(name, rest)
    if colon and prefix in LAYOUTS:
        files = LAYOUTS[prefix].find(Path(rest).expanduser())
        if not files:
            raise InputError(f"{rest} has no {LAYOUTS[prefix].train}. Check the path.")
        return _read_files(name, files, LAYOUTS[prefix].read)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return _read_folder(name, path)
    if not path.is_file():
        raise InputError(
            f"There are no images at {name!r}. Give a folder, an .npz file, or one of the "
            f"built-in sets: {', '.join(BUILT_IN)}."
        )
    if path.suffix.lower() != ".npz":
        raise InputError(f"{name} is not a folder or an .npz file. If it is an archive, unpack it.")
    return _read_files(name, {"train": path}, read_npz)


def _read_folder(name: str, root: Path) -> ImageData:
    found = {key: files for key, layout in LAYOUTS.items() if (files := layout.find(root))}
    if len(found) > 1:
        choices = " or ".join(f"{key}:{name}" for key in found)
        raise InputError(f"{name} holds several data sets. Choose one with {choices}.")
    for key, files in found.items():
        return _read_files(name, files, LAYOUTS[key].read)
    archives = [path for path in sorted(root.glob("*.npz")) if not path.name.startswith(".")]
    files = by_split((re.split(r"[-_]", path.stem)[-1], path) for path in archives)
    if "train" in files:
        return _read_files(name, files, read_npz)
    return ImageData.from_splits(name, read_folders(root))


def _read_files(
    name: str, files: Mapping[str, Path], read: Callable[[Path], ImageSet]
) -> ImageData:
    splits = {}
    for split, path in files.items():
        try:
            splits[split] = read(path)
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"Cannot read {path} ({error}). Save or fetch it again.") from None
    if len({images.labels is None for images in splits.values()}) > 1:
        raise InputError(f"Only some splits of {name} have labels. Label or remove the others.")
    return ImageData.from_splits(name, splits)


def _mnist_m(name: str, parts: str) -> ImageData:
    digits_name, _, folder_name = parts.rpartition("+")
    folder = Path(folder_name).expanduser()
    if not digits_name or not folder.is_dir():
        raise InputError(f"Cannot read {name!r}. Write mnist-m:DIGITS+FOLDER_OF_PHOTOGRAPHS.")
    data = load_images(digits_name)
    side = max(data.geometry.height, data.geometry.width)
    scanned = sorted(scan_files(image_files(folder)), key=lambda file: file.digest)
    photographs = [
        np.asarray(open_image(file.path, max(side, _PHOTOGRAPH_SIDE))[0].convert("RGB"))
        for file in scanned
        if min(file.size) >= side
    ]
    if not photographs:
        raise InputError(f"{folder} has no photograph of {side} pixels a side or more. Add some.")
    return blend(name, data, photographs)
