"""How a network is trained or searched, as settings that load without torch.

The field defaults are the `quick` recipe and the `small` preset. The other names list only where
they differ, and any value that the user gives wins over both.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from archferry.core.errors import InputError, unknown
from archferry.core.settings import Settings
from archferry.data.kinds import Kind, kinds_of
from archferry.spaces.architecture import Scale

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
MinorShare = Annotated[float, Field(ge=0, lt=0.5)]
Count = Annotated[int, Field(ge=1)]
Cells = Annotated[int, Field(ge=3, le=200)]
Channels = Annotated[int, Field(ge=2, le=1024)]
Side = Annotated[int, Field(ge=4, le=2048)]
Norm = Literal["batch", "sync-batch", "group"]

# CATCH's tables name the last two and give no constants. These are BiSeNet's power, and the drops
# of the usual 24-epoch COCO schedule: after epochs 16 and 22.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "polynomial": lambda progress: (1 - progress) ** 0.9,
    "step": lambda progress: 0.1 ** ((progress >= 16 / 24) + (progress >= 22 / 24)),
}


def _require_device(name: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"There is no device {name!r}. Choose cpu, cuda, cuda:N or mps.")
    return name


def refuse_numbered_gpu(*devices: str | None) -> None:
    """For work on Ray's workers, each of which sees only the GPU that Ray gives it."""
    for device in devices:
        if device and device.startswith("cuda:"):
            raise InputError(
                f"Workers each take a device, so {device!r} cannot be named. Use cpu or cuda; "
                "CUDA_VISIBLE_DEVICES chooses among GPUs."
            )


Device = Annotated[str, AfterValidator(_require_device)]


class Training(Settings):
    """What every trainer is told: SGD, its schedule, and how batches are made."""

    may_grow = ("epochs",)

    epochs: Count = 15
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    batch_size: Annotated[int, Field(ge=2)] = 64
    learning_rate: Positive = 0.1
    final_learning_rate: NonNegative = 0.0
    schedule: Literal["cosine", "linear", "polynomial", "step"] = "cosine"
    warmup_epochs: NonNegative = 1.0
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    nesterov: bool = True
    weight_decay: NonNegative = 5e-4
    gradient_clip: Positive | None = 5.0
    shift: MinorShare = 0.125
    flip: bool = False
    colour_jitter: Share = 0.0
    valid_fraction: MinorShare = 0.1
    test_fraction: MinorShare = 0.1
    device: Device | None = None
    tuned: bool = True
    resident_gb: NonNegative = 4.0

    def learning_rate_at(self, epochs_done: float) -> float:
        """A linear rise over ``warmup_epochs``, times a decay that spans the whole run."""
        left = _DECAYS[self.schedule](epochs_done / self.epochs)
        rate = self.final_learning_rate + (self.learning_rate - self.final_learning_rate) * left
        warmup = min(self.warmup_epochs, self.epochs / 2)
        return rate * epochs_done / warmup if epochs_done < warmup else rate


# The appendix's Tables 6 to 8. Most passes are limited to the share of one of its eight GPUs.
_CATCH = {"scale": "imagenet", "nesterov": False, "shift": 0, "flip": True, "test_fraction": 0}
_IMAGENET = _CATCH | {"warmup_epochs": 3, "image_size": 224, "resized_crop": True}
_COCO = _CATCH | {"batch_size": 16, "micro_batch_size": 2, "weight_decay": 1e-4, "warmup_epochs": 0}
_COCO |= {"image_size": 1024, "head_width": 256, "anchor_scale": 8, "regions": 512}
_CITYSCAPES = _CATCH | {"warmup_epochs": 5, "image_size": 2048, "crop_size": 1024, "zoom": 2}
_CITYSCAPES |= {"head_width": 128, "auxiliary_weight": 1}
_QUICK = {"epochs": 60, "batch_size": 4, "norm": "group", "image_size": 256, "weight_decay": 1e-4}
_QUICK |= {"shift": 0, "flip": True, "test_fraction": 0, "warmup_epochs": 5}

_CLASSIFICATION: dict[str, dict[str, Any]] = {
    "quick": {},
    "nb201": {"scale": "cifar", "epochs": 12, "batch_size": 256, "warmup_epochs": 0}
    | {"gradient_clip": None, "flip": True},
    "cifar": {"scale": "cifar", "epochs": 600, "batch_size": 96, "warmup_epochs": 0}
    | {"learning_rate": 0.025, "nesterov": False, "weight_decay": 3e-4}
    | {"drop_path": 0.2, "auxiliary_weight": 0.4, "flip": True, "cutout": 0.5},
    "imagenet": {"scale": "imagenet", "epochs": 250, "batch_size": 512, "warmup_epochs": 5}
    | {"learning_rate": 0.25, "schedule": "linear", "nesterov": False, "weight_decay": 3e-5}
    | {"label_smoothing": 0.1, "auxiliary_weight": 0.4, "image_size": 224, "resized_crop": True}
    | {"shift": 0, "flip": True, "colour_jitter": 0.4},
    "imagenet-partial": _IMAGENET
    | {"epochs": 40, "batch_size": 1024, "micro_batch_size": 128, "weight_decay": 1e-3},
    "imagenet-full": _IMAGENET
    | {"epochs": 240, "batch_size": 512, "micro_batch_size": 64, "weight_decay": 4e-5},
}
_RECIPES_OF: dict[Kind, dict[str, dict[str, Any]]] = {
    "classification": _CLASSIFICATION,
    "detection": {
        "quick-detection": _QUICK | {"learning_rate": 0.04},
        "coco-partial": _COCO | {"epochs": 9, "learning_rate": 0.18, "norm": "group"},
        "coco-full": _COCO | {"epochs": 24, "learning_rate": 0.02, "schedule": "step"},
    },
    "segmentation": {
        "quick-segmentation": _QUICK | {"learning_rate": 0.05, "auxiliary_weight": 1},
        "cityscapes-partial": _CITYSCAPES
        | {"epochs": 40, "batch_size": 32, "micro_batch_size": 4, "norm": "group"}
        | {"learning_rate": 0.02, "weight_decay": 5e-4},
        "cityscapes-full": _CITYSCAPES
        | {"epochs": 100, "batch_size": 16, "micro_batch_size": 8, "norm": "sync-batch"}
        | {"learning_rate": 0.025, "weight_decay": 1e-4, "schedule": "polynomial"},
    },
}
RECIPES = {name: values for named in _RECIPES_OF.values() for name, values in named.items()}

_OWN_SETTINGS: dict[Kind, set[str]] = {
    "classification": {"shift", "resized_crop", "cutout", "label_smoothing", "drop_path"}
    | {"auxiliary_weight"},
    "detection": {"head_width", "zoom", "anchor_scale", "regions"},
    "segmentation": {"head_width", "zoom", "crop_size", "ignore_label", "auxiliary_weight"},
}
"""Those that mean nothing to some other kind of task."""


def with_recipe_for(data: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` for the data of that name. `quick` stands for its kind's own quick recipe."""
    kinds = kinds_of(data)
    values = _with_quick_recipe(kinds[0], values)
    name, choices = str(values.get("recipe")), _RECIPES_OF[kinds[0]]
    for kind, named in _RECIPES_OF.items():
        if name in named and kind not in kinds:
            raise InputError(
                f"The {name} recipe is for {kind}, and {data!r} is not laid out for that. Check "
                "the path and the layouts in docs/detection-segmentation.md, or use a recipe for "
                f"{kinds[0]}: {', '.join(choices)}."
            )
    return values


def _with_quick_recipe(kind: Kind, values: Mapping[str, Any]) -> dict[str, Any]:
    is_open = kind != "classification" and values.get("recipe", "quick") == "quick"
    return {**values, "recipe": f"quick-{kind}"} if is_open else dict(values)


class Recipe(Training):
    """Training on labelled images. docs/training.md and detection-segmentation.md explain it."""

    recipe: str = "quick"
    scale: Scale = "quick"
    cells: Cells | None = None
    channels: Channels | None = None
    image_size: Side = 32
    resized_crop: bool = False
    cutout: Share = 0.0
    label_smoothing: Share = 0.0
    drop_path: Share = 0.0
    auxiliary_weight: NonNegative = 0.0
    norm: Norm = "batch"
    micro_batch_size: Count | None = None
    """The most images in one pass on one device. A larger share of the batch is accumulated."""
    workers: Count = 1
    head_width: Annotated[int, Field(ge=8, le=1024, multiple_of=4)] = 64
    zoom: Annotated[float, Field(ge=1, le=4)] = 1.0
    anchor_scale: Annotated[float, Field(ge=1, le=32)] = 4.0
    regions: Annotated[int, Field(ge=8, le=4096)] = 128
    crop_size: Side | None = None
    ignore_label: Annotated[int, Field(ge=0, lt=2**16)] | None = 255

    @model_validator(mode="before")
    @classmethod
    def _start_from_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _start_from(RECIPES, "recipe", cls._with_recipe(values))

    @classmethod
    def _with_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Settings that know their data choose the recipe by it."""
        return values

    @model_validator(mode="after")
    def _refuse_what_would_do_nothing(self) -> Self:
        foreign = set().union(*_OWN_SETTINGS.values()) - _OWN_SETTINGS[self.kind]
        for name in sorted(foreign):
            usual = RECIPES[self.recipe].get(name, Recipe.model_fields[name].default)
            if getattr(self, name) != usual:
                raise ValueError(f"{name} has no effect on {self.kind}. Leave it out.")
        if self.workers > 1:
            self.require_device_for_a_team()
        return self

    def require_device_for_a_team(self) -> None:
        refuse_numbered_gpu(self.device)
        if self.device == "mps":
            raise InputError("Ray Train's workers cannot use mps. Use --device cpu, or no workers.")

    @property
    def least_pass(self) -> int:
        """A classifier's maps may shrink to one pixel, where batch statistics need two images."""
        return 2 if self.kind == "classification" and self.norm != "group" else 1

    @property
    def kind(self) -> Kind:
        return next(kind for kind, named in _RECIPES_OF.items() if self.recipe in named)


def check_for_some_kind(values: Mapping[str, Any]) -> None:
    """Refuse settings that suit no data, before the data is known."""
    errors = []
    for kind in _RECIPES_OF:
        try:
            Recipe.create(**_with_quick_recipe(kind, values))
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]


_PAPER = (
    {"epochs": 200, "steps_per_epoch": None, "batch_size": 256, "cells": 8, "channels": 16}
    | {"source_size": 32, "target_size": 224, "shift": 0.125, "flip": True, "colour_jitter": 0.4}
    | {"learning_rate": 0.025, "final_learning_rate": 0.001, "warmup_epochs": 0}
    | {"architecture_learning_rate": 3e-4, "architecture_weight_decay": 1e-3}
    | {"evaluation_images": 10_000}
)
PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "full": _PAPER | {"settling_share": 0.1},
    "paper": _PAPER
    | {"weights_only_share": 0, "settling_share": 0}
    | {"max_parameter_free": None, "aligned_start": False}
    | {"valid_fraction": 0, "test_fraction": 0},
}


class SearchRecipe(Training):
    """An AdaptNAS search. docs/adaptnas.md explains each setting."""

    preset: str = "small"
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The weight of the source loss in Eqs. 16 and 17. 1 is AdaptNAS-S."""
    beta: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The source's share of all images. None takes every target image."""
    gamma_schedule: Literal["exponential", "cosine", "off"] = "exponential"
    labels: Literal["shared", "rot1", "rot4"] | None = None
    target_loss: Literal["both", "architecture"] = "both"
    relaxation: Literal["single-path", "mixture"] = "single-path"
    epochs: Count = 24
    steps_per_epoch: Count | None = 60
    batch_size: Annotated[int, Field(ge=2)] = 32
    shift: MinorShare = 0.0
    cells: Cells = 3
    channels: Channels = 8
    source_size: Side = 16
    target_size: Side = 16
    architecture_learning_rate: Positive = 0.03
    architecture_weight_decay: NonNegative = 1e-4
    first_temperature: Positive = 10.0
    last_temperature: Positive = 0.1
    discriminator_width: Count = 256
    discriminator_learning_rate: Positive = 0.01
    standardise: Literal["together", "apart"] = "together"
    aligned_start: bool = True
    weights_only_share: MinorShare = 0.1
    settling_share: Annotated[float, Field(ge=0, le=0.5)] = 0.5
    max_parameter_free: Annotated[int, Field(ge=0)] | None = 2
    evaluation_images: Annotated[int, Field(ge=2)] = 1000

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _start_from(PRESETS, "preset", values)

    @field_validator("gamma_schedule", mode="before")
    @classmethod
    def _read_false_as_off(cls, value: Any) -> Any:
        """YAML 1.1 readers, such as PyYAML, turn a bare `off` into false."""
        return "off" if value is False else value

    def reversal_strength(self, epochs_done: int) -> float:
        """Gamma, by Eq. 18 or Eq. 19."""
        progress = epochs_done / self.epochs
        if self.gamma_schedule == "exponential":
            return 2 / (1 + math.exp(-10 * progress)) - 1
        return (1 - math.cos(math.pi * progress)) / 2 if self.gamma_schedule == "cosine" else 0.0

    @property
    def searching_epochs(self) -> range:
        """The epochs, counted from 0, that move the architecture.

        Before them the weights warm up, or operations without any would win early. After them the
        weights settle on the most likely architecture, since the final accuracy and distance
        would otherwise be those of weights that must serve every draw.
        """
        first = math.floor(self.weights_only_share * self.epochs)
        return range(first, self.epochs - math.floor(self.settling_share * self.epochs))

    def temperature(self, epochs_done: int) -> float:
        progress = min(1, epochs_done / max(1, self.searching_epochs[-1]))
        return self.first_temperature + (self.last_temperature - self.first_temperature) * progress


def _start_from(
    named: Mapping[str, dict[str, Any]], kind: str, values: dict[str, Any]
) -> dict[str, Any]:
    if kind not in values:
        return values
    if str(values[kind]) not in named:
        raise unknown(kind, values[kind], named)
    return named[values[kind]] | values
