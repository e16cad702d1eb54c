"""Reads, splits and sizes the data of a recipe's kind of task."""

from dataclasses import replace

from archferry.data.annotated import canvas_for, hold_out_annotated
from archferry.data.coco import read_coco
from archferry.data.image_set import ImageData
from archferry.data.kinds import Kind, annotated_paths
from archferry.data.load import load_images
from archferry.data.masks import read_masks
from archferry.data.splits import hold_out
from archferry.data.stores import Geometry
from archferry.trainers.recipes import Recipe

_CENTRE_CROP = 224 / 256


def load_labelled(
    name: str, kind: Kind = "classification", ignore_label: int | None = None
) -> ImageData:
    if kind == "detection":
        return read_coco(name, annotated_paths(name)[kind])
    if kind == "segmentation":
        return read_masks(name, annotated_paths(name)[kind], ignore_label)
    return load_images(name)


def with_splits(data: ImageData, recipe: Recipe) -> ImageData:
    if recipe.kind != "classification":
        return hold_out_annotated(data, recipe.valid_fraction, recipe.test_fraction)
    data.require_classes()
    return hold_out(data, recipe.valid_fraction, recipe.test_fraction)


def input_geometry(data: ImageData, recipe: Recipe) -> Geometry:
    """How images are prepared for the trained network."""
    if recipe.kind != "classification":
        # Enlarging helps to find small objects, and adds nothing to a mask.
        return canvas_for(data.train, recipe.image_size, enlarge=recipe.kind == "detection")
    geometry = data.geometry.capped(recipe.image_size, square=recipe.resized_crop)
    return replace(geometry, border=(1 - _CENTRE_CROP) / 2) if recipe.resized_crop else geometry
