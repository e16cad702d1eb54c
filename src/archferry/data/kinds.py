"""Which kind of task a data set is for, by its layout. Nothing here decodes an image."""

from pathlib import Path
from typing import Literal

Kind = Literal["classification", "detection", "segmentation"]

SCORES: dict[Kind, str] = {"classification": "acc", "detection": "map", "segmentation": "miou"}
"""The metric by which each kind of network is judged."""
SCORE_TITLES = {"acc": "Accuracy", "map": "mAP", "miou": "mIoU"}


def kinds_of(name: str) -> list[Kind]:
    """A folder may have both boxes and masks."""
    from archferry.data.coco import find_coco
    from archferry.data.load import BUILT_IN
    from archferry.data.masks import find_masks

    kinds: list[Kind] = []
    if name and name not in BUILT_IN:
        path = Path(name).expanduser()
        if find_coco(path):
            kinds.append("detection")
        if find_masks(path):
            kinds.append("segmentation")
    return kinds or ["classification"]
