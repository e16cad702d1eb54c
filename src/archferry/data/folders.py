"""Folders of image files: one folder per class, with or without split folders above them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from archferry.core.errors import InputError
from archferry.data.image_set import ImageSet
from archferry.data.stores import FileStore, ScannedFile, scan_files

logger = logging.getLogger(__name__)

# HEIC is listed so that a phone's photographs are named as unreadable, not passed over.
_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm"}
    | {".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
_RESULT_FILES = (("run.json", "config.yaml"), ("model.json", "model.onnx"))
_SPLIT_OF = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SPLIT_IN_A_NAME = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_OF)})(set|data|images)?(?![a-z])", re.I)

_Listing = dict[str | None, list[Path]]
"""A split's files by class. Unlabelled files are under None."""


def read_folders(root: Path) -> dict[str, ImageSet]:
    listings = {name: _list(folder) for name, folder in _split_folders(root).items()}
    if not any(listings["train"].values()):
        raise InputError(
            f"{root} holds no images to train on. Put them in one folder per class; "
            "docs/training.md lists the other layouts."
        )
    is_labelled = None not in listings["train"]
    for name in [name for name in listings if name != "train"]:
        paths = [path for paths in listings[name].values() for path in paths]
        if not paths or (is_labelled and None in listings[name]):
            logger.info("Leaving out the %s folder of %s: it has no labelled images.", name, root)
            del listings[name]
        elif not is_labelled:
            listings[name] = {None: paths}
    everything = [
        path for listing in listings.values() for paths in listing.values() for path in paths
    ]
    scanned = {file.path: file for file in scan_files(everything)}
    return {name: _image_set(listing, scanned, root) for name, listing in listings.items()}


def split_named(name: str) -> str | None:
    """The standard name of the split that ``name`` stands for, if any."""
    return _SPLIT_OF.get(name.lower())


def by_split(entries: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """The entries whose name is a split's, under that split's standard name."""
    found: dict[str, Path] = {}
    for name, path in entries:
        split = split_named(name)
        if split in found:
            raise InputError(f"{found[split]} and {path} are both the {split} split. Keep one.")
        if split:
            found[split] = path
    return found


def image_files(folder: Path) -> list[Path]:
    """Every image file at any depth."""
    files, subfolders = _contents(folder)
    here = folder.resolve() if subfolders else folder
    for subfolder in subfolders:
        if not here.is_relative_to(subfolder.resolve()):  # A link to a parent would never end.
            files += image_files(subfolder)
    return files


def wrapped_in(root: Path) -> Path | None:
    """The only folder inside ``root``, if that is no more than an unpacked archive's wrapper."""
    files, subfolders = _contents(root) if root.is_dir() else ([], [])
    return subfolders[0] if len(subfolders) == 1 and not files else None


def _contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The image files and the folders directly inside ``folder``."""
    files, subfolders = [], []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        path = folder / entry.name
        if entry.is_dir():
            subfolders += [] if _holds_only_results(path) else [path]
        elif path.suffix.lower() in _SUFFIXES:
            files.append(path)
    return files, subfolders


def _holds_only_results(folder: Path) -> bool:
    """An `--out` inside the images must not become one of their classes."""
    if any(all((folder / name).exists() for name in names) for names in _RESULT_FILES):
        return True
    found = False
    with os.scandir(folder) as entries:
        for entry in entries:
            path = Path(entry.path)
            if entry.is_dir(follow_symlinks=False) and _holds_only_results(path):
                found = True
            elif entry.is_dir() or path.suffix.lower() in _SUFFIXES:
                return False
    return found


def _split_folders(root: Path) -> dict[str, Path]:
    _, subfolders = _contents(root)
    if splits := _loosely_named_splits(subfolders):
        return splits
    splits = by_split((f.name, _unwrapped(f)) for f in subfolders if split_named(f.name))
    # Beside other folders, one named "train" that holds no folders is a class, as in bus/car/train.
    if "train" in splits and (len(splits) == len(subfolders) or _contents(splits["train"])[1]):
        return splits
    if inner := wrapped_in(root):
        return _split_folders(inner)
    if splits and len(splits) == len(subfolders):
        raise InputError(f"{root} has split folders but none named train. Add or rename one.")
    return {"train": root}


def _loosely_named_splits(folders: list[Path]) -> dict[str, Path]:
    """Such as seg_train and TestSet. Classes such as bullet_train hold no classes of their own."""
    named = {
        folder: _SPLIT_OF[match[1].lower()]
        for folder in folders
        if (match := _SPLIT_IN_A_NAME.search(folder.name))
    }
    splits = {split: _unwrapped(folder) for folder, split in named.items()}
    if "train" not in splits or not 1 < len(splits) == len(named):
        return {}
    if len(named) == len(folders):
        return splits

    def classes_of(folder: Path) -> set[str]:
        return {inner.name for inner in _contents(_unwrapped(folder))[1]}

    classes = classes_of(splits["train"])
    alike = {folder for folder in folders if classes & classes_of(folder)}
    return splits if len(alike) > 1 and alike <= named.keys() else {}


def _unwrapped(folder: Path) -> Path:
    """Unpacking train.zip into a folder of its own makes train/train."""
    inner = wrapped_in(folder)
    return inner if inner and inner.name == folder.name and _contents(inner)[1] else folder


def _list(folder: Path) -> _Listing:
    files, subfolders = _contents(folder)
    listing: _Listing = {}
    for subfolder in subfolders:
        # macOS spells accents apart from their letters, and other systems do not.
        name = unicodedata.normalize("NFC", os.fsencode(subfolder.name).decode(errors="replace"))
        listing.setdefault(name, []).extend(image_files(subfolder))
    inside = [path for paths in listing.values() for path in paths]
    if not inside or list(listing) == ["images"]:
        return {None: files + inside}
    if files:
        logger.info("Leaving out %d image(s) in %s that are in no class.", len(files), folder)
    return listing


def _image_set(listing: _Listing, scanned: dict[Path, ScannedFile], root: Path) -> ImageSet:
    store = FileStore((scanned[path] for paths in listing.values() for path in paths), root)
    if None in listing:
        return ImageSet.whole(store)
    classes = sorted(map(str, listing))
    label_of = {path: label for label, name in enumerate(classes) for path in listing[name]}
    return ImageSet.whole(store, np.array([label_of[path] for path in store.paths]), classes)
