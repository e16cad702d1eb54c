"""Faster R-CNN's region proposal network, over a feature pyramid."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead, concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

from archferry.networks import boxes
from archferry.networks.boxes import Truth

_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_SAMPLED_ANCHORS, _OBJECT_SHARE = 256, 0.5
_OVERLAP = 0.7
_SUREST_LOGIT = 15
_NUDGE, _NUDGES = 1e-5, 997


class AnchorScores(NamedTuple):
    """What the network says about each anchor of one image."""

    anchors: Tensor
    per_level: list[int]
    logits: Tensor
    offsets: Tensor


class Proposals(NamedTuple):
    boxes: Tensor
    is_real: Tensor
    """False where a suppressed box fills up the fixed number."""
    anchor_indices: Tensor


class ProposalNetwork(nn.Module):
    """torchvision's own takes its loss over a whole batch, knows no crowds and does not export."""

    def __init__(self, width: int, strides: Sequence[int], anchor_scale: float) -> None:
        super().__init__()
        self.head = RPNHead(width, len(_ASPECT_RATIOS))
        self._strides = [(stride, stride) for stride in strides]
        sizes = tuple((anchor_scale * stride,) for stride in strides)
        self._anchors = AnchorGenerator(sizes, (_ASPECT_RATIOS,) * len(sizes))
        self._coder = BoxCoder((1.0, 1.0, 1.0, 1.0))
        self._matcher = Matcher(0.7, 0.3, allow_low_quality_matches=True)

    def forward(self, pyramid: list[Tensor]) -> list[AnchorScores]:
        levels = self._anchors.grid_anchors([maps.shape[2:] for maps in pyramid], self._strides)
        anchors, per_level = torch.cat(levels).to(pyramid[0].device), [len(a) for a in levels]
        logits, offsets = concat_box_prediction_layers(*self.head(pyramid))
        logits = logits.float().view(-1, len(anchors))
        offsets = offsets.float().view(-1, len(anchors), 4)
        return [AnchorScores(anchors, per_level, logits[n], offsets[n]) for n in range(len(logits))]

    def propose(self, scored: AnchorScores, size: tuple[int, int], count: int) -> Proposals:
        """The best ``count`` boxes that survive suppression within their level."""
        merits, offsets = _merits(scored.logits.detach()), scored.offsets.detach()
        levels, start = [], 0
        for length in scored.per_level:
            scores, indices = merits[start : start + length].topk(min(count, length))
            indices = indices + start
            moved = self._coder.decode_single(offsets[indices], scored.anchors[indices])
            moved = clip_boxes_to_image(moved, size)
            levels.append((moved, boxes.suppress(moved, scores, _OVERLAP), indices))
            start += length
        moved, scores, indices = (torch.cat(parts) for parts in zip(*levels, strict=True))
        scores, best = scores.topk(min(count, len(scores)))
        return Proposals(moved[best], scores > boxes.SUPPRESSED, indices[best])

    def loss(self, scored: AnchorScores, truth: Truth) -> Tensor:
        labels, targets = boxes.match(scored.anchors, truth, self._matcher)
        chosen = boxes.sample(labels, truth.lots(len(labels)), _SAMPLED_ANCHORS, _OBJECT_SHARE)
        labels, anchors = labels[chosen], scored.anchors[chosen]
        objectness = functional.binary_cross_entropy_with_logits(
            scored.logits[chosen], (labels > boxes.BACKGROUND).float(), reduction="sum"
        )
        placing = boxes.offset_loss(
            scored.offsets[chosen], anchors, labels, targets[chosen], self._coder, knee=1 / 9
        )
        return (objectness + placing) / max(1, len(chosen))


def _merits(logits: Tensor) -> Tensor:
    """Positive numbers to rank anchors by.

    Anchors over a plain area have equal logits, which each runtime would order in its own way. So
    each is nudged by its position, by more than rounding and by too little to matter otherwise.
    """
    nudges = torch.arange(len(logits), device=logits.device) % _NUDGES * _NUDGE
    return logits.clamp(-_SUREST_LOGIT, _SUREST_LOGIT) + (_SUREST_LOGIT + 1) + nudges
