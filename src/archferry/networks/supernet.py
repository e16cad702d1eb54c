"""The supernet of AdaptNAS: every operation on every edge, fed by two domains at once."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from archferry.networks.classifier import global_pool
from archferry.networks.darts import STEM_MULTIPLIER, CellInputs, CellPlace, cell_places, conv_norm
from archferry.networks.fused.run import Fused
from archferry.networks.genotype import CELL_INPUTS, INTERMEDIATE_NODES, NODES, OPERATIONS
from archferry.networks.operations import Node, SearchNorm, join_nodes, make_operation, sum_edges
from archferry.networks.relaxation import EDGES, EdgePlan, SupernetPlan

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


class _Stem(nn.Module):
    """Brings both domains to the smaller one's grid, as one batch.

    The larger images are shrunk for the shared layers, and a strided branch adds their detail. It
    starts at zero: a separate random stem would be all that the discriminator had to recognise.
    """

    def __init__(self, image_channels: int, channels: int, sides: tuple[int, int]) -> None:
        super().__init__()
        self.grid = (min(sides), min(sides))
        self.shared = conv_norm(image_channels, channels)
        self.larger = sides.index(max(sides))
        self.detail = None
        if min(sides) < max(sides):
            last = conv_norm(image_channels, channels, 2)
            self.detail = nn.Sequential(last)
            for _ in range(round(math.log2(max(sides) / min(sides))) - 1):
                last = conv_norm(channels, channels, 2)
                self.detail.extend([nn.ReLU(inplace=True), last])
            nn.init.zeros_(last.get_parameter("1.weight"))

    def forward(self, *domains: Tensor) -> Tensor:
        features = self.shared(torch.cat([self._on_grid(images) for images in domains]))
        if self.detail is None:
            return features
        parts = list(features.split([len(images) for images in domains]))
        detail = self._on_grid(self.detail(domains[self.larger]))
        parts[self.larger] = parts[self.larger] + detail
        return torch.cat(parts)

    def _on_grid(self, x: Tensor) -> Tensor:
        if x.shape[2:] == self.grid:
            return x
        shrinks = x.shape[2] > self.grid[0]
        # MPS averages areas only where one side divides the other.
        source = x.cpu() if x.is_mps and shrinks and x.shape[2] % self.grid[0] else x
        resized = functional.interpolate(source, self.grid, mode="area" if shrinks else "bilinear")
        return resized.to(x.device, x.dtype)


class Supernet(nn.Module):
    """The feature extractor R of the paper.

    Both domains pass through it as one batch, since normalising them apart would hide their
    differences from the discriminator.
    """

    def __init__(
        self, cells: int, channels: int, image_channels: int, source_side: int, target_side: int
    ) -> None:
        super().__init__()
        stem_channels = STEM_MULTIPLIER * channels
        self.stem = _Stem(image_channels, stem_channels, (source_side, target_side))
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

    def forward(
        self, source: Tensor, target: Tensor, plan: SupernetPlan, fused: Fused | None = None
    ) -> Tensor:
        """Pooled features of the source images, followed by those of the target images."""
        x = self.stem(source, target)
        (features,) = fused(self._maps, x, *plan) if fused else self._maps(x, *plan)
        return global_pool(features)

    def _maps(self, x: Tensor, gates: Tensor, chosen: Tensor | None = None) -> list[Tensor]:
        edges = SupernetPlan(gates, chosen).edges()
        older = newer = Node(x)
        for place, cell in zip(self.places, self.cells, strict=True):
            older, newer = newer, cell(older, newer, edges[place.reduces])
        return [self.last_norm(newer.value).relu()]
