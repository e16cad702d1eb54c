"""The supernet of AdaptNAS: every operation on every edge, fed by two domains at once."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from archferry.networks.classifier import global_pool
from archferry.networks.darts import STEM_MULTIPLIER, CellInputs, CellPlace, cell_places, conv_norm
from archferry.networks.genotype import CELL_INPUTS, INTERMEDIATE_NODES, NODES, OPERATIONS
from archferry.networks.operations import Node, SearchNorm, join_nodes, make_operation, sum_edges
from archferry.networks.relaxation import EDGES, EdgePlan, Plan

_IDENTITY_PART, _RANDOM_PART = 0.6, 0.3


class _SearchCell(nn.Module):
    def __init__(self, place: CellPlace) -> None:
        super().__init__()
        self.place = place
        self.inputs = CellInputs(place, SearchNorm)
        self.operations = nn.ModuleDict(
            {
                f"{source}_{node}_{name}": make_operation(
                    name, place.channels, place.stride_from(source), SearchNorm
                )
                for source, node in EDGES
                for name in OPERATIONS
                if name != "none"
            }
        )

    def forward(self, older: Node, newer: Node, plan: list[EdgePlan]) -> Node:
        nodes = self.inputs(older, newer)
        for node in INTERMEDIATE_NODES:
            outputs = self._outputs_into(node, nodes, plan)
            nodes.append(sum_edges(outputs, nodes[0].value, self.place.stride_from(0)))
        return join_nodes(nodes[CELL_INPUTS:])

    def _outputs_into(self, node: int, nodes: list[Node], plan: list[EdgePlan]) -> Iterator[Tensor]:
        for source in range(node):
            for name, gate in plan[EDGES.index((source, node))]:
                yield self.operations[f"{source}_{node}_{name}"](nodes[source], gate)


class _Stem(nn.Sequential):
    """Brings images of one side length to the cells' grid, with a convolution per halving."""

    def __init__(self, image_channels: int, channels: int, side: int, grid: int) -> None:
        halvings = round(math.log2(side / grid))
        layers: list[nn.Module] = [conv_norm(image_channels, channels, 2 if halvings else 1)]
        for _ in range(halvings - 1):
            layers += [nn.ReLU(inplace=True), conv_norm(channels, channels, 2)]
        super().__init__(*layers)
        self.grid = (grid, grid)

    def forward(self, input: Tensor) -> Tensor:
        features = super().forward(input)
        if features.shape[2:] == self.grid:
            return features
        return functional.interpolate(features, self.grid, mode="bilinear").to(features.dtype)


class Supernet(nn.Module):
    """The feature extractor R of the paper.

    Domains of one size share the stem; otherwise each has its own. Both pass through the cells as
    one batch, since normalising them apart would hide their differences from the discriminator.
    """

    def __init__(
        self, cells: int, channels: int, image_channels: int, source_side: int, target_side: int
    ) -> None:
        super().__init__()
        stem_channels = STEM_MULTIPLIER * channels
        grid = min(source_side, target_side)
        sides = dict.fromkeys([source_side, target_side])
        self.stems = nn.ModuleList(
            _Stem(image_channels, stem_channels, side, grid) for side in sides
        )
        self.places = list(
            cell_places(
                cells, channels, stem_channels, stem_reduces=False, joined_nodes=(NODES, NODES)
            )
        )
        self.cells = nn.ModuleList(_SearchCell(place) for place in self.places)
        self.features = NODES * self.places[-1].channels
        # As in GDAS. Without it, the features' scale would swing with the number of edges drawn.
        self.last_norm = SearchNorm(self.features)

    @torch.no_grad()
    def align_operations(self) -> None:
        """Start every edge's convolutions near the identity.

        Under random weights each operation scrambles the channels in its own way, and a node's
        meaning changes with every draw. Aligned, what one path learns serves the others at once.
        """
        for cell in self.cells.modules():
            if isinstance(cell, _SearchCell):
                for layer in cell.operations.modules():
                    if isinstance(layer, nn.Conv2d):
                        identity = nn.init.dirac_(torch.empty_like(layer.weight), layer.groups)
                        layer.weight.mul_(_RANDOM_PART).add_(identity, alpha=_IDENTITY_PART)

    def forward(self, source: Tensor, target: Tensor, plan: Plan) -> Tensor:
        """Pooled features of the source images, followed by those of the target images."""
        if len(self.stems) == 1:
            stemmed = self.stems[0](torch.cat([source, target]))
        else:
            stemmed = torch.cat([self.stems[0](source), self.stems[1](target)])
        older = newer = Node(stemmed)
        for place, cell in zip(self.places, self.cells, strict=True):
            older, newer = newer, cell(older, newer, plan[place.reduces])
        return global_pool(self.last_norm(newer.value).relu())
