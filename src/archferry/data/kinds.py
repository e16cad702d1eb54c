"""Which kind of task a data set is for, by its layout. Nothing here decodes an image."""

from pathlib import Path
from typing import Literal

Kind = Literal["classification", "detection", "segmentation"]

SCORES: dict[Kind, str] = {"classification": "acc", "detection": "map", "segmentation": "miou"}
"""The metric by which each kind of network is judged."""
SCORE_TITLES = {"acc": "Accuracy", "map": "mAP", "miou": "mIoU"}


def kinds_of(name: str) -> list[Kind]:
    """A folder may have both boxes and masks."""
    from archferry.data.load import BUILT_IN

    return [*(annotated_paths(name) if name and name not in BUILT_IN else ())] or ["classification"]


def annotated_paths(name: str) -> dict[Kind, Path]:
    """Where the boxes and the masks are: at ``name``, or inside an archive's wrapper there."""
    from archferry.data.coco import find_coco
    from archferry.data.folders import wrapped_in
    from archferry.data.mask_layouts import find_masks

    path = Path(name).expanduser()
    found: dict[Kind, Path] = {}
    if find_coco(path):
        found["detection"] = path
    if find_masks(path):
        found["segmentation"] = path
    inner = None if found else wrapped_in(path)
    return annotated_paths(str(inner)) if inner else found
