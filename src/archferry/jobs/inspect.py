"""`archferry inspect`: what an architecture costs at a given size."""

from dataclasses import asdict
from typing import Any

from archferry.core.settings import Settings
from archferry.jobs.architecture_file import resolve_architecture
from archferry.jobs.training_run import NameOrPath
from archferry.spaces.architecture import Scale
from archferry.trainers.recipes import Cells, Channels, Count, Side

_USUAL_IMAGES = {"quick": (32, 10), "cifar": (32, 10), "imagenet": (224, 1000)}
"""(side, classes)."""
_AXES = ("channels", "height", "width")


class InspectSettings(Settings):
    """What is left as None comes from the trained run, if it is one, or else from the scale."""

    architecture: NameOrPath
    scale: Scale | None = None
    cells: Cells | None = None
    channels: Channels | None = None
    image_size: Side | None = None
    classes: Count | None = None


def inspect(architecture: Any, **settings: Any) -> dict[str, Any]:
    """What `archferry inspect --json` prints. The settings are those of `InspectSettings`."""
    return run_inspect(InspectSettings.create(architecture=architecture, **settings))


def run_inspect(settings: InspectSettings) -> dict[str, Any]:
    """``params`` and ``macs`` include the head. Nothing counts an auxiliary head."""
    architecture, details = resolve_architecture(settings.architecture)
    trained = details if "size" in details and settings.scale is None else {}
    published_scale = "imagenet" if architecture.space == "residual" else "cifar"
    usual = trained.get("size", {"scale": settings.scale or published_scale})
    size = architecture.size(
        usual["scale"],
        settings.cells or usual.get("cells"),
        settings.channels or usual.get("channels"),
    )
    side, classes = _USUAL_IMAGES[size.scale]
    shape = [3, side, side]
    if trained:
        shape = [trained["input"][axis] for axis in _AXES]
        classes = len(trained["classes"])
    if settings.image_size:
        shape[1:] = [settings.image_size] * 2
    classes = settings.classes or classes

    import torch

    from archferry.networks.cost import count_macs, count_parameters
    from archferry.trainers.blueprint import Blueprint

    asked = {"size": asdict(size), "input": dict(zip(_AXES, shape, strict=True))}
    blueprint = Blueprint.read(architecture, {**trained, **asked, "classes": [""] * classes})
    # Shapes are enough, at any size, unless boxes are to be chosen.
    with torch.device("cpu" if blueprint.kind == "detection" else "meta"):
        network = blueprint.deployed()
    return {
        "space": architecture.space,
        "arch": architecture.text,
        "kind": blueprint.kind,
        "scale": size.scale,
        "cells": size.cells,
        "channels": size.channels,
        "input_shape": shape,
        "classes": classes,
        "backbone_params": count_parameters(network.backbone),
        "params": count_parameters(network),
        "macs": count_macs(network, *shape),
    }
