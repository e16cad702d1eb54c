"""The operations on a cell's edges, shared by the supernet and by fixed networks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import wrap_torch_function

from archferry.networks.depthwise import DepthwiseConv, average_pool, is_channels_last_in_training

Opening = Callable[[Tensor], Tensor]
Norm = Callable[[int], nn.Module]


class Node:
    """A cell's feature map. Edges that begin with the same ReLU or pooling compute it once."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._opened: dict[Opening, Tensor] = {}

    def opened(self, opening: Opening | None) -> Tensor:
        if opening is None:
            return self.value
        if opening not in self._opened:
            self._opened[opening] = opening(self.value)
        return self._opened[opening]


class SearchNorm(nn.Module):
    """The supernet's batch normalisation: no parameters, and always the batch's statistics.

    Running statistics would average over architectures and so describe none of them.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        # As the norm's scale, the gate and its gradient cost no pass over the feature map.
        scale = None if gate is None else gate.expand(self.channels).contiguous()
        return functional.batch_norm(x, None, None, scale, training=True)


class Operation(nn.Module):
    """A parameter-free opening, then layers, then a norm. Any of the three may be absent."""

    def __init__(
        self,
        opening: Opening | None = None,
        layers: Iterable[nn.Module] = (),
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.opening = opening
        self.layers = nn.Sequential(*layers)
        self.norm = norm

    @property
    def is_identity(self) -> bool:
        return self.opening is None

    def forward(self, node: Node, gate: Tensor | None = None) -> Tensor:
        """Apply the operation. In the supernet, a scalar ``gate`` multiplies the result."""
        x = self.layers(node.opened(self.opening))
        if self.norm is None:
            return x if gate is None else x * gate
        return self.norm(x) if gate is None else self.norm(x, gate)


@dataclass(frozen=True)
class _MaxPool:
    stride: int

    def __call__(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, self.stride, padding=1)


@dataclass(frozen=True)
class _AveragePool:
    stride: int

    def __call__(self, x: Tensor) -> Tensor:
        return average_pool(x, self.stride)


class _InterleavedHalves(nn.Module):
    """Halves the size with two 1x1 convolutions, one on even pixels and one on odd pixels."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.even = conv(in_channels, channels // 2, 1, stride=2)
        self.odd = conv(in_channels, channels - channels // 2, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        # Padding, unlike slicing, keeps the gradient channels-last, and it suits odd sizes too.
        shifted = functional.pad(x, (-1, 1, -1, 1))
        return torch.cat([self.even(x), self.odd(shifted)], dim=1)


class _StridedConv(nn.Conv2d):
    """Trains without the two strided weight gradients that a CPU gets wrong."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and self.kernel_size == (1, 1):
            # With few channels, the channels-last kernel writes past its buffer (oneDNN #6035).
            return functional.conv2d(functional.avg_pool2d(input, 1, self.stride[0]), self.weight)
        if self.training and input.shape[3] == 1:  # In bfloat16 the result is garbage.
            return functional.conv2d(input, self.weight, None, (self.stride[0], 1), self.padding)
        return super().forward(input)


def conv(in_channels: int, channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """A convolution without bias, padded so that only the stride changes the size."""
    kind = nn.Conv2d if stride == 1 else _StridedConv
    return kind(in_channels, channels, kernel, stride, kernel // 2, bias=False)


def relu_conv_norm(
    in_channels: int, channels: int, kernel: int, stride: int = 1, norm: Norm = nn.BatchNorm2d
) -> Operation:
    return Operation(torch.relu, [conv(in_channels, channels, kernel, stride)], norm(channels))


def factorised_reduce(in_channels: int, channels: int, norm: Norm) -> Operation:
    return Operation(torch.relu, [_InterleavedHalves(in_channels, channels)], norm(channels))


def make_operation(
    name: str, channels: int, stride: int = 1, norm: Norm = nn.BatchNorm2d
) -> Operation:
    """Build an operation of DARTS or NAS-Bench-201. ``none`` has no module: cells leave it out."""

    def separable(kernel: int, stride: int, dilation: int) -> list[nn.Module]:
        return [DepthwiseConv(channels, kernel, stride, dilation), conv(channels, channels, 1)]

    match name:
        case "skip_connect":
            return Operation() if stride == 1 else factorised_reduce(channels, channels, norm)
        case "max_pool_3x3" | "avg_pool_3x3":
            pool = _MaxPool(stride) if name == "max_pool_3x3" else _AveragePool(stride)
            # While operations compete, pooling is normalised so that all have the same scale.
            return Operation(pool, norm=SearchNorm(channels) if norm is SearchNorm else None)
        case "nor_conv_1x1" | "nor_conv_3x3":
            return relu_conv_norm(channels, channels, int(name[-1]), stride, norm)
        case "dil_conv_3x3" | "dil_conv_5x5":
            return Operation(torch.relu, separable(int(name[-1]), stride, 2), norm(channels))
        case "sep_conv_3x3" | "sep_conv_5x5":
            first, second = separable(int(name[-1]), stride, 1), separable(int(name[-1]), 1, 1)
            layers = [*first, norm(channels), nn.ReLU(inplace=True), *second]
            return Operation(torch.relu, layers, norm(channels))
    raise ValueError(f"unknown operation {name!r}")


def sum_edges(outputs: Iterable[Tensor], cell_input: Tensor, stride: int = 1) -> Node:
    """The node that sums its edges, or zeros of the cell's output size when it has none."""
    remaining = iter(outputs)
    first = next(remaining, None)
    if first is None:
        return Node(torch.zeros_like(cell_input[:, :, ::stride, ::stride]))
    return Node(reduce(torch.add, remaining, first))


def join_nodes(nodes: Iterable[Node]) -> Node:
    """A cell's output: its nodes, concatenated along the channels."""
    return Node(torch.cat([with_dense_gradient(node.value) for node in nodes], dim=1))


def with_dense_gradient(x: Tensor) -> Tensor:
    """``x``, with its gradient laid out as ``x`` is if that is channels-last.

    Concatenation and global pooling hand back strided gradients, on which the norms and sums
    before them run several times slower.
    """
    if not is_channels_last_in_training(x):
        return x
    alias = x.view_as(x)
    alias.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
    return alias


class DropPath(nn.Module):
    """Drops an edge for a random share of the images. The trainer raises ``rate`` over time."""

    def __init__(self) -> None:
        super().__init__()
        self.rate: Tensor | float | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.drop_images(x) if self.training and self.rate is not None else x

    @wrap_torch_function(lambda self, x: (x,))  # So that `fused.trace` sees it as one step.
    def drop_images(self, x: Tensor) -> Tensor:
        return x * self.factors((len(x), 1, 1, 1), x.device).to(x.dtype)

    def factors(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Zero for an image that is dropped. The others grow, to keep the mean."""
        assert self.rate is not None
        return (torch.rand(shape, device=device) >= self.rate) / (1 - self.rate)
