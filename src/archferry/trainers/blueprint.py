"""All that it takes to build a network again, as architecture.json keeps it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from archferry.data.kinds import Kind
from archferry.data.stores import Geometry
from archferry.networks.backbone import Backbone
from archferry.networks.classifier import Classifier
from archferry.networks.normalisation import fix_standardised_weights, use_group_norm
from archferry.networks.stem import StemmedBackbone
from archferry.spaces.architecture import Architecture, NetworkSize
from archferry.trainers.recipes import Norm, Recipe

_HEAD_SETTINGS = {
    "classification": set(),
    "detection": {"head_width", "anchor_scale", "regions"},
    "segmentation": {"head_width"},
}


@dataclass(frozen=True)
class Blueprint:
    architecture: Architecture
    size: NetworkSize
    input: Geometry
    classes: Sequence[str]
    kind: Kind = "classification"
    norm: Norm = "batch"
    head: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, architecture: Architecture, recipe: Recipe, input: Geometry, classes: Sequence[str]
    ) -> "Blueprint":
        size = architecture.size(recipe.scale, recipe.cells, recipe.channels)
        head = recipe.model_dump(include=_HEAD_SETTINGS[recipe.kind])
        return cls(architecture, size, input, classes, recipe.kind, recipe.norm, head)

    @classmethod
    def read(cls, architecture: Architecture, details: Mapping[str, Any]) -> "Blueprint":
        optional = {name: details[name] for name in ("kind", "norm", "head") if name in details}
        size, geometry = NetworkSize(**details["size"]), Geometry(**details["input"])
        return cls(architecture, size, geometry, details["classes"], **optional)

    def details(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "architecture"}

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.input.channels, self.input.height, self.input.width

    def build(
        self, statistics: tuple[list[float], list[float]] | None = None, auxiliary: bool = False
    ) -> Any:
        """A `Classifier`, `Detector` or `BiSeNet`. ``statistics`` are the colours' mean and std."""
        mean, std = statistics or ([0.5] * self.input.channels, [0.25] * self.input.channels)
        parts = self._backbone(), len(self.classes), mean, std
        network: torch.nn.Module
        # Imported here, since classification need not wait for torchvision.
        if self.kind == "detection":
            from archferry.networks.detector import Detector

            network = Detector(*parts, **self.head)
        elif self.kind == "segmentation":
            from archferry.networks.bisenet import BiSeNet

            network = BiSeNet(*parts, auxiliary, **self.head)
        else:
            network = Classifier(*parts, auxiliary)
        if self.norm == "group":
            use_group_norm(network, self.size.channels // 2)
        return network

    def deployed(self, weights: Mapping[str, Tensor] | None = None) -> Any:
        """The network for inference: without auxiliary heads, and with plain convolutions."""
        with torch.random.fork_rng(devices=[]):
            network = self.build()
        if weights is not None:
            network.load_state_dict({name: weights[name] for name in network.state_dict()})
        fix_standardised_weights(network)
        return network.eval()

    def _backbone(self) -> Backbone:
        """Detection and segmentation start from a stride of at least 4, by its own stem or ours."""
        architecture, size, channels = self.architecture, self.size, self.input.channels
        if self.kind == "classification":
            return architecture.backbone(size, channels)
        if architecture.space == "residual":
            size = replace(size, scale="imagenet")
        build = functools.partial(architecture.backbone, size)
        with torch.device("meta"):
            keeps_size = build(channels).strides[0] == 1
        return StemmedBackbone(build, channels, size.channels) if keeps_size else build(channels)
