"""Object detection data in COCO's JSON format."""

import hashlib
import json
import logging
import mmap
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import numpy as np
import pydantic

from archferry.core.errors import InputError
from archferry.data.annotated import SWAPPED_SIDES, AnnotatedStore, refuse
from archferry.data.folders import by_split, split_named
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.stores import ScannedFile, scan_files

logger = logging.getLogger(__name__)

_BBOX = "COCO's bbox is [x, y, width, height] in pixels"
_OVERHANG = 1.1
"""How far a box that was drawn by hand may reach, in its image's sides."""


@dataclass(frozen=True)
class Boxes:
    """An image's objects, as its file gives them."""

    xywh: np.ndarray
    labels: np.ndarray
    is_crowd: np.ndarray

    @property
    def digest(self) -> bytes:
        rows = np.column_stack([self.xywh, self.labels, self.is_crowd])
        return hashlib.sha256(rows.tobytes()).digest()

    @property
    def is_empty(self) -> bool:
        return bool(self.is_crowd.all())


# Tools write the same id as 7, 7.0 or "7".
_Id = Annotated[int | str, pydantic.Field(union_mode="left_to_right")]
_record = pydantic.dataclasses.dataclass(
    slots=True, config=pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
)


@_record
class _Image:
    id: _Id
    file_name: str
    width: int | None = None
    height: int | None = None


@_record
class _Object:
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, float, float] | tuple[()]
    iscrowd: bool | None = None


@_record
class _Category:
    id: _Id
    # Two splits' files may spell an accent in different ways.
    name: Annotated[str, pydantic.AfterValidator(lambda name: unicodedata.normalize("NFC", name))]
    supercategory: Any = None


class _Document(pydantic.BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]

    def class_names(self) -> dict[_Id, str]:
        """In the order of the ids. A name that two categories share gets each one's id."""
        # Roboflow lists the parent of its classes as one more, often under the name of one of them.
        parents = [category.supercategory for category in self.categories]
        used = {found.category_id for found in self.annotations}
        ordered = [
            category
            for category in sorted(self.categories, key=lambda c: (isinstance(c.id, str), c.id))
            if category.id in used
            or category.supercategory != "none"
            or category.name not in parents
        ]
        uses = Counter(category.name for category in ordered)
        return {c.id: c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in ordered}


def find_coco(path: Path) -> list[Path]:
    """The annotation files that ``path`` is or holds."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" and path.is_file() else []
    inside = [f for f in sorted(path.iterdir()) if _holds_annotations(f) or split_named(f.name)]
    files = [file for folder in [path, *inside] for file in sorted(folder.glob("[!.]*.json"))]
    # COCO's own folder also has captions and key points.
    named = [file for file in files if re.search(r"^instances|\.coco\.json$", file.name)]
    return named or [file for file in files if _mentions_boxes(file)]


def _holds_annotations(folder: Path) -> bool:
    return folder.name.lower() == "annotations"


def _mentions_boxes(path: Path) -> bool:
    """Class folders may have JSON files of other kinds beside them."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return all(text.find(key) >= 0 for key in (b'"bbox"', b'"category_id"'))


def read_coco(name: str, path: Path) -> ImageData:
    files = find_coco(path)
    splits = {"train": files[0]}
    if len(files) > 1:
        splits = by_split((_split_word(file), file) for file in files)
    if "train" not in splits:
        raise InputError(
            f"None of {', '.join(map(str, files))} is named for training. Put `train` in the "
            "name of one, or give that file as the data."
        )
    for file in files:
        if file not in splits.values():
            logger.warning("Leaving out %s: its name has no train, val or test in it.", file)
    root = path if path.is_dir() else path.parent
    root = root.parent if _holds_annotations(root) else root
    documents = {split: _parse(file) for split, file in splits.items()}
    if "test" in documents and not documents["test"].annotations:
        logger.info("Leaving out %s: it has no annotations.", splits["test"])
        del documents["test"]
    classes = list(documents["train"].class_names().values())
    sets = {
        split: ImageSet.whole(_store(splits[split], document, classes, root), None, classes)
        for split, document in documents.items()
    }
    return ImageData(name, **sets)


def _split_word(file: Path) -> str:
    words = [*re.findall("[a-z]+", file.stem.lower()), file.parent.name]
    return next((word for word in words if split_named(word)), "")


def _parse(path: Path) -> _Document:
    try:
        # Outlines are most of a file, and of its memory.
        content = json.loads(path.read_bytes(), object_hook=_without_outline)
        document = _Document.model_validate(content)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in problem["loc"][:3]) or "its top level"
        raise InputError(
            f"{path} is not in COCO's format, at {place}: {problem['msg']}. It needs `images` "
            "(id, file_name), `annotations` (image_id, category_id, bbox as [x, y, width, "
            "height]) and `categories` (id, name)."
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Export it again.") from None
    if not document.images:
        raise InputError(f"{path} lists no images. Export it again, or remove it.")
    return document


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry


def _store(path: Path, document: _Document, classes: list[str], root: Path) -> AnnotatedStore:
    """Classes are matched by name, since each split's file may number them in its own way."""
    label_of = {key: classes.index(n) for key, n in document.class_names().items() if n in classes}
    problems = [
        f"{kind} id {key!r} is used {count} times"
        for kind, records in (("image", document.images), ("category", document.categories))
        for key, count in Counter(record.id for record in records).items()
        if count > 1
    ]
    objects: dict[_Id, list[_Object]] = {image.id: [] for image in document.images}
    for position, found in enumerate(document.annotations):
        if found.image_id not in objects:
            problems.append(f"annotations[{position}]: no image has the id {found.image_id!r}")
        elif found.category_id not in label_of:
            problems.append(
                f"annotations[{position}]: category {found.category_id!r} is not among the "
                "training file's categories"
            )
        elif found.bbox and all(found.bbox[2:]):  # Nothing could ever match an empty box.
            objects[found.image_id].append(found)
    folders = _image_folders(path, root)
    located = {image.id: _locate(image.file_name, folders) for image in document.images}
    problems += [
        f"{image.file_name} is missing from {', '.join(map(str, folders))}"
        for image in document.images
        if located[image.id] is None
    ]
    # Without their folders, the names of two images may be the same.
    first_names: dict[Path, str] = {}
    problems += [
        f"{image.file_name} and {first} can only be found as the same file, {file}"
        for image in document.images
        if (file := located[image.id])
        and (first := first_names.setdefault(file, image.file_name)) != image.file_name
    ]
    refuse(problems, f"Correct {path} or its images:")
    files = scan_files([file for file in located.values() if file])
    pairs = list(zip(document.images, files, strict=True))
    refuse(
        [
            f"{file.path} is {file.size[0]}x{file.size[1]} when upright, not "
            f"{image.width}x{image.height}"
            for image, file in pairs
            if image.width and image.height and (image.width, image.height) != file.size
        ],
        f"Boxes would be misplaced. Use the images that {path} was made from. {SWAPPED_SIDES}:",
    )
    entries = [(file, _boxes(objects[image.id], label_of)) for image, file in pairs]
    _check_units(path, entries)
    return AnnotatedStore(entries, root)


def _check_units(path: Path, entries: list[tuple[ScannedFile, Boxes]]) -> None:
    """Converters leave shares of the image, or two corners, where COCO has a corner and a size."""
    xywh = np.concatenate([boxes.xywh for _, boxes in entries])
    sizes = np.repeat([file.size for file, _ in entries], [len(b.xywh) for _, b in entries], axis=0)
    if len(xywh) and xywh.max() <= 1:
        raise InputError(f"No box of {path} is larger than a pixel. {_BBOX}: convert them.")
    if outside := (xywh[:, :2] + xywh[:, 2:] > _OVERHANG * sizes).any(1).sum():
        logger.warning(
            f"{outside:,} of the {len(xywh):,} boxes of {path} reach far beyond their image. "
            f"{_BBOX}."
        )


def _image_folders(path: Path, root: Path) -> list[Path]:
    """Where a file's images may lie, the most particular place first."""
    own = [path.stem.removeprefix("instances_"), _split_word(path)]
    places = [path.parent] if split_named(path.parent.name) else []
    places += [above / name for name in own if name for above in (root, root / "images")]
    places += [path.parent / "images", path.parent / "data", root / "images", root / "data", root]
    return [place for place in dict.fromkeys(places) if place.is_dir()]


def _locate(file_name: str, folders: list[Path]) -> Path | None:
    """A name may hold backslashes, the labelling machine's folders or its spelling of accents."""
    spellings = file_name, *(unicodedata.normalize(form, file_name) for form in ("NFC", "NFD"))
    written = [PureWindowsPath(spelling) for spelling in spellings]
    names = dict.fromkeys(
        [*(each.as_posix() for each in written), *(each.name for each in written)]
    )
    places = (folder / name for name in names for folder in folders)
    return next((place for place in places if place.is_file()), None)


def _boxes(objects: list[_Object], label_of: Mapping[_Id, int]) -> Boxes:
    xywh = np.array([found.bbox for found in objects], dtype=np.float64).reshape(-1, 4)
    # A box that was dragged up or to the left may have a negative size.
    return Boxes(
        np.hstack([xywh[:, :2] + xywh[:, 2:].clip(max=0), abs(xywh[:, 2:])]),
        np.array([label_of[found.category_id] for found in objects], dtype=np.int64),
        np.array([bool(found.iscrowd) for found in objects], dtype=bool),
    )
