"""Fits a small backbone to four training images from scratch, and scores it on the same four.

    python benchmarks/fit_four.py COCO_FOLDER --out runs/fit-boxes
    python benchmarks/fit_four.py CAMVID_FOLDER --out runs/fit-masks --ignore-label 11

The images are the first four of the training split by name. This shows that the heads, losses and
metrics work together on real data, and nothing about accuracy on other images.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import archferry
from archferry.data.kinds import kinds_of

BACKBONE = "Residual(width=16, stages=[1, 1, 1, 1], channels=[1, 1, 1, 1])"
IMAGES = 4


def copy_coco(source: Path, target: Path) -> None:
    content = json.loads((source / "annotations/instances_train2017.json").read_bytes())
    content["images"] = sorted(content["images"], key=lambda image: image["file_name"])[:IMAGES]
    kept = {image["id"] for image in content["images"]}
    content["annotations"] = [each for each in content["annotations"] if each["image_id"] in kept]
    for split in ("train", "val"):
        (target / split).mkdir(parents=True, exist_ok=True)
        (target / split / "instances.json").write_text(json.dumps(content))
        for image in content["images"]:
            name = image["file_name"]
            shutil.copyfile(source / "train2017" / name, target / split / name)


def copy_masks(source: Path, target: Path) -> None:
    for split in ("train", "val"):
        for ending in ("", "annot"):
            (folder := target / f"{split}{ending}").mkdir(parents=True, exist_ok=True)
            for path in sorted((source / f"train{ending}").iterdir())[:IMAGES]:
                shutil.copyfile(path, folder / path.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ignore-label", type=int, default=255)
    arguments = parser.parse_args()
    is_boxes = "detection" in kinds_of(str(arguments.data))
    (copy_coco if is_boxes else copy_masks)(arguments.data, arguments.out / "data")
    names = ["valid_ap50", "valid_map"] if is_boxes else ["valid_miou", "valid_pixel_acc"]

    def show(row: dict) -> None:
        if row["epoch"] % 25 == 0 or row["epoch"] == arguments.epochs:
            scores = ", ".join(f"{name} {row[name]:.3f}" for name in ["train_loss", *names])
            minutes = time.process_time() / 60
            print(f"epoch {row['epoch']}, {minutes:.1f} CPU-minutes: {scores}", flush=True)

    settings = {"epochs": arguments.epochs, "seed": arguments.seed, "device": "cpu"}
    settings["ignore_label"] = arguments.ignore_label
    archferry.train(
        BACKBONE, arguments.out / "data", arguments.out / "run", on_step=show, **settings
    )


if __name__ == "__main__":
    main()
