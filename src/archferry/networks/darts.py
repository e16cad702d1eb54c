"""The network that stacks a genotype's cells, and the layout that it shares with the supernet."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from archferry.networks.backbone import Backbone
from archferry.networks.genotype import CELL_INPUTS, EDGES_PER_NODE, Genotype
from archferry.networks.operations import (
    DropPath,
    Node,
    Norm,
    conv,
    factorised_reduce,
    join_nodes,
    make_operation,
    relu_conv_norm,
    sum_edges,
)

STEM_MULTIPLIER = 3


@dataclass(frozen=True)
class CellPlace:
    """A cell's widths and kind, which follow from its position in the stack."""

    older_channels: int
    newer_channels: int
    channels: int
    reduces: bool
    follows_reduction: bool

    def stride_from(self, source: int) -> int:
        return 2 if self.reduces and source < CELL_INPUTS else 1


def cell_places(
    cells: int,
    channels: int,
    stem_channels: int,
    *,
    stem_reduces: bool,
    joined_nodes: tuple[int, int],
) -> Iterator[CellPlace]:
    """Lay out a stack. ``joined_nodes`` counts the normal and the reduction cell's outputs."""
    older = newer = stem_channels
    follows_reduction = stem_reduces
    for index in range(cells):
        reduces = index in (cells // 3, 2 * cells // 3)
        channels *= 2 if reduces else 1
        yield CellPlace(older, newer, channels, reduces, follows_reduction)
        older, newer, follows_reduction = newer, channels * joined_nodes[reduces], reduces


class CellInputs(nn.Module):
    """Brings the two previous cells' outputs to one size and width: nodes 0 and 1."""

    def __init__(self, place: CellPlace, norm: Norm) -> None:
        super().__init__()
        self.older = (
            factorised_reduce(place.older_channels, place.channels, norm)
            if place.follows_reduction
            else relu_conv_norm(place.older_channels, place.channels, 1, norm=norm)
        )
        self.newer = relu_conv_norm(place.newer_channels, place.channels, 1, norm=norm)

    def forward(self, older: Node, newer: Node) -> list[Node]:
        return [Node(self.older(older)), Node(self.newer(newer))]


def conv_norm(in_channels: int, channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(in_channels, channels, 3, stride), nn.BatchNorm2d(channels))


class _CifarStem(nn.Module):
    stride = 1

    def __init__(self, image_channels: int, channels: int) -> None:
        super().__init__()
        self.channels = STEM_MULTIPLIER * channels
        self.layers = conv_norm(image_channels, self.channels)

    def forward(self, images: Tensor) -> tuple[Node, Node]:
        node = Node(self.layers(images))
        return node, node


class _ImageNetStem(nn.Module):
    stride = 8

    def __init__(self, image_channels: int, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.first = nn.Sequential(
            conv_norm(image_channels, channels // 2, 2),
            nn.ReLU(inplace=True),
            conv_norm(channels // 2, channels, 2),
        )
        self.second = relu_conv_norm(channels, channels, 3, stride=2)

    def forward(self, images: Tensor) -> tuple[Node, Node]:
        older = Node(self.first(images))
        return older, Node(self.second(older))


class _Cell(nn.Module):
    def __init__(self, genotype: Genotype, place: CellPlace) -> None:
        super().__init__()
        self.place = place
        edges = genotype.reduce if place.reduces else genotype.normal
        self.concat = genotype.reduce_concat if place.reduces else genotype.normal_concat
        self.channels = place.channels * len(self.concat)
        self.inputs = CellInputs(place, nn.BatchNorm2d)
        self.drop_path = DropPath()
        self.operations = nn.ModuleList()
        self.incoming: list[list[tuple[int, int]]] = [[] for _ in edges[::EDGES_PER_NODE]]
        for position, (name, source) in enumerate(edges):
            if name != "none":
                self.incoming[position // EDGES_PER_NODE].append((len(self.operations), source))
                stride = place.stride_from(source)
                self.operations.append(make_operation(name, place.channels, stride))

    def forward(self, older: Node, newer: Node) -> Node:
        nodes = self.inputs(older, newer)
        for edges in self.incoming:
            outputs = [self._edge(index, nodes[source]) for index, source in edges]
            nodes.append(sum_edges(outputs, nodes[0].value, self.place.stride_from(0)))
        return join_nodes(nodes[index] for index in self.concat)

    def _edge(self, index: int, source: Node) -> Tensor:
        operation = self.operations[index]
        return operation(source) if operation.is_identity else self.drop_path(operation(source))


class DartsBackbone(Backbone):
    """A stem and ``cells`` cells, of which those at one and two thirds of the depth reduce."""

    is_cell_stack = True

    def __init__(
        self,
        genotype: Genotype,
        cells: int,
        channels: int,
        image_channels: int = 3,
        imagenet_stem: bool = False,
    ) -> None:
        super().__init__()
        self.stem = (_ImageNetStem if imagenet_stem else _CifarStem)(image_channels, channels)
        places = cell_places(
            cells,
            channels,
            self.stem.channels,
            stem_reduces=imagenet_stem,
            joined_nodes=(len(genotype.normal_concat), len(genotype.reduce_concat)),
        )
        stack = [_Cell(genotype, place) for place in places]
        self.cells = nn.ModuleList(stack)
        first, second = (index for index, cell in enumerate(stack) if cell.place.reduces)
        self._stage_ends = (first - 1, second - 1, cells - 1)
        self._auxiliary_index = second
        self.channels = tuple(stack[index].channels for index in self._stage_ends)
        self.strides = tuple(self.stem.stride * factor for factor in (1, 2, 4))
        self.auxiliary_channels = stack[second].channels

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.forward_with_auxiliary(images)[0]

    def forward_with_auxiliary(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        older, newer = self.stem(images)
        kept = {}
        for index, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer)
            if index in (*self._stage_ends, self._auxiliary_index):
                kept[index] = newer.value
        return [kept[index] for index in self._stage_ends], kept[self._auxiliary_index]
