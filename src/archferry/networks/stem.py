"""Lets a backbone that was made for 32-pixel images take large ones."""

from collections.abc import Callable

from torch import Tensor, nn

from archferry.networks.backbone import Backbone
from archferry.networks.operations import conv


def conv_norm_relu(
    in_channels: int, channels: int, kernel: int = 3, stride: int = 1
) -> nn.Sequential:
    layers = conv(in_channels, channels, kernel, stride), nn.BatchNorm2d(channels)
    return nn.Sequential(*layers, nn.ReLU(inplace=True))


class StemmedBackbone(Backbone):
    """Shrinks images fourfold for the backbone that ``build`` makes for a number of channels."""

    def __init__(self, build: Callable[[int], Backbone], image_channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            conv_norm_relu(image_channels, width, stride=2), conv_norm_relu(width, width, stride=2)
        )
        self.body = build(width)
        self.channels = self.body.channels
        self.strides = tuple(4 * stride for stride in self.body.strides)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(self.stem(images))
