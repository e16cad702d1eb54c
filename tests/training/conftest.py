import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

TINY_SEARCH = {"epochs": 2, "steps_per_epoch": 2, "batch_size": 8, "channels": 4, "device": "cpu"}
TINY_SEARCH["settling_share"] = 0


@pytest.fixture
def tiny_search():
    return dict(TINY_SEARCH)


@pytest.fixture
def tiny_training():
    return {"epochs": 2, "batch_size": 16, "cells": 3, "channels": 4, "device": "cpu"}


@pytest.fixture(scope="session")
def stripes():
    """Noisy images whose class is the number of stripes. They brighten downwards."""

    def make(count=60, side=8, channels=3, classes=3, seed=0):
        labels = np.arange(count) % classes
        across = np.sin(2 * np.pi * (labels[:, None] + 1) * np.arange(side) / side)
        plain = 60 + 40 * across[:, None, :] + np.linspace(0, 120, side)[:, None]
        noise = np.random.default_rng(seed).integers(-15, 16, (count, side, side, channels))
        return (plain[..., None] + noise).astype(np.uint8), labels

    return make


@pytest.fixture
def npz(tmp_path, stripes):
    """Save stripes as NAME.npz. Arrays that are passed replace theirs; None leaves one out."""

    def save(name, arrays=None, **shape):
        images, labels = stripes(**shape)
        arrays = {"images": images, "labels": labels} | (arrays or {})
        path = tmp_path / f"{name}.npz"
        np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
        return path

    return save


@pytest.fixture
def search_trainer(stripes):
    from archferry.data.arrays import from_arrays
    from archferry.data.image_set import ImageData
    from archferry.trainers.adaptnas import AdaptNasTrainer
    from archferry.trainers.domains import prepare_domains
    from archferry.trainers.execution import Execution
    from archferry.trainers.recipes import SearchRecipe

    def build(execution=None, labels="shared", **settings):
        recipe = SearchRecipe.create(**TINY_SEARCH | settings)
        data = [ImageData("stripes", from_arrays("s", *stripes(seed=seed))) for seed in (0, 1)]
        execution = execution or Execution.choose("cpu", recipe.tuned)
        return AdaptNasTrainer(*prepare_domains(*data, recipe, labels), labels, recipe, execution)

    return build


@pytest.fixture(scope="session")
def shapes():
    """Noisy pictures of a red square and a blue disc: (pixels, mask, [(class, x, y, w, h)])."""

    def draw(count=4, height=64, width=96, seed=0):
        rng = np.random.default_rng(seed)
        for _ in range(count):
            picture = Image.fromarray(rng.integers(90, 140, (height, width, 3), dtype=np.uint8))
            mask, objects = Image.new("L", picture.size), []
            for label, left in zip((1, 2), rng.permutation([0, width // 2]), strict=True):
                side = int(rng.integers(height // 3, min(height, width // 2) - 4))
                x = int(left + rng.integers(width // 2 - side))
                y = int(rng.integers(height - side))
                for canvas, fill in ((picture, ("red", "blue")[label - 1]), (mask, label)):
                    pen = ImageDraw.Draw(canvas)
                    outline = pen.rectangle if label == 1 else pen.ellipse
                    outline([x, y, x + side - 1, y + side - 1], fill)
                objects.append((label, x, y, side, side))
            yield picture, mask, objects

    return draw


@pytest.fixture(scope="session")
def coco_folder(shapes):
    """Shapes in COCO's layout. Each split is given as its name and the seed of its pictures."""

    def write(root, count=4, **splits):
        (root / "annotations").mkdir(parents=True)
        for split, seed in (splits or {"train": 0}).items():
            (root / f"{split}2017").mkdir()
            content = {"images": [], "annotations": []}
            content["categories"] = [{"id": 40, "name": "disc"}, {"id": 20, "name": "square"}]
            for number, (picture, _, objects) in enumerate(shapes(count, seed=seed), 7):
                picture.save(root / f"{split}2017" / f"{number}.png")
                size = {"width": picture.width, "height": picture.height}
                content["images"].append({"id": number, "file_name": f"{number}.png", **size})
                content["annotations"] += [
                    {"image_id": number, "category_id": 20 * label, "bbox": box, "iscrowd": 0}
                    for label, *box in objects
                ]
            (root / f"annotations/instances_{split}2017.json").write_text(json.dumps(content))
        return root

    return write


@pytest.fixture(scope="session")
def mask_folder(shapes):
    """Shapes in `train` and `trainannot` folders, with splits as for `coco_folder`."""

    def write(root, count=4, **splits):
        for split, seed in (splits or {"train": 0}).items():
            for folder, part in ((root / split, 0), (root / f"{split}annot", 1)):
                folder.mkdir(parents=True)
                for number, drawn in enumerate(shapes(count, seed=seed)):
                    drawn[part].save(folder / f"{number}.png")
        return root

    return write
