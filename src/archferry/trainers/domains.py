"""Prepares a source and a target data set for AdaptNAS: labels, the target sample, and splits."""

from dataclasses import dataclass
from typing import Literal

from archferry.core.errors import InputError
from archferry.data.image_set import ImageData, ImageSet
from archferry.data.splits import draw, hold_out, require_images
from archferry.data.stores import Geometry
from archferry.trainers.recipes import SearchRecipe

Labels = Literal["shared", "rot1", "rot4"]

_LEAST_IMAGES = 4
_SHARED_STEM_RATIO = 2**0.5


@dataclass(frozen=True)
class Domain:
    weights: ImageSet
    """The half of the training images that the weight step sees."""
    architecture: ImageSet
    """The half that the architecture step sees."""
    valid: ImageSet | None
    geometry: Geometry

    @property
    def monitored(self) -> ImageSet:
        return self.architecture if self.valid is None else self.valid

    def splits(self, prefix: str) -> dict[str, ImageSet]:
        named = {"weights": self.weights, "architecture": self.architecture, "valid": self.valid}
        return {prefix + name: images for name, images in named.items() if images is not None}


def choose_labels(source: ImageData, target: ImageData, recipe: SearchRecipe) -> tuple[Labels, str]:
    """The task that both domains are trained on, and why."""
    only_source = sorted(set(source.classes) - set(target.classes))
    only_target = sorted(set(target.classes) - set(source.classes))
    if len(source.classes) < 2:
        obstacle = f"{source.name} has fewer than two classes"
    elif not target.classes:
        obstacle = f"{target.name} has no labels"
    elif only_source or only_target:
        obstacle = (
            f"the classes differ (only in {source.name}: {_some(only_source)}; "
            f"only in {target.name}: {_some(only_target)})"
        )
    else:
        obstacle = None
    if recipe.labels is None:
        return ("rot1", obstacle) if obstacle else ("shared", "the class names agree")
    if recipe.labels == "shared" and obstacle:
        lacks_only_target_labels = len(source.classes) >= 2 and not target.classes
        if not (lacks_only_target_labels and recipe.alpha == 1):
            other_remedy = ", or --alpha 1" if lacks_only_target_labels else ""
            raise InputError(
                f"Labels cannot be shared: {obstacle}. Use --labels rot1{other_remedy}."
            )
    return recipe.labels, "they were asked for"


def prepare_domains(
    source: ImageData, target: ImageData, recipe: SearchRecipe, labels: Labels
) -> tuple[Domain, Domain]:
    """Test images are set aside and never read. With alpha 1, target labels decide nothing."""
    sees_target_labels = recipe.alpha < 1
    if labels == "shared" and target.classes:
        splits = {name: images.relabelled(source.classes) for name, images in target.splits()}
        target = ImageData(target.name, **splits)
    source = hold_out(source, recipe.valid_fraction, recipe.test_fraction)
    target = hold_out(target, recipe.valid_fraction, recipe.test_fraction, sees_target_labels)
    sample = target.train
    if recipe.beta is not None:
        count = _target_count(len(source.train), target, recipe.beta)
        sample, _ = draw(target.train, count, recipe.seed, sees_target_labels)

    def domain(data: ImageData, images: ImageSet, stratified: bool, geometry: Geometry) -> Domain:
        require_images(data.name, images, _LEAST_IMAGES)
        architecture, weights = draw(images, len(images) // 2, recipe.seed, stratified)
        return Domain(weights, architecture, data.valid, geometry)

    source_geometry, target_geometry = _geometries(source, target, recipe)
    return (
        domain(source, source.train, True, source_geometry),
        domain(target, sample, sees_target_labels, target_geometry),
    )


def _target_count(source_count: int, target: ImageData, beta: float) -> int:
    count, available = round(source_count * (1 - beta) / beta), len(target.train)
    if not _LEAST_IMAGES <= count <= available:
        lowest = -(-1000 * source_count // (source_count + available)) / 1000
        highest = 1000 * source_count // (source_count + _LEAST_IMAGES) / 1000
        raise InputError(
            f"beta {beta} needs {count:,} target images beside {source_count:,} source images, and "
            f"{target.name} has {available:,} to train on. Choose beta from {lowest} to {highest}."
        )
    return count


def _geometries(source: ImageData, target: ImageData, recipe: SearchRecipe) -> list[Geometry]:
    """Squares, so that they can be rotated. Grey joins colour, and near sizes become one."""
    channels = max(source.geometry.channels, target.geometry.channels)
    sides = [
        source.geometry.capped(recipe.source_size, square=True).height,
        target.geometry.capped(recipe.target_size, square=True).height,
    ]
    if max(sides) < _SHARED_STEM_RATIO * min(sides):
        sides = [min(sides)] * 2
    return [Geometry(channels, side, side) for side in sides]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "") or "none"
