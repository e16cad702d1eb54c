"""The network of CATCH's Residual Block space."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from archferry.networks.backbone import Backbone
from archferry.networks.operations import conv

_EXPANSION = 4


def _conv_norm(in_channels: int, channels: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [conv(in_channels, channels, kernel, stride), nn.BatchNorm2d(channels)]


class _Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        channels = _EXPANSION * width
        self.branch = nn.Sequential(
            *_conv_norm(in_channels, width, 1),
            nn.ReLU(inplace=True),
            *_conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(width, channels, 1),
        )
        reshapes = stride > 1 or in_channels != channels
        self.shortcut = nn.Sequential(
            *_conv_norm(in_channels, channels, 1, stride) if reshapes else []
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class ResidualBackbone(Backbone):
    """The paper's stem shrinks images fourfold. Without ``imagenet_stem`` it keeps their size."""

    def __init__(
        self,
        width: int,
        stages: Sequence[int],
        channels: Sequence[int],
        image_channels: int = 3,
        imagenet_stem: bool = True,
    ) -> None:
        super().__init__()
        stride = 2 if imagenet_stem else 1
        self.stem = nn.Sequential(
            *_conv_norm(image_channels, width // 2, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(width // 2, width, 3, stride),
            nn.ReLU(inplace=True),
        )
        widths = iter(np.repeat([width << run for run in range(len(channels))], channels).tolist())
        self.stages = nn.ModuleList()
        self.channels = ()
        self.strides = tuple(stride**2 << stage for stage in range(len(stages)))
        in_channels = width
        for stage, length in enumerate(stages):
            blocks = nn.Sequential()
            for position in range(length):
                inner = next(widths)
                blocks.append(_Bottleneck(in_channels, inner, 2 if stage and not position else 1))
                in_channels = _EXPANSION * inner
            self.stages.append(blocks)
            self.channels += (in_channels,)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
