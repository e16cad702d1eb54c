"""BiSeNet (Yu et al., ECCV 2018) over any backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from archferry.networks.backbone import Backbone
from archferry.networks.classifier import Standardise
from archferry.networks.stem import conv_norm_relu


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(maps, tuple(size), mode="bilinear", align_corners=False)


def _summary(in_channels: int, channels: int) -> list[nn.Module]:
    """One value for each channel of each image.

    The paper's batch normalisation would have a single value to go by for a single image, so these
    are normalised over the channels.
    """
    linear = nn.Conv2d(in_channels, channels, 1, bias=False)
    return [nn.AdaptiveAvgPool2d(1), linear, nn.GroupNorm(1, channels)]


class AttentionRefinement(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.narrow = conv_norm_relu(in_channels, width)
        self.attention = nn.Sequential(*_summary(width, width), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        features = self.narrow(features)
        return features * self.attention(features)


class ContextPath(nn.Module):
    """From the image's global average down through the backbone's two coarsest maps."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.overall = nn.Sequential(*_summary(channels[-1], width), nn.ReLU())
        self.refine = nn.ModuleList(AttentionRefinement(own, width) for own in channels[:-3:-1])
        self.smooth = nn.ModuleList(conv_norm_relu(width, width) for _ in self.refine)

    def forward(self, maps: list[Tensor], size: Sequence[int]) -> list[Tensor]:
        """The context after each of the two maps. The second has ``size``."""
        contexts = [self.overall(maps[-1])]
        steps = zip(maps[:-3:-1], self.refine, self.smooth, (maps[-2].shape[2:], size), strict=True)
        for features, refine, smooth, next_size in steps:
            contexts.append(smooth(resize(refine(features) + contexts[-1], next_size)))
        return contexts[1:]


class FeatureFusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = conv_norm_relu(width, width, kernel=1)
        self.attention = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, width // 4, 1),
            nn.ReLU(),
            nn.Conv2d(width // 4, width, 1),
            nn.Sigmoid(),
        )

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        mixed = self.mix(torch.cat([detail, context], dim=1))
        return mixed + mixed * self.attention(mixed)


def _head(in_channels: int, width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(conv_norm_relu(in_channels, width), nn.Conv2d(width, classes, 1))


class BiSeNet(nn.Module):
    """Maps float images in 0..1 to logits shaped (batch, classes, height, width)."""

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        mean: Sequence[float],
        std: Sequence[float],
        auxiliary: bool = False,
        *,
        head_width: int,
    ) -> None:
        super().__init__()
        width, half = head_width, head_width // 2
        self.standardise = Standardise(mean, std)
        self.backbone = backbone
        self.spatial_path = nn.Sequential(
            conv_norm_relu(len(mean), half, kernel=7, stride=2),
            conv_norm_relu(half, half, stride=2),
            conv_norm_relu(half, half, stride=2),
            conv_norm_relu(half, width, kernel=1),
        )
        self.context_path = ContextPath(backbone.channels, width)
        self.fusion = FeatureFusion(2 * width)
        self.head = _head(2 * width, width, classes)
        self.auxiliary_heads = nn.ModuleList(
            _head(width, width, classes) for _ in self.context_path.refine if auxiliary
        )

    def forward(self, images: Tensor) -> Tensor:
        return resize(self._paths(images)[0], images.shape[2:])

    def training_logits(self, images: Tensor) -> list[Tensor]:
        """The logits and then each auxiliary head's, in float32 and at the images' size."""
        logits, contexts = self._paths(images)
        others = [head(maps) for head, maps in zip(self.auxiliary_heads, contexts, strict=False)]
        return [resize(each.to(images.dtype), images.shape[2:]) for each in (logits, *others)]

    def _paths(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        images = self.standardise(images)
        detail = self.spatial_path(images)
        contexts = self.context_path(self.backbone(images), detail.shape[2:])
        return self.head(self.fusion(detail, contexts[-1])), contexts
