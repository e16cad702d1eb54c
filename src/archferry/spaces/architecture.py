"""From an architecture's text to a backbone of a chosen size. Only building one loads torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from archferry.core.errors import InputError
from archferry.networks.genotype import PUBLISHED, Genotype
from archferry.spaces.nb201 import EDGES, NB201Space
from archferry.spaces.residual import CATCH_NETS, ResidualNet

if TYPE_CHECKING:
    from archferry.networks.backbone import Backbone

Scale = Literal["quick", "cifar", "imagenet"]

PUBLISHED_NAMES = {name: str(design) for name, design in (PUBLISHED | CATCH_NETS).items()}

_NB201_STAGES = 3


@dataclass(frozen=True)
class NetworkSize:
    scale: Scale
    """It also picks the stem: ``imagenet`` shrinks images eightfold before a DARTS cell."""
    cells: int
    channels: int


@dataclass(frozen=True)
class Architecture:
    space: str
    text: str

    @classmethod
    def parse(cls, text: str) -> "Architecture | None":
        """A published name or a design of some space. None if ``text`` resembles neither."""
        text = PUBLISHED_NAMES.get(text.strip(), text.strip())
        for space, family in _FAMILIES.items():
            if text.startswith(family.prefix):
                return cls(space, family.tidy(text))
        return None

    def size(
        self, scale: Scale, cells: int | None = None, channels: int | None = None
    ) -> NetworkSize:
        """The space's usual size at ``scale``, with ``cells`` and ``channels`` where given."""
        if self.space == "residual":
            net = ResidualNet.parse(self.text)
            if cells not in (None, sum(net.stages)) or channels not in (None, net.width):
                raise InputError(
                    "A residual design has its own size. Leave out cells and channels."
                )
            return NetworkSize(scale, sum(net.stages), net.width)
        family = _FAMILIES[self.space]
        usual_cells, usual_channels = family.sizes[scale]
        if cells and cells % family.cells_multiple:
            raise InputError(
                f"cells is {cells}, and a {self.space} network needs a multiple of "
                f"{family.cells_multiple}. Use {usual_cells}, for example."
            )
        return NetworkSize(scale, cells or usual_cells, channels or usual_channels)

    def backbone(self, size: NetworkSize, image_channels: int) -> "Backbone":
        return _FAMILIES[self.space].build(self.text, size, image_channels)


@dataclass(frozen=True)
class _Family:
    prefix: str
    tidy: Callable[[str], str]
    build: Callable[[str, NetworkSize, int], "Backbone"]
    sizes: Mapping[Scale, tuple[int, int]]
    """(cells, channels)."""
    cells_multiple: int = 1


def _darts_backbone(text: str, size: NetworkSize, image_channels: int) -> "Backbone":
    from archferry.networks.darts import DartsBackbone

    imagenet_stem = size.scale == "imagenet"
    genotype = Genotype.parse(text)
    return DartsBackbone(genotype, size.cells, size.channels, image_channels, imagenet_stem)


def _nb201_backbone(text: str, size: NetworkSize, image_channels: int) -> "Backbone":
    from archferry.networks.nb201 import Nb201Backbone

    space = NB201Space()
    edges = dict(zip(EDGES, space.choices(space.parse(text)).values(), strict=True))
    return Nb201Backbone(edges, size.cells, size.channels, image_channels)


def _residual_backbone(text: str, size: NetworkSize, image_channels: int) -> "Backbone":
    from archferry.networks.residual import ResidualBackbone

    net, imagenet_stem = ResidualNet.parse(text), size.scale == "imagenet"
    return ResidualBackbone(net.width, net.stages, net.channels, image_channels, imagenet_stem)


_FAMILIES = {
    "residual": _Family(
        prefix="Residual",
        tidy=lambda text: str(ResidualNet.parse(text)),
        build=_residual_backbone,
        sizes={},
    ),
    "darts": _Family(
        prefix="Genotype",
        tidy=lambda text: str(Genotype.parse(text)),
        build=_darts_backbone,
        sizes={"quick": (5, 16), "cifar": (20, 36), "imagenet": (14, 48)},
    ),
    "nb201": _Family(
        prefix="|",
        tidy=lambda text: NB201Space().format(NB201Space().parse(text)),
        build=_nb201_backbone,
        sizes={"quick": (3, 16), "cifar": (15, 16), "imagenet": (15, 16)},
        cells_multiple=_NB201_STAGES,
    ),
}
