"""Where the masks of a segmentation set lie, and which image each belongs to."""

import logging
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from archferry.data.annotated import refuse
from archferry.data.folders import by_split, image_files, split_named

logger = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "segmentationclass")
_MASK_FOLDER_ENDINGS = ("annot", "_masks", "_labels")
_MASK_ENDING = "_mask"
_CITYSCAPES_IMAGES, _CITYSCAPES_MASKS = "leftImg8bit", "gtFine"
_CITYSCAPES_ENDINGS = "_leftImg8bit", "_gtFine_labelIds"


class Folders(NamedTuple):
    images: Path
    masks: Path


def find_masks(root: Path) -> dict[str, Folders]:
    """Each split's folders, if ``root`` has any masks."""
    if not root.is_dir():
        return {}
    if is_cityscapes(root):
        tops = (_cityscapes_folder(root, name) for name in (_CITYSCAPES_IMAGES, _CITYSCAPES_MASKS))
        # Its test masks are published blank.
        return {split: own for split, own in _split_below(*tops).items() if split != "test"}
    inside = {folder.name.lower(): folder for folder in sorted(root.iterdir()) if folder.is_dir()}

    def holding_images(*names: str) -> Path | None:
        return next((inside[n] for n in names if n in inside and image_files(inside[n])), None)

    images = next((inside[name] for name in _IMAGE_FOLDERS if name in inside), None)
    if images and (masks := holding_images(*_MASK_FOLDERS)):
        return _split_below(images, masks)
    splits = {}
    for name, folder in inside.items():
        word = name.removesuffix("_images")
        if split := split_named(word):
            if masks := holding_images(*(word + ending for ending in _MASK_FOLDER_ENDINGS)):
                splits[split] = Folders(folder, masks)
            elif any(folder.glob(f"*{_MASK_ENDING}.png")):
                splits[split] = Folders(folder, folder)
            elif inner := find_masks(folder):
                splits[split] = inner["train"]
    return splits if "train" in splits else {}


def is_cityscapes(root: Path) -> bool:
    return _cityscapes_folder(root, _CITYSCAPES_IMAGES).is_dir()


def _cityscapes_folder(root: Path, name: str) -> Path:
    """Its two archives are often unpacked into a folder each."""
    apart = [] if (root / name).is_dir() else sorted(root.glob(f"[!._]*/{name}/train"))
    return apart[0].parent if apart else root / name


def _split_below(images: Path, masks: Path) -> dict[str, Folders]:
    named = by_split((folder.name, folder) for folder in sorted(images.iterdir()))
    if "train" not in named:
        return {"train": Folders(images, masks)}
    splits = {split: Folders(folder, masks / folder.name) for split, folder in named.items()}
    return {split: own for split, own in splits.items() if split != "test" or own.masks.is_dir()}


def pair_masks(root: Path) -> dict[str, dict[Path, Path]]:
    """For each split, each image's mask."""
    problems: list[str] = []
    splits, in_cityscapes = find_masks(root), is_cityscapes(root)
    paired = {split: _pair(own, in_cityscapes, problems) for split, own in splits.items()}
    refuse(problems, "Each image needs a mask of the same name:")
    for folder in sorted(root.iterdir()):
        if split_named(folder.name.removesuffix("_images")) not in (None, *splits):
            logger.warning("Leaving out %s: no masks were found for it.", folder)
    return paired


def _pair(folders: Folders, in_cityscapes: bool, problems: list[str]) -> dict[Path, Path]:
    """What has no partner goes into ``problems``."""
    images, masks = folders
    image_ending, mask_ending = _CITYSCAPES_ENDINGS if in_cityscapes else ("", _MASK_ENDING)
    image_paths, mask_paths = (image_files(each) if each.is_dir() else [] for each in folders)
    # Cityscapes keeps colour and instance masks in the same folder, and Roboflow the images.
    if in_cityscapes or images == masks:
        mask_paths = [path for path in mask_paths if path.stem.endswith(mask_ending)]
        image_paths = sorted(set(image_paths) - set(mask_paths))

    def by_name(
        folder: Path, paths: list[Path], ending: str, kept: Container[str]
    ) -> dict[str, Path]:
        named: dict[str, Path] = {}
        for path in paths:
            key = str(path.relative_to(folder).with_suffix(""))
            key = key if key in kept else key.removesuffix(ending)
            if named.setdefault(key, path) != path:
                problems.append(f"{path} and {named[key]} have the same name")
        return named

    found = by_name(images, image_paths, image_ending, ())
    # An image's own name may have the ending, as in with_mask.jpg.
    labelled = by_name(masks, mask_paths, mask_ending, found)
    problems += [f"{images} holds no images"] * (not found)
    problems += [f"{found[key]} has no mask in {masks}" for key in found if key not in labelled]
    problems += [f"{labelled[k]} has no image in {images}" for k in labelled if k not in found]
    return {path: labelled[key] for key, path in found.items() if key in labelled}
