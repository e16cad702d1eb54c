"""Semantic segmentation data: Cityscapes, or a folder of images beside a folder of masks."""

import csv
import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from archferry.core.errors import InputError
from archferry.data.annotated import SWAPPED_SIDES, AnnotatedStore, refuse
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.mask_layouts import is_cityscapes, pair_masks
from archferry.data.stores import MAX_PIXELS, in_threads, scan_files

IGNORED = -1

_CLASSES_FILE, _ROBOFLOW_CLASSES = "classes.txt", "train/_classes.csv"
_WIDEST_GAP = 20
"""Between the numbers of unnamed classes. A label beyond it is a stray value or a grey level."""


@dataclass(frozen=True)
class Mask:
    path: Path
    label_of: np.ndarray
    """The class of each value in the file, or `IGNORED`."""
    digest: bytes
    is_empty: bool

    def read(self) -> np.ndarray:
        return self.label_of[_read_values(self.path)]


@dataclass(frozen=True)
class _Scanned:
    path: Path
    size: tuple[int, int]
    values: list[int]
    digest: bytes


def read_masks(name: str, root: Path, ignore_label: int | None) -> ImageData:
    paired, in_cityscapes = pair_masks(root), is_cityscapes(root)
    files = {split: scan_files(list(pairs)) for split, pairs in paired.items()}
    masks = {split: _scan_masks(list(pairs.values())) for split, pairs in paired.items()}
    every_mask = list(itertools.chain(*masks.values()))
    refuse(
        [
            f"{mask.path} is {mask.size[0]}x{mask.size[1]}, and its image "
            f"{file.size[0]}x{file.size[1]} when upright"
            for file, mask in zip(itertools.chain(*files.values()), every_mask, strict=True)
            if mask.size != file.size
        ],
        f"Give each mask the size of its image. {SWAPPED_SIDES}:",
    )
    named = _cityscapes_names() if in_cityscapes else _names(root, masks["train"], ignore_label)
    classes = [class_name for class_name in named.values() if class_name is not None]
    refuse(
        [
            f"{mask.path} has the label {', '.join(map(str, outside))}"
            for mask in every_mask
            if (outside := [value for value in mask.values if value not in named])
        ],
        f"These labels are outside the {len(classes)} classes. Correct them"
        + (":" if in_cityscapes else f", set ignore_label, or name all in {root / _CLASSES_FILE}:"),
    )
    label_of = np.full(max(named) + 1, IGNORED, dtype=np.int32)
    label_of[[value for value in named if named[value] is not None]] = np.arange(len(classes))

    def image_set(split: str) -> ImageSet:
        annotations = [
            Mask(mask.path, label_of, mask.digest, bool((label_of[mask.values] == IGNORED).all()))
            for mask in masks[split]
        ]
        store = AnnotatedStore(zip(files[split], annotations, strict=True), root)
        return ImageSet.whole(store, None, classes)

    if len(classes) < 2:
        raise InputError(
            f"The masks of {name} have {len(classes)} class(es), and two or more are needed. "
            "Give the background a label too, or set ignore_label=null."
        )
    return ImageData(name, **{split: image_set(split) for split in paired})


def _read_values(path: Path) -> np.ndarray:
    """A palette's indices are the labels, whatever colours they show."""
    with Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")
        if image.format == "JPEG":
            raise ValueError("JPEG blurs labels into each other")
        values = np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        colours = values[..., : 1 if values.shape[2] == 2 else 3]
        if (colours != colours[..., :1]).any():
            raise ValueError("it holds colours, not class numbers")
        values = values[..., 0]
    labels = values.astype(np.uint16)
    if (labels != values).any():
        raise ValueError("its values are not whole numbers from 0 to 65,535")
    return labels


def _scan_masks(paths: list[Path]) -> list[_Scanned]:
    def scan(path: Path) -> _Scanned | str:
        try:
            values = _read_values(path)
        except Exception as error:  # Pillow's decoders raise many types for a damaged file.
            return f"{path}: {error}"
        present = np.flatnonzero(np.bincount(values.ravel())).tolist()
        size = values.shape[1], values.shape[0]
        return _Scanned(path, size, present, hashlib.sha256(values.tobytes()).digest())

    results = in_threads(scan, paths)
    problems = [result for result in results if isinstance(result, str)]
    refuse(problems, "Save each mask as a grey or palette PNG of class numbers:")
    return [result for result in results if isinstance(result, _Scanned)]


def _cityscapes_names() -> Mapping[int, str | None]:
    """The 19 classes of its benchmark, which ignores the other ids."""
    from torchvision.datasets import Cityscapes

    return {c.id: None if c.ignore_in_eval else c.name for c in Cityscapes.classes if c.id >= 0}


def _names(root: Path, train: list[_Scanned], ignore_label: int | None) -> Mapping[int, str | None]:
    """The class of each value that a mask may hold. An ignored one has None."""
    ignored = {} if ignore_label is None else {ignore_label: None}
    present = sorted({value for mask in train for value in mask.values})
    listed = _listed_names(root)
    if present == [0, 255] and (listed is None or len(listed) == 2):  # Black and white.
        return dict(zip(present, listed or ["0", "255"], strict=True))
    if listed is None:
        top = -1
        for value in present:
            top = value if value != ignore_label and value - top <= _WIDEST_GAP + 1 else top
        listed = [str(value) for value in range(top + 1)]
    return dict(enumerate(listed)) | ignored


def _listed_names(root: Path) -> list[str] | None:
    def lines(name: str) -> list[str]:
        text = (root / name).read_text(encoding="utf-8-sig", errors="replace")
        return [line.strip() for line in text.splitlines() if line.strip()]

    if (root / _CLASSES_FILE).is_file():
        return lines(_CLASSES_FILE)
    if (root / _ROBOFLOW_CLASSES).is_file():
        # A header, and then the values from 0 with their names.
        return [row[-1].strip() for row in csv.reader(lines(_ROBOFLOW_CLASSES)[1:])]
    return None
