"""Training, exporting and searching for detection and segmentation."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import jaccard_score
from torchvision.ops import box_iou

import archferry
from archferry import InputError, RunError
from archferry.core.run_folder import RunFolder
from archferry.jobs import export
from archferry.jobs.search_settings import SearchSettings
from archferry.jobs.sweep.plan import SweepPlan
from archferry.jobs.sweep.settings import sweep_settings
from archferry.trainers.supervised import SupervisedTrainer

RESIDUAL = "Residual(width=8, stages=[1, 1, 1, 1], channels=[1, 1, 1, 1])"
CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|nor_conv_1x1~2|"
SMALL = {"image_size": 96, "head_width": 16, "device": "cpu"}
MANUAL = Path(__file__).parents[2] / "docs" / "detection-segmentation.md"


class Stop(Exception):
    pass


def weights(run):
    return RunFolder(run).load_checkpoint()["trainer"]["network"]


@pytest.fixture(scope="module")
def detector(coco_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("detector")
    data = coco_folder(root / "data", train=0, val=0)
    return archferry.train(
        RESIDUAL, data, root / "run", epochs=90, learning_rate=0.1, regions=24, flip=False, **SMALL
    )


@pytest.fixture(scope="module")
def segmenter(mask_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("segmenter")
    data = mask_folder(root / "data", train=0, val=0)
    return archferry.train(RESIDUAL, data, root / "run", epochs=40, **SMALL)


def run_manual_snippets(run, picture, folder, monkeypatch, kind):
    """What the manual's code makes of ``picture``, at twice the size that was trained on."""
    monkeypatch.chdir(folder)
    archferry.export(run.path, "runs/model")
    picture.resize((2 * picture.width, 2 * picture.height), Image.NEAREST).save("photo.jpg", "png")
    common, *own = re.findall(r"^```py\n(.*?)^```", MANUAL.read_text(), re.S | re.M)
    exec(common + own[kind == "segmentation"], names := {})
    assert json.loads(Path("runs/model/model.json").read_text())["kind"] == kind
    return names


def test_a_detector_fits_four_images(detector):
    assert detector.final["valid_ap50"] >= 0.9
    assert detector.final["valid_images"] == 4
    assert RunFolder(detector.path).config["recipe"] == "quick-detection"


def test_the_exported_detector_finds_the_shapes(detector, shapes, tmp_path, monkeypatch):
    picture, _, objects = next(shapes())
    found = run_manual_snippets(detector, picture, tmp_path, monkeypatch, "detection")
    for label, x, y, width, height in objects:
        best = np.flatnonzero(found["labels"] == label - 1)[0]
        drawn = 2 * torch.tensor([[x, y, x + width, y + height]])
        assert box_iou(torch.tensor(found["boxes"][best : best + 1]), drawn) > 0.5
    with torch.no_grad():
        scores = archferry.load_network(detector.path)(torch.tensor(found["batch"]))[1]
    assert found["scores"][:10] == pytest.approx(scores[0, :10].numpy(), abs=1e-4)


def test_an_export_that_finds_other_boxes_is_refused():
    boxes = np.arange(80.0).reshape(1, 20, 4)
    expected = [boxes, np.linspace(1, 0.1, 20)[None], np.zeros((1, 20))]
    assert export._score_difference(expected, [each[:, ::-1] for each in expected], 96) == 0
    for port in range(3):
        with pytest.raises(RunError, match="finds only 0 of the trained one's 20"):
            export._score_difference(
                expected, [e + (n == port) for n, e in enumerate(expected)], 96
            )


def test_a_segmenter_fits_four_images_and_reports_its_true_score(segmenter, shapes):
    pictures, masks, _ = zip(*shapes(), strict=True)
    images = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    predicted = archferry.load_network(segmenter.path)(images).argmax(1)
    expected = jaccard_score(np.ravel(masks), predicted.flatten(), average="macro")
    assert segmenter.final["valid_miou"] == pytest.approx(expected, abs=1e-4)
    assert expected >= 0.7


def test_the_exported_segmenter_finds_the_shapes(segmenter, shapes, tmp_path, monkeypatch):
    picture, mask, _ = next(shapes())
    found = run_manual_snippets(segmenter, picture, tmp_path, monkeypatch, "segmentation")
    assert (found["mask"][::2, ::2] == np.asarray(mask)).mean() > 0.9


def test_runs_of_both_kinds_are_inspected_and_reported(detector, segmenter, cli, tmp_path):
    for run in (detector, segmenter):
        network = archferry.load_network(run.path)
        described = json.loads(cli("inspect", run.path, "--json").out)
        assert described["params"] == sum(parameter.numel() for parameter in network.parameters())
    assert cli("report", detector.path, segmenter.path, "--out", tmp_path / "r.html").code == 0
    page = (tmp_path / "r.html").read_text()
    assert f"mAP after epoch 90 of 90: validation {detector.final['valid_map']:.1%}" in page
    assert f"mIoU after epoch 40 of 40: validation {segmenter.final['valid_miou']:.1%}" in page


@settings(max_examples=3)
@given(st.sampled_from(["coco-full", "cityscapes-partial"]), st.integers(1, 2))
def test_an_interrupted_run_gives_the_unbroken_result(coco_folder, mask_folder, recipe, stop):
    def on_step(row):
        if row["epoch"] == stop:
            raise Stop

    with tempfile.TemporaryDirectory() as name:
        folder, is_boxes = Path(name), recipe == "coco-full"
        data = (coco_folder if is_boxes else mask_folder)(folder / "data", count=3)
        given = SMALL | {"recipe": recipe, "epochs": 3, "zoom": 1.5, "colour_jitter": 0.2}
        given |= {"regions": 16} if is_boxes else {"crop_size": 64}
        with pytest.raises(Stop):
            archferry.train(RESIDUAL, data, folder / "broken", on_step=on_step, **given)
        runs = [archferry.train(RESIDUAL, data, folder / n, **given) for n in ("broken", "whole")]
        torch.testing.assert_close(*(weights(run.path) for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize(("text", "size"), [(RESIDUAL, {}), (CELL, {"cells": 3, "channels": 4})])
def test_a_classifiers_backbone_is_carried_over(text, size, npz, mask_folder, tmp_path):
    source = archferry.train(text, npz("stripes"), tmp_path / "a", epochs=1, device="cpu", **size)
    still = SMALL | {"epochs": 1, "learning_rate": 1e-30, "backbone_from": source.path}
    job = source.path, mask_folder(tmp_path / "data"), tmp_path / "b"
    archferry.train(*job, norm="batch", **still)
    before = dict(archferry.load_classifier(source.path).backbone.named_parameters())
    backbone = archferry.load_network(tmp_path / "b").backbone
    after = dict(getattr(backbone, "body", backbone).named_parameters())
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ([] if text == RESIDUAL else ["stages.0.0.0.weight"])
    with pytest.raises(InputError, match="trained another architecture"):
        archferry.train("darts-v2", job[1], tmp_path / "c", **still)
    shutil.move(source.path, tmp_path / "gone")
    longer = archferry.train(text, *job[1:], norm="batch", **still | {"epochs": 2})
    assert len(longer.rows) == 2


def test_bad_data_and_recipes_are_refused_before_training(cli, coco_folder, tmp_path):
    data, out = coco_folder(tmp_path / "data"), tmp_path / "run"
    (data / "train2017" / "8.png").unlink()
    for arguments, message in [
        ([data], "8.png is missing"),
        ([data, "--recipe", "cityscapes-full"], "recipe is for segmentation"),
        (["digits", "--recipe", "coco-full"], "recipe is for detection"),
    ]:
        result = cli("train", RESIDUAL, *arguments, "--out", out)
        assert (result.code, out.exists()) == (2, False)
        assert message in result.err


def test_an_agent_from_classification_searches_all_three_kinds(
    npz, coco_folder, mask_folder, cli, tmp_path
):
    stripes = npz("stripes", count=40, classes=4)
    common = ["--space", "residual-small", "--epochs", 1, "--device", "cpu", "--budget", 2]
    assert cli("meta-train", stripes, "--subsets", 2, "--out", tmp_path / "a", *common).code == 0
    small = ["--set", "training.image_size=64", "--set", "training.head_width=8"]
    for kind, data, own in [
        ("classification", stripes, []),
        ("detection", coco_folder(tmp_path / "boxes"), [*small, "--set", "training.regions=8"]),
        ("segmentation", mask_folder(tmp_path / "masks"), small),
    ]:
        found, final = tmp_path / kind, tmp_path / f"{kind}-final"
        result = cli("search", data, "--agent", tmp_path / "a", "--out", found, *common, *own)
        assert result.code == 0, result.err
        trials = archferry.read_results(found)
        assert trials["status"].tolist() == ["ok", "ok"]
        best = trials.loc[trials["reward"].idxmax()]
        trained = archferry.train(found, data, final, epochs=1, device="cpu")
        metric = {"classification": "acc", "detection": "map", "segmentation": "miou"}[kind]
        assert trained.final[f"valid_{metric}"] == pytest.approx(best["reward"])
        network = archferry.load_network(final)
        assert sum(parameter.numel() for parameter in network.parameters()) == best["params"]


@pytest.mark.parametrize(
    ("training", "recipe", "epochs"),
    [
        ({"device": "cpu"}, "quick-detection", 60),
        ({"device": "cpu", "epochs": 2}, "quick-detection", 2),
        ({"device": "cuda"}, "coco-partial", 9),
    ],
)
def test_a_searchs_default_recipe(coco_folder, tmp_path, training, recipe, epochs):
    task = archferry.load_task(coco_folder(tmp_path), training=training)
    assert (task.recipe.recipe, task.recipe.epochs) == (recipe, epochs)


def test_train_follows_a_search_unless_told_otherwise(mask_folder, tmp_path, monkeypatch):
    data, scored, evaluate = mask_folder(tmp_path / "data"), [], SupervisedTrainer.evaluate
    monkeypatch.setattr(SupervisedTrainer, "evaluate", lambda t: scored.append(1) or evaluate(t))
    training = SMALL | {"image_size": 64, "ignore_label": 0, "epochs": 3}
    found = tmp_path / "found"
    archferry.search(
        data, out=found, space="residual-small", searcher="random", budget=1, training=training
    )
    assert len(scored) == 1
    for name, own, expected in [
        ("same", {}, (64, 16, 0)),
        ("carried", {"backbone_from": tmp_path / "same"}, (64, 16, 0)),
        ("told", {"image_size": 256, "ignore_label": 255}, (256, 16, 255)),
    ]:
        archferry.train(found, data, tmp_path / name, epochs=1, device="cpu", **own)
        config = RunFolder(tmp_path / name).config
        assert (config["image_size"], config["head_width"], config["ignore_label"]) == expected


def test_a_searchs_settings_are_checked_against_its_data(mask_folder, tmp_path):
    with pytest.raises(InputError, match="regions has no effect on segmentation"):
        SearchSettings.create(task=mask_folder(tmp_path), training={"regions": 16})


def test_a_sweep_ranks_by_the_score_of_its_kind_of_task(coco_folder, mask_folder, tmp_path):
    boxes, masks = coco_folder(tmp_path / "boxes"), mask_folder(tmp_path / "masks")
    training = {"job": "train", "settings": {"architecture": RESIDUAL, "data": boxes}}
    search = {"job": "search", "settings": {"task": masks}, "then": {"full": {"data": "$task"}}}
    plans = [SweepPlan.of(sweep_settings(config, {})) for config in (training, search)]
    assert [plan.metric for plan in plans] == ["valid_map", "full.valid_miou"]
    assert not any(plan.minimizes(plan.metric) for plan in plans)


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Run folders that version 0.1.0 wrote before it had heads, norms or workers to set."""
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_an_earlier_training_exports_and_resumes(format_1):
    assert archferry.export("train", "model")["classes"] == ["0", "1"]
    job, given = ("train", "data.npz", "train"), {"epochs": 2, "channels": 2, "device": "cpu"}
    (first,) = RunFolder("train").load_checkpoint()["rows"]
    with pytest.raises(InputError, match="norm was 'batch', now 'group'"):
        archferry.train(*job, norm="group", **given)
    assert archferry.train(*job, **given).rows[0] == first


def test_an_earlier_search_resumes_and_trains(format_1):
    trained = archferry.train("search", "data.npz", "final", epochs=1, device="cpu")
    given = {"space": "residual-small", "searcher": "random", "epochs": 1, "device": "cpu"}
    study = archferry.search("data.npz", out="search", budget=2, seed=3, **given)
    assert study.trials["arch"].tolist()[:-1] == [trained.architecture.text]
