"""Matching, sampling and suppressing boxes, for one image. Boxes are (left, top, right, bottom)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import box_area, box_iou, nms

BACKGROUND, IGNORED = 0, -1
SUPPRESSED = -1.0
"""In place of a score, which is never negative."""

_CROWD_COVER = 0.5


class Truth(NamedTuple):
    boxes: Tensor
    labels: Tensor
    """From 1, since 0 is the background."""
    crowds: Tensor
    """Regions of many objects that were not boxed one by one."""
    generator: torch.Generator
    """The image's own, so that its samples do not depend on the batch that it is in."""

    def lots(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator, device=self.boxes.device)


def match(boxes: Tensor, truth: Truth, matcher: Matcher) -> tuple[Tensor, Tensor]:
    """Each box's label, and the true box to move it to if the label is an object's."""
    labels, targets = boxes.new_zeros(len(boxes), dtype=torch.int64), boxes
    if len(truth.boxes):
        nearest = matcher(box_iou(truth.boxes, boxes))
        labels, targets = truth.labels[nearest.clamp(min=0)], truth.boxes[nearest.clamp(min=0)]
        labels[nearest == Matcher.BELOW_LOW_THRESHOLD] = BACKGROUND
        labels[nearest == Matcher.BETWEEN_THRESHOLDS] = IGNORED
    if len(truth.crowds):
        first = torch.maximum(boxes[:, None, :2], truth.crowds[:, :2])
        last = torch.minimum(boxes[:, None, 2:], truth.crowds[:, 2:])
        covered = (last - first).clamp(min=0).prod(2).amax(1) > _CROWD_COVER * box_area(boxes)
        labels[covered & (labels == BACKGROUND)] = IGNORED
    return labels, targets


def sample(labels: Tensor, lots: Tensor, count: int, object_share: float) -> Tensor:
    """The positions with the lowest lots: objects up to their share, and then background.

    With lots, a box that rounding adds or removes leaves the choice of the others as it was.
    """

    def lowest(among: Tensor, most: int) -> Tensor:
        (positions,) = torch.where(among)
        return positions[lots[positions].topk(min(most, len(positions)), largest=False).indices]

    objects = lowest(labels > BACKGROUND, int(count * object_share))
    return torch.cat([objects, lowest(labels == BACKGROUND, count - len(objects))])


def offset_loss(
    offsets: Tensor, boxes: Tensor, labels: Tensor, targets: Tensor, coder: BoxCoder, knee: float
) -> Tensor:
    """Summed over the boxes that hold an object. It is quadratic below ``knee``, then linear."""
    held = labels > BACKGROUND
    wanted = coder.encode_single(targets[held], boxes[held])
    return functional.smooth_l1_loss(offsets[held], wanted, reduction="sum", beta=knee)


def suppress(boxes: Tensor, scores: Tensor, overlap: float) -> Tensor:
    """The scores after non-maximum suppression. Shapes stay fixed, as exported graphs need."""
    # An exported program fails unless two boxes are kept, so two that touch no other are added.
    apart = boxes.new_tensor([[-4, -4, -3, -3], [-2, -2, -1, -1]])
    padded = functional.pad(scores, (0, len(apart)))
    kept = nms(torch.cat([boxes, apart]), padded, overlap)
    return torch.full_like(padded, SUPPRESSED).scatter(0, kept, padded[kept])[: len(scores)]
