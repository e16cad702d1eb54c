"""From images to a deployable network, within limits."""

import gc
import json
import math
import weakref

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

import archferry
from archferry.networks import deployment
from archferry.networks.classifier import Classifier
from archferry.networks.cost import count_macs, count_parameters
from archferry.spaces.architecture import Architecture
from archferry.spaces.residual import ResidualSpace
from archferry.trainers.plan import Plan


def stripes(vertical, rng):
    lines = np.tile(np.arange(18) // 3 % 2 * 150, (18, 1))
    pixels = (lines if vertical else lines.T)[:12, :, None] + rng.integers(0, 100, (12, 18, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def test_three_commands_give_a_model_that_needs_only_onnxruntime(tmp_path, cli):
    rng, images = np.random.default_rng(0), tmp_path / "images"
    for vertical, name in enumerate(["flat é", "upright"]):
        (images / name).mkdir(parents=True)
        for number in range(60):
            stripes(vertical, rng).save(images / name / f"{number}.png")
    settings = ("--set", "training.channels=4", "--set", "training.batch_size=8")
    search = cli(
        "search",
        images,
        "--out",
        tmp_path / "s",
        "--budget",
        3,
        "--epochs",
        2,
        "--max-params",
        7000,
        *settings,
    )
    assert "meta-trained on the three built-in" in search.err
    assert "Pareto front" in search.out
    cli(
        "train",
        tmp_path / "s",
        images,
        "--out",
        tmp_path / "t",
        "--epochs",
        6,
        "--set",
        "batch_size=8",
    )
    assert cli("export", tmp_path / "t", "--out", tmp_path / "m").code == 0

    model = json.loads((tmp_path / "m" / "model.json").read_text())
    found = json.loads((tmp_path / "s" / "architecture.json").read_text())
    assert model["params"] == found["params"] <= 7000
    size = model["preprocessing"]["width"], model["preprocessing"]["height"]
    fresh = [
        ImageOps.fit(stripes(vertical, rng), size, Image.Resampling.BILINEAR)
        for vertical in (1, 0, 1)
    ]
    batch = np.stack(fresh).transpose(0, 3, 1, 2).astype(np.float32) / 255
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m" / "model.onnx").run(
        None, {"images": batch}
    )
    assert [model["classes"][index] for index in logits.argmax(1)] == [
        "upright",
        "flat é",
        "upright",
    ]
    again = torch.export.load(tmp_path / "m" / "model.pt2").module()(torch.from_numpy(batch))
    assert again.detach().numpy() == pytest.approx(logits, abs=1e-3)
    assert b"archferry/networks" not in (tmp_path / "m" / "model.pt2").read_bytes()

    (tmp_path / "m" / "model.json").write_text("{}")
    assert "another model" in cli("export", tmp_path / "t", "--out", tmp_path / "m").err
    assert "archferry train" in cli("export", tmp_path / "s", "--out", tmp_path / "n").err


EVERY_DARTS_OPERATION = (
    "Genotype(normal={0}, normal_concat=[2, 3, 4, 5], reduce={0}, reduce_concat=[2, 3, 4, 5])"
).format(
    [
        *(("max_pool_3x3", 0), ("avg_pool_3x3", 1), ("skip_connect", 0), ("sep_conv_3x3", 1)),
        *(("sep_conv_5x5", 0), ("dil_conv_3x3", 1), ("dil_conv_5x5", 0), ("skip_connect", 4)),
    ]
)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 47)])
@pytest.mark.parametrize(
    "text",
    [
        "|none~0|+|none~0|none~1|+|none~0|none~1|none~2|",
        "|nor_conv_3x3~0|+|nor_conv_1x1~0|none~1|+|skip_connect~0|avg_pool_3x3~1|nor_conv_1x1~2|",
        EVERY_DARTS_OPERATION,
        "Residual(width=4, stages=[1, 2, 1, 1], channels=[2, 1, 1, 1])",
    ],
    ids=["none", "nb201", "darts", "residual"],
)
def test_every_operation_exports(text, shape):
    architecture = Architecture.parse(text)
    size = architecture.size("quick", *(() if architecture.space == "residual" else (3, 4)))
    network = Classifier(
        architecture.backbone(size, shape[0]), 3, [0.5] * shape[0], [0.2] * shape[0]
    )
    images = torch.rand(3, *shape)
    session = deployment.open_session(deployment.as_onnx(deployment.as_program(network, shape)))
    expected = network(images).detach().numpy()
    assert session.run(None, {"images": images.numpy()})[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "parameters", "macs"),
    [
        ("a", 25_959_200, 4_432_748_544),
        ("b", 32_158_496, 9_792_348_160),
        ("c", 37_031_200, 8_045_420_544),
        ("d", 30_984_224, 4_445_593_600),
    ],
)
def test_catch_nets_equal_table_9(name, parameters, macs, cli):
    assert (
        json.loads(cli("inspect", f"catch-net-{name}", "--json").out)["backbone_params"]
        == parameters
    )
    architecture = Architecture.parse(f"catch-net-{name}")
    with torch.device("meta"):
        backbone = architecture.backbone(architecture.size("imagenet"), 3)
    assert (count_parameters(backbone), count_macs(backbone, 3, 224, 224)) == (parameters, macs)


def test_the_residual_mask_allows_every_pair_of_cuts_and_nothing_else():
    space = ResidualSpace(widths=[8], depths=[4, 7])
    texts = [space.format(design) for design in space.designs()]
    assert len(set(texts)) == math.comb(3, 3) ** 2 + math.comb(6, 3) ** 2
    assert [space.parse(text) for text in texts] == list(space.designs())


def test_candidates_have_the_benchmarks_parameter_counts():
    task = archferry.load_task("digits-m", training={"recipe": "nb201"})
    table = archferry.load_task("nb201/cifar10", reward="params", minimize=True)
    assert task.parameters((3, 3, 0, 0, 0, 0)) == 559_386
    for design in map(tuple, table.designs[::2500]):
        assert task.parameters(design) == table.evaluate(design)


def test_a_search_holds_no_test_images_and_trains_only_pruned_cells():
    task = archferry.load_task("digits")
    assert task.data.test is None
    assert task.space.canonical((3, 3, 3, 3, 0, 0)) == (0, 0, 0, 3, 0, 0)


class Priced(archferry.FunctionTask):
    """Convolutions raise both the reward and the latency."""

    def __init__(self):
        super().__init__(
            archferry.load_space("nb201"), lambda c: 1 + str(c).count("3x3") + str(c).count("conv")
        )
        self.trained = []

    def latency_ms(self, design):
        return 2.0 + 3 * design.count(3) + design.count(2)

    def evaluate(self, design):
        self.trained.append(design)
        return super().evaluate(design)


@pytest.mark.parametrize("searcher", ["catch", "catch-paper", "random", "optuna-tpe"])
def test_rejected_designs_cost_no_evaluation(searcher):
    task = Priced()
    trials = archferry.search(task, searcher=searcher, budget=15, max_latency_ms=3).trials
    assert len(task.trained) == len(trials) == 15
    assert max(map(task.latency_ms, task.trained)) == trials["latency_ms"].max() <= 3


def test_an_impossible_limit_names_the_fastest_found(tmp_path, cli):
    with pytest.raises(archferry.InputError, match="fastest found takes 2 ms"):
        archferry.search(Priced(), max_latency_ms=1, out=tmp_path / "run")
    assert (
        "73,306 parameters"
        in cli("search", "nb201/cifar10", "--max-params", 9, "--out", tmp_path / "run").err
    )
    assert not (tmp_path / "run").exists()


def test_latency_from_another_table_with_a_soft_reward(tmp_path):
    pd.DataFrame({"width": [1, 2, 3, 4], "score": [10, 20, 30, 40]}).to_csv(tmp_path / "a.csv")
    pd.DataFrame({"width": [1, 2, 3, 4], "phone_s": [0.001, 0.004, 0.016, 0.1]}).to_csv(
        tmp_path / "b.csv"
    )
    study = archferry.search(
        tmp_path / "a.csv",
        searcher="random",
        latency_table=tmp_path / "b.csv",
        latency_column="phone_s",
        max_latency_ms=16,
        latency_target_ms=4,
        latency_exponent=-0.5,
    )
    rows = study.trials.sort_values("latency_ms")[["latency_ms", "raw_reward", "reward"]]
    assert rows.to_numpy().tolist() == [[1, 10, 20], [4, 20, 20], [16, 30, 15]]


@pytest.mark.parametrize("space", ["darts", "residual-small"])
def test_an_agent_from_class_subsets_searches_the_whole_set(space, tmp_path, cli):
    training = {"image_size": 8} | ({"channels": 2, "cells": 3} if space == "darts" else {})
    config = {"space": space, "training": training, "epochs": 1, "max_images": 32}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    cli(
        "meta-train",
        "digits",
        "--subsets",
        2,
        "--budget",
        2,
        "--config",
        tmp_path / "c.yaml",
        "--out",
        tmp_path / "a",
    )
    assert list(archferry.read_results(tmp_path / "a")["task"].unique()) == ["digits#0", "digits#1"]
    assert len(archferry.load_task("digits#0").data.classes) == 5
    study = archferry.search("digits", agent=tmp_path / "a", budget=2, out=tmp_path / "s", **config)
    assert list(study.trials["status"]) == ["ok", "ok"]
    assert archferry.meta_train([tmp_path / "s"]).space == study.space.describe()


def test_a_limited_search_extends_exactly(tmp_path):
    def search(budget, out=None):
        return list(
            archferry.search(Priced(), budget=budget, max_latency_ms=6, out=out).trials["arch"]
        )

    search(6, tmp_path)
    assert search(12, tmp_path) == search(12)


def test_a_measured_latency_limit_can_be_impossible():
    tiny = {"training": {"channels": 2, "image_size": 8}, "searcher": "random", "epochs": 1}
    trials = archferry.search("digits", budget=1, max_images=32, max_latency_ms=500, **tiny).trials
    assert 0 < trials["latency_ms"][0] <= 500
    with pytest.raises(archferry.InputError, match="fastest found"):
        archferry.search("digits", max_latency_ms=1e-4, **tiny)


def test_the_trained_space_is_every_cell_that_passes_its_input_on():
    whole, pruned = archferry.load_space("nb201"), archferry.load_task("digits").space
    assert set(pruned.designs()) == {cell for cell in whole.designs() if whole.wiring(cell).paths}


@pytest.mark.parametrize(("workers", "recipe"), [(1, "nb201"), (2, "quick")])
def test_a_macs_workers_get_the_recipe_for_cpus(monkeypatch, workers, recipe):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert archferry.load_task("digits", training={"workers": workers}).recipe.recipe == recipe


@pytest.fixture
def grouped(monkeypatch):
    """A task under group norm, and a function that counts its networks whose weights are held."""
    built, build = [], Plan.trainer

    def watched(plan):
        trainer = build(plan)
        built.append([weakref.ref(weight) for weight in trainer.network.parameters()])
        return trainer

    monkeypatch.setattr(Plan, "trainer", watched)
    training = {"norm": "group", "epochs": 1, "image_size": 8, "device": "cpu"}
    task = archferry.load_task("digits", space="residual-small", training=training, max_images=32)
    gc.disable()
    yield task, lambda: sum(any(weight() is not None for weight in each) for each in built)
    gc.enable()


def test_weights_do_not_pile_up_from_candidate_to_candidate(grouped):
    task, held = grouped
    for _ in range(3):
        task.evaluate(next(task.space.designs()))
    assert held() <= 1


def test_the_time_estimate_hands_the_gpus_memory_back(grouped, monkeypatch):
    (task, held), seen = grouped, []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: seen.append(held()))
    assert task.estimated_seconds() > 0
    assert seen == [0]


@pytest.mark.parametrize(
    "start",
    [
        lambda out: archferry.search("digits", device="cuda:1", workers=2),
        lambda out: archferry.compare(
            "digits", searchers="random", training={"device": "cuda:1"}, out=out
        ),
        lambda out: archferry.sweep("gamma-small", device="cuda:1", out=out),
        lambda out: archferry.train("darts-v2", "digits", out, device="cuda:1", address="auto"),
    ],
    ids=["search", "compare", "sweep", "train"],
)
def test_rays_workers_cannot_be_given_a_numbered_gpu(start, tmp_path, monkeypatch):
    monkeypatch.setattr("archferry.platform.cluster.usable_cpus", lambda: 2)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(archferry.InputError, match="'cuda:1' cannot be named"):
        start(tmp_path / "out")
