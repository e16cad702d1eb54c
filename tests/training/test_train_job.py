import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import archferry
from archferry import InputError, RunError
from archferry.core.run_folder import RunFolder
from archferry.jobs.train import TrainSettings, run_train
from archferry.trainers.classification import ClassificationTrainer
from archferry.trainers.recipes import RECIPES, Recipe

CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|nor_conv_1x1~2|"


class Stop(Exception):
    pass


def weights(run):
    return RunFolder(run).load_checkpoint()["trainer"]["network"]


def test_training_learns_and_the_saved_network_gives_the_reported_score(tmp_path):
    from archferry.data.load import load_images

    run = archferry.train(CELL, "digits", tmp_path, epochs=5, channels=8, device="cpu")
    assert run.epochs["test_acc"].notna().tolist() == [False] * 4 + [True]
    assert run.final["test_acc"] > 0.8
    data = load_images("digits")
    images = torch.tensor(data.test.read(data.geometry)).permute(0, 3, 1, 2) / 255
    predicted = archferry.load_classifier(tmp_path)(images).argmax(1).numpy()
    assert (predicted == data.test.labels).mean() == pytest.approx(run.final["test_acc"])


@settings(max_examples=3)
@given(st.sampled_from(["cifar", "imagenet"]), st.sets(st.integers(1, 3), min_size=1))
def test_any_interruptions_give_the_unbroken_result(stripes, recipe, stops):
    with tempfile.TemporaryDirectory() as name:
        folder, seen = Path(name), []
        np.savez(folder / "data.npz", **dict(zip(("images", "labels"), stripes(30), strict=True)))
        job = TrainSettings.create(
            architecture="adaptnas",
            data=folder / "data.npz",
            **{"recipe": recipe, "epochs": 3, "cells": 3, "channels": 4, "batch_size": 12},
            device="cpu",
        )

        def on_step(row):
            seen.append(row["epoch"])
            assert len(RunFolder(folder / "broken").load_checkpoint()["rows"]) == row["epoch"]
            if row["epoch"] in stops:
                raise Stop

        for _ in stops:
            with pytest.raises(Stop):
                run_train(job, folder / "broken", on_step)
        runs = [run_train(job, folder / "broken", on_step), run_train(job, folder / "whole")]
        assert seen == [1, 2, 3]
        torch.testing.assert_close(weights(runs[0].path), weights(runs[1].path), rtol=0, atol=0)
        first, second = (pd.read_parquet(run.path / "epochs.parquet") for run in runs)
        assert first.drop(columns="seconds").equals(second.drop(columns="seconds"))


def test_more_epochs_extend_a_run_and_other_changes_are_refused(npz, tmp_path, tiny_training):
    data, out = npz("data"), tmp_path / "run"
    first = archferry.train(CELL, data, out, **tiny_training)
    longer = archferry.train(CELL, data, out, **tiny_training | {"epochs": 3})
    assert (longer.rows[:2], len(longer.rows)) == (first.rows, 3)
    with pytest.raises(InputError, match="seed was 0, now 1"):
        archferry.train(CELL, data, out, seed=1, **tiny_training | {"epochs": 3})
    with pytest.raises(InputError, match="other contents"):
        archferry.train(CELL, npz("data", seed=1), out, **tiny_training | {"epochs": 3})


def test_test_images_and_streaming_change_no_weight(npz, tmp_path, tiny_training):
    npz("train")
    for seed, resident_gb in ((1, 4), (2, 0)):
        npz("test", seed=seed)
        out = tmp_path / f"run{seed}"
        archferry.train(CELL, tmp_path, out, resident_gb=resident_gb, **tiny_training)
    torch.testing.assert_close(
        weights(tmp_path / "run1"), weights(tmp_path / "run2"), rtol=0, atol=0
    )


def test_training_leaves_the_callers_random_state_alone(npz, tmp_path, tiny_training):
    before = torch.get_rng_state()
    archferry.train(CELL, npz("data"), tmp_path / "run", **tiny_training)
    assert torch.equal(torch.get_rng_state(), before)


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(
    npz, tmp_path, tiny_training, monkeypatch
):
    monkeypatch.setattr(Recipe, "learning_rate_at", lambda _, done: 0.1 if done < 1 else 1e38)
    with pytest.raises(RunError, match=r"epoch 2\. The checkpoint of epoch 1 is kept"):
        archferry.train(CELL, npz("data"), tmp_path / "run", **tiny_training)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())
    assert len(pd.read_parquet(tmp_path / "run" / "epochs.parquet")) == 1


def test_out_of_memory_names_the_setting_to_lower(npz, tmp_path, tiny_training, monkeypatch):
    monkeypatch.setattr(ClassificationTrainer, "loss", lambda *_: torch.empty(2**58))
    with pytest.raises(RunError, match=r"Out of memory\. Lower micro_batch_size"):
        archferry.train(CELL, npz("data"), tmp_path / "run", **tiny_training)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet"], "'resnet' is not an architecture"),
        (["|none~0|"], "not a NAS-Bench-201 cell"),
        (["."], "has no architecture.json"),
        ([CELL, "--set", "cells=4"], "multiple of 3"),
        ([CELL, "--recipe", "fast"], "Unknown recipe 'fast'"),
        ([CELL], "needs two or more"),
    ],
)
def test_bad_input_is_refused(cli, npz, tmp_path, arguments, message):
    unlabelled = npz("data", {"labels": None})
    result = cli("train", arguments[0], unlabelled, "--out", tmp_path / "run", *arguments[1:])
    assert (result.code, (tmp_path / "run").exists()) == (2, False)
    assert message in result.err


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("nb201", {0: 0.1, 4: 0.075, 6: 0.05, 12: 0}),
        ("cifar", {0: 0.025, 300: 0.0125, 600: 0}),
        ("imagenet", {0: 0, 2.5: 0.25 * 0.99 / 2, 5: 0.245, 125: 0.125, 250: 0}),
    ],
)
def test_learning_rate_curves(name, rates):
    recipe = Recipe.create(recipe=name)
    assert {epoch: recipe.learning_rate_at(epoch) for epoch in rates} == pytest.approx(rates)


@pytest.mark.parametrize("name", RECIPES)
def test_a_setting_overrides_its_recipe(name):
    assert Recipe.create(recipe=name, epochs=7).epochs == 7


def test_a_larger_test_split_than_the_searchs_is_warned_of(npz, tmp_path, caplog):
    images, found, short = npz("stripes"), tmp_path / "found", {"epochs": 1, "device": "cpu"}
    archferry.search(images, searcher="random", budget=1, out=found, **short)
    for share, warns in ((0.1, False), (0.3, True)):
        archferry.train(found, images, tmp_path / str(share), test_fraction=share, **short)
        assert ("chose the architecture" in caplog.text) is warns
