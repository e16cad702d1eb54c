"""An image classifier over any backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from archferry.networks.backbone import Backbone
from archferry.networks.fused.run import Fused
from archferry.networks.operations import conv, with_dense_gradient


class Standardise(nn.Module):
    """Shifts and scales each colour. As a layer, it is saved and exported with the network."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def global_pool(features: Tensor) -> Tensor:
    return with_dense_gradient(features).mean((2, 3))


class AuxiliaryHead(nn.Module):
    """The second classifier of NASNet and DARTS, which only adds a training loss."""

    def __init__(self, in_channels: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            conv(in_channels, 128, 1),
            nn.BatchNorm2d(128),
            nn.ReLU(inplace=True),
            nn.Conv2d(128, 768, 2, bias=False),
            nn.BatchNorm2d(768),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(768, classes),
        )

    def forward(self, features: Tensor) -> Tensor:
        # Four corner windows of 5/8 of each side. On CIFAR's 8x8 and ImageNet's 7x7 maps they are
        # the published 5x5 pooling with strides 3 and 2, and they exist for every other size.
        pooled = with_dense_gradient(features.relu())
        for axis in (2, 3):
            side = pooled.shape[axis]
            window = (5 * side + 7) // 8
            ends = [pooled.narrow(axis, start, window) for start in (0, side - window)]
            pooled = torch.cat([end.mean(axis, keepdim=True) for end in ends], axis)
        return self.layers(pooled)


class Classifier(nn.Module):
    """Maps float images in 0..1, shaped (batch, channels, height, width), to class logits."""

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        mean: Sequence[float],
        std: Sequence[float],
        auxiliary: bool = False,
    ) -> None:
        super().__init__()
        self.standardise = Standardise(mean, std)
        self.backbone = backbone
        self.head = nn.Linear(backbone.channels[-1], classes)
        width = backbone.auxiliary_channels
        self.auxiliary_head = AuxiliaryHead(width, classes) if auxiliary and width else None

    def forward(self, images: Tensor) -> Tensor:
        return self.head(global_pool(self.backbone(self.standardise(images))[-1]))

    def training_logits(
        self, images: Tensor, fused: Fused | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits, and the auxiliary head's if there is one."""
        x = self.standardise(images)
        maps = fused(self._maps, x) if fused and self.backbone.is_cell_stack else self._maps(x)
        auxiliary = None if self.auxiliary_head is None else self.auxiliary_head(maps[1])
        return self.head(global_pool(maps[0])), auxiliary

    def _maps(self, x: Tensor) -> list[Tensor]:
        """What the heads read."""
        if self.auxiliary_head is None:
            return self.backbone(x)[-1:]
        maps, auxiliary = self.backbone.forward_with_auxiliary(x)
        return [maps[-1], auxiliary]
