"""The NAS-Bench-201 network (Dong and Yang, ICLR 2020)."""

from collections.abc import Mapping

from torch import Tensor, nn

from archferry.networks.backbone import Backbone
from archferry.networks.darts import conv_norm
from archferry.networks.operations import Node, conv, make_operation, relu_conv_norm, sum_edges

STAGES = 3

Edges = Mapping[tuple[int, int], str]
"""The operation on each (source, node) edge of a four-node cell."""


class _Cell(nn.Module):
    def __init__(self, edges: Edges, channels: int) -> None:
        super().__init__()
        kept = {edge: name for edge, name in edges.items() if name != "none"}
        self.edges = list(kept)
        self.operations = nn.ModuleList(make_operation(name, channels) for name in kept.values())

    def forward(self, x: Tensor) -> Tensor:
        nodes = [Node(x)]
        for node in (1, 2, 3):
            outputs = [
                operation(nodes[source])
                for (source, target), operation in zip(self.edges, self.operations, strict=True)
                if target == node
            ]
            nodes.append(sum_edges(outputs, x))
        return nodes[-1].value


class _Reduction(nn.Module):
    """The basic residual block that halves the size and doubles the width between stages."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        channels = 2 * in_channels
        self.first = relu_conv_norm(in_channels, channels, 3, stride=2)
        self.second = relu_conv_norm(channels, channels, 3)
        # Rounding up matches the strided convolution on odd sizes.
        self.shortcut = nn.Sequential(
            nn.AvgPool2d(2, ceil_mode=True), conv(in_channels, channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.second(Node(self.first(Node(x))))


class Nb201Backbone(Backbone):
    """Three stages that share ``cells`` copies of one cell equally."""

    is_cell_stack = True

    def __init__(self, edges: Edges, cells: int, channels: int, image_channels: int = 3) -> None:
        super().__init__()
        self.strides = tuple(2**stage for stage in range(STAGES))
        self.channels = tuple(channels * stride for stride in self.strides)
        stages = [
            nn.Sequential(
                _Reduction(width // 2) if stage else conv_norm(image_channels, width),
                *(_Cell(edges, width) for _ in range(cells // STAGES)),
            )
            for stage, width in enumerate(self.channels)
        ]
        stages[-1].extend([nn.BatchNorm2d(self.channels[-1]), nn.ReLU(inplace=True)])
        self.stages = nn.ModuleList(stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
