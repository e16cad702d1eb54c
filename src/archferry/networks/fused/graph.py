"""What a traced network is made of: feature maps, and the two kinds of layer that write them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from archferry.networks.operations import DropPath


class Shape(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width


@dataclass(eq=False)
class Map:
    """Stored channels-last, either alone or as some of the channels of a wider map."""

    shape: Shape
    whole: "Map | None" = None
    start: int = 0

    @property
    def root(self) -> "Map":
        return self.whole or self

    def part(self, start: int, channels: int) -> "Map":
        return Map(self.shape._replace(channels=channels), self.root, self.start + start)


class Gate(NamedTuple):
    """Stands for the scalar that multiplies one operation on one edge of a supernet."""

    edge: int
    option: int

    def expand(self, channels: int) -> "Gate":
        return self

    def contiguous(self) -> "Gate":
        return self


@dataclass(frozen=True, eq=False)
class Term:
    """A map, optionally normalised by its batch's statistics, scaled, shifted and dropped."""

    source: Map
    normalised: bool = False
    scale: Tensor | Gate | None = None
    shift: Tensor | None = None
    drop: int | None = None
    """Which of the graph's `drop_paths` applies."""

    @property
    def is_plain(self) -> bool:
        return not self.normalised and self.scale is None and self.drop is None


@dataclass(frozen=True, eq=False)
class Sum:
    target: Map
    terms: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Filter:
    """A convolution or a pooling, which with `rectified` reads its source through a ReLU."""

    target: Map
    source: Map
    kind: Literal["dense", "depthwise", "mean", "max"]
    kernel: int
    stride: int
    padding: int
    dilation: int = 1
    weight: Tensor | None = None
    rectified: bool = False


class RunningStatistics(NamedTuple):
    source: Map
    mean: Tensor
    variance: Tensor
    momentum: float


@dataclass
class Graph:
    """Layers are in an order in which they can run."""

    input: Map
    exclusive: bool
    """Whether only one operation on each edge runs in a pass."""
    layers: list[Sum | Filter] = field(default_factory=list)
    outputs: list[Map] = field(default_factory=list)
    running: list[RunningStatistics] = field(default_factory=list)
    drop_paths: list[DropPath] = field(default_factory=list)
