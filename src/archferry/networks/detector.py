"""Faster R-CNN with a feature pyramid and cascade heads (Cai and Vasconcelos, CVPR 2018)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import FeaturePyramidNetwork, clip_boxes_to_image, roi_align
from torchvision.ops.poolers import LevelMapper

from archferry.networks import boxes
from archferry.networks.backbone import Backbone
from archferry.networks.boxes import Truth
from archferry.networks.classifier import Standardise
from archferry.networks.proposals import AnchorScores, ProposalNetwork

STAGE_WEIGHTS = (1.0, 0.5, 0.25)
DETECTIONS = 100
"""For each image, as COCO's metric allows."""

_THRESHOLDS = (0.5, 0.6, 0.7)
_COARSEST_STRIDE = 64
_POOLED_SIDE = 7
_OBJECT_SHARE = 0.25
_CANDIDATES, _OVERLAP = 1000, 0.5


class Stage(nn.Module):
    """Classifies regions and moves them. A region holds an object from an IoU of ``threshold``."""

    def __init__(self, width: int, classes: int, threshold: float, precision: int) -> None:
        super().__init__()
        self.hidden = TwoMLPHead(width * _POOLED_SIDE**2, 4 * width)
        self.classify = nn.Linear(4 * width, classes + 1)
        self.move = nn.Linear(4 * width, 4)
        for layer, spread in ((self.classify, 0.01), (self.move, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)
        self.matcher = Matcher(threshold, threshold)
        # Later stages make smaller moves, so their offsets are in finer units.
        self.coder = BoxCoder(tuple(precision * unit for unit in (10.0, 10.0, 5.0, 5.0)))

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(pooled)
        return self.classify(hidden).float(), self.move(hidden).float()

    def loss(self, regions: Tensor, logits: Tensor, offsets: Tensor, truth: Truth) -> Tensor:
        labels, targets = boxes.match(regions, truth, self.matcher)
        naming = functional.cross_entropy(
            logits, labels, ignore_index=boxes.IGNORED, reduction="sum"
        )
        placing = boxes.offset_loss(offsets, regions, labels, targets, self.coder, knee=1)
        return (naming + placing) / max(1, len(regions))


class PyramidPool(nn.Module):
    """Pools each region from the map whose stride suits its size.

    torchvision's own merges the levels in a slower way under the exporter that times a search's
    candidates, so that they would seem slower than they are once exported.
    """

    def __init__(self, strides: Sequence[int]) -> None:
        super().__init__()
        self._strides = strides
        self._level_of = LevelMapper(int(math.log2(strides[0])), int(math.log2(strides[-1])))

    def forward(self, maps: Sequence[Tensor], regions: Sequence[Tensor]) -> Tensor:
        levels = self._level_of(list(regions))
        numbered = torch.cat(
            [functional.pad(own, (1, 0), value=n) for n, own in enumerate(regions)]
        )
        pooled = maps[0].new_zeros(len(numbered), maps[0].shape[1], _POOLED_SIDE, _POOLED_SIDE)
        for level, (features, stride) in enumerate(zip(maps, self._strides, strict=True)):
            (own,) = torch.where(levels == level)
            pooled[own] = roi_align(features, numbered[own], _POOLED_SIDE, 1 / stride, 2)
        return pooled


class StageOutput(NamedTuple):
    """Each field has a tensor for each image."""

    regions: Sequence[Tensor]
    logits: Sequence[Tensor]
    offsets: Sequence[Tensor]
    refined: Sequence[Tensor]


class Detector(nn.Module):
    """Maps float images in 0..1 to boxes, scores and labels, the best first.

    They are shaped (batch, 100, 4), (batch, 100) and (batch, 100). A box is (left, top, right,
    bottom) in the input's pixels, and a row with a score of 0 is padding.
    """

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        head_width: int,
        anchor_scale: float,
        regions: int,
    ) -> None:
        super().__init__()
        self.standardise = Standardise(mean, std)
        self.backbone = backbone
        self.pyramid = FeaturePyramidNetwork(
            list(backbone.channels), head_width, norm_layer=nn.BatchNorm2d
        )
        finest = int(math.log2(backbone.strides[0]))
        self._levels = int(math.log2(_COARSEST_STRIDE)) - finest + 1
        strides = [2 ** (finest + level) for level in range(self._levels)]
        self.proposer = ProposalNetwork(head_width, strides, anchor_scale)
        self.pool = PyramidPool(backbone.strides)
        self.stages = nn.ModuleList(
            Stage(head_width, classes, threshold, number)
            for number, threshold in enumerate(_THRESHOLDS, 1)
        )
        self._regions = regions

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = images.shape[2], images.shape[3]
        maps, scored = self._features(images)
        proposals = [self.proposer.propose(each, size, 2 * self._regions) for each in scored]
        outputs = list(self.cascade(maps, [each.boxes for each in proposals], size))
        found = []
        for image, own in enumerate(proposals):
            chances = torch.stack([output.logits[image].softmax(1) for output in outputs]).mean(0)
            chances = chances[:, 1:] * own.is_real[:, None]
            found.append(_best_detections(outputs[-1].refined[image], chances, max(size)))
        corners, scores, labels = (torch.stack(parts) for parts in zip(*found, strict=True))
        return corners, scores, labels

    def losses(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        """Shaped (4, batch): the proposal network's loss, and then each stage's."""
        size = images.shape[2], images.shape[3]
        maps, scored = self._features(images)
        pairs = list(zip(scored, truths, strict=True))
        rows = [[self.proposer.loss(*pair) for pair in pairs]]
        outputs = self.cascade(maps, [self._sample_regions(*pair, size) for pair in pairs], size)
        for stage, output in zip(self._stages, outputs, strict=True):
            rows.append([stage.loss(*each) for each in zip(*output[:3], truths, strict=True)])
        return torch.stack([torch.stack(row) for row in rows])

    def cascade(
        self, maps: Sequence[Tensor], regions: Sequence[Tensor], size: tuple[int, int]
    ) -> Iterator[StageOutput]:
        """Each stage looks at the boxes that the one before it refined."""
        counts = [len(own) for own in regions]
        for stage in self._stages:
            logits, offsets = stage(self.pool(maps, regions))
            moved = stage.coder.decode_single(offsets.detach(), torch.cat(list(regions)))
            refined = clip_boxes_to_image(moved, size).split(counts)
            yield StageOutput(regions, logits.split(counts), offsets.split(counts), refined)
            regions = refined

    @property
    def _stages(self) -> list[Stage]:
        return list(self.stages)  # type: ignore[arg-type]

    def _features(self, images: Tensor) -> tuple[list[Tensor], list[AnchorScores]]:
        features = self.backbone(self.standardise(images))
        levels = list(self.pyramid(dict(enumerate(features))).values())
        # Pooling would make this copy for each stage.
        maps = [level.float().contiguous() for level in levels]
        while len(levels) < self._levels:
            levels.append(levels[-1][:, :, ::2, ::2])
        return maps, self.proposer(levels)

    def _sample_regions(self, scored: AnchorScores, truth: Truth, size: tuple[int, int]) -> Tensor:
        """The true boxes join the proposals, so that the stages have objects from the start."""
        proposals = self.proposer.propose(scored, size, 4 * self._regions)
        regions = torch.cat([proposals.boxes[proposals.is_real], truth.boxes])
        lots = truth.lots(len(scored.anchors))[proposals.anchor_indices[proposals.is_real]]
        lots = torch.cat([lots, truth.lots(len(truth.boxes))])
        labels, _ = boxes.match(regions, truth, self._stages[0].matcher)
        return regions[boxes.sample(labels, lots, self._regions, _OBJECT_SHARE)]


def _best_detections(regions: Tensor, chances: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor]:
    classes = chances.shape[1]
    padded = functional.pad(chances.flatten(), (0, max(0, DETECTIONS - chances.numel())))
    scores, cells = padded.topk(min(_CANDIDATES, len(padded)))
    corners, labels = regions[cells // classes % len(regions)], cells % classes
    # Moved apart, boxes of different classes cannot suppress each other.
    scores = boxes.suppress(corners + labels[:, None] * (side + 1), scores, _OVERLAP)
    scores, best = scores.topk(DETECTIONS)
    return corners[best], scores.clamp(min=0), labels[best]
