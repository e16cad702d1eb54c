"""COCO's mean average precision, and the mean intersection over union of masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from archferry.data.coco import Boxes
from archferry.data.masks import IGNORED


class Detections(NamedTuple):
    xywh: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def average_precisions(truths: Sequence[Boxes], found: Sequence[Detections]) -> dict[str, float]:
    """Means over the classes that have an object: over ten IoUs from 0.5, at 0.5 and at 0.75."""
    from faster_coco_eval import COCO, COCOeval_faster

    named = [each.labels for each in truths] + [each.labels for each in found]
    labels = np.unique(np.concatenate(named)).tolist()

    def as_coco(images: Sequence[Any], name: str, values: Sequence[np.ndarray]) -> Any:
        objects = [
            {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            | {"iscrowd": 0, name: value}
            for image, (own, extra) in enumerate(zip(images, values, strict=True))
            for box, label, value in zip(
                own.xywh.tolist(), own.labels.tolist(), extra.tolist(), strict=True
            )
        ]
        return COCO(
            {
                "images": [{"id": image} for image in range(len(images))],
                "categories": [{"id": label} for label in labels],
                # From 1, since the evaluation takes an id of 0 for no match.
                "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
            }
        )

    evaluation = COCOeval_faster(
        as_coco(truths, "iscrowd", [each.is_crowd.astype(int) for each in truths]),
        as_coco(found, "score", [each.scores for each in found]),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(zip(("map", "ap50", "ap75"), map(float, evaluation.stats), strict=False))


def confusion(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Pixels by true class and predicted class, without the ignored ones."""
    pairs = (truth.long() * classes + predicted)[truth != IGNORED]
    return torch.bincount(pairs, minlength=classes**2).view(classes, classes)


def overlap_scores(counts: Tensor) -> dict[str, float]:
    """The mean IoU over the classes that the masks hold, and the share of right pixels."""
    counts = counts.cpu().double()
    right, true, predicted = counts.diag(), counts.sum(1), counts.sum(0)
    overlaps = (right / (true + predicted - right))[true > 0]
    return {"miou": overlaps.mean().item(), "pixel_acc": (right.sum() / true.sum()).item()}
