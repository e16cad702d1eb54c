import numpy as np
import pytest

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
