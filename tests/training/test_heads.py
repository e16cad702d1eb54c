"""The detector, BiSeNet, group normalisation, the metrics and CATCH's recipes."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional
from torchvision.ops import MultiScaleRoIAlign

from archferry import InputError
from archferry.data.coco import Boxes
from archferry.data.stores import Geometry
from archferry.networks import boxes
from archferry.networks.boxes import Truth
from archferry.networks.detector import PyramidPool
from archferry.spaces.architecture import Architecture
from archferry.trainers.blueprint import Blueprint
from archferry.trainers.metrics import Detections, average_precisions, confusion, overlap_scores
from archferry.trainers.recipes import Recipe

RESIDUAL = "Residual(width=8, stages=[1, 1, 1, 1], channels=[1, 1, 1, 1])"
CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|nor_conv_1x1~2|"
SMALL_CELLS = {"cells": 3, "channels": 4}


def build(kind, text=RESIDUAL, **settings):
    torch.manual_seed(0)
    recipe = Recipe.create(recipe=f"quick-{kind}", head_width=8, **settings)
    blueprint = Blueprint.of(Architecture.parse(text), recipe, Geometry(3, 64, 96), "abc")
    return blueprint.build(auxiliary=True)


def truth(corners=(), labels=(), crowds=()):
    corners, crowds = (torch.tensor(each).float().view(-1, 4) for each in (corners, crowds))
    return Truth(corners, torch.tensor(labels).long(), crowds, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("text", "settings", "strides"),
    [
        (RESIDUAL, {}, (4, 8, 16, 32)),
        (CELL, SMALL_CELLS, (4, 8, 16)),
        ("darts-v2", SMALL_CELLS | {"norm": "batch"}, (4, 8, 16)),
        ("adaptnas", SMALL_CELLS | {"scale": "imagenet"}, (8, 16, 32)),
    ],
)
def test_both_heads_train_over_every_backbone(text, settings, strides):
    images = torch.rand(2, 3, 64, 96)
    detector, segmenter = (build(kind, text, **settings) for kind in ("detection", "segmentation"))
    truths = [truth([8, 8, 40, 50], [2], [50, 0, 96, 64]), truth()]
    detector.losses(images, truths).sum().backward()
    sum(logits.square().mean() for logits in segmenter.training_logits(images[:1])).backward()
    for network in (detector, segmenter):
        maps = network.backbone(images)
        assert tuple(96 // each.shape[3] for each in maps) == network.backbone.strides == strides
        gradients = [parameter.grad for parameter in network.parameters()]
        assert all(gradient.isfinite().all() for gradient in gradients)
        assert next(network.backbone.parameters()).grad.any()
    assert [each.shape for each in detector.eval()(images)] == [(2, 100, 4), (2, 100), (2, 100)]
    assert segmenter.eval()(images).shape == (2, 3, 64, 96)


def test_each_stage_asks_for_more_overlap():
    overlaps = [0.45, 0.55, 0.65, 0.75]
    regions = torch.tensor([[0, 0, 100 * overlap, 100] for overlap in overlaps])
    labels = [
        boxes.match(regions, truth([0, 0, 100, 100], [3]), stage.matcher)[0].tolist()
        for stage in build("detection").stages
    ]
    assert labels == [[0, 3, 3, 3], [0, 0, 3, 3], [0, 0, 0, 3]]


def test_each_stage_refines_the_boxes_of_the_one_before():
    detector, pooled = build("detection"), []
    for stage in detector.stages:
        nn.init.zeros_(stage.move.weight)
        stage.move.bias.data = torch.tensor([3.0, 0, 0, 0])
    detector.pool.register_forward_hook(lambda _, inputs, __: pooled.append(inputs[1][0].tolist()))
    maps = [torch.rand(1, 8, 8, 8) for _ in detector.backbone.strides]
    outputs = list(detector.cascade(maps, [torch.tensor([[10.0, 10, 30, 40]])], (64, 96)))
    # A box 20 wide moves by 3/10, 3/20 and 3/30 of its width.
    expected = np.array([[[left, 10, left + 20, 40]] for left in (10, 16, 19, 21)])
    assert np.array(pooled) == pytest.approx(expected[:3])
    assert outputs[-1].refined[0].tolist() == pytest.approx(expected[3])


def test_regions_are_pooled_as_torchvision_pools_them():
    strides = (4, 8, 16, 32)
    maps = {str(stride): torch.rand(2, 3, 512 // stride, 512 // stride) for stride in strides}
    regions = [
        torch.tensor([[3.0, 5, side, side] for side in sides])
        for sides in ((500, 40), (250, 130, 9))
    ]
    expected = MultiScaleRoIAlign(list(maps), 7, 2)(maps, regions, [(512, 512)])
    assert torch.equal(PyramidPool(strides)(list(maps.values()), regions), expected)


def test_a_stages_loss_by_hand():
    stage = build("detection").stages[0]
    regions = torch.tensor([[0.0, 0, 10, 10], [50, 50, 60, 60], [80, 0, 90, 10]])
    found = stage.loss(
        regions, torch.zeros(3, 4), torch.zeros(3, 4), truth([1, 0, 11, 10], [1], [70, 0, 96, 64])
    )
    # The third lies in a crowd. The first should move by a tenth of its width, which is 1 unit.
    assert found.item() == pytest.approx((2 * math.log(4) + 1 / 2) / 3)


def test_sampling_keeps_the_share_of_objects_and_skips_ignored_boxes():
    labels = torch.tensor([1, 2, 1, -1, 0, 0, 0, 0, 0])
    lots = torch.tensor([0.9, 0.2, 0.5, 0.0, 0.8, 0.1, 0.3, 0.7, 0.4])
    assert boxes.sample(labels, lots, 4, 0.25).tolist() == [1, 5, 6, 8]


def test_detections_of_one_class_do_not_overlap():
    from torchvision.ops import box_iou

    with torch.no_grad():
        corners, scores, labels = (
            o[0] for o in build("detection").eval()(torch.rand(1, 3, 64, 96))
        )
    rivals = (labels[:, None] == labels) & (scores > 0) & (scores[:, None] > 0)
    assert torch.equal(scores, scores.sort(descending=True).values)
    assert 0 < (box_iou(corners, corners) * rivals).fill_diagonal_(0).max() <= 0.5


def test_bisenet_fuses_a_spatial_and_a_context_path():
    network, seen = build("segmentation"), {}
    for name in ("spatial_path", "context_path", "fusion", "fusion.mix", "fusion.attention"):
        network.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: seen.update({name: (inputs, output)})
        )
    main, *auxiliary = network.training_logits(torch.rand(2, 3, 64, 96))
    detail, contexts = seen["spatial_path"][1], seen["context_path"][1]
    assert [maps.shape[2:] for maps in (detail, *contexts)] == [(8, 12), (4, 6), (8, 12)]
    assert torch.equal(seen["fusion.mix"][0][0], torch.cat([detail, contexts[1]], 1))
    mixed, weights = seen["fusion.mix"][1], seen["fusion.attention"][1]
    assert weights.shape == (2, 16, 1, 1)
    torch.testing.assert_close(seen["fusion"][1], mixed * (1 + weights))

    def reaches(logits):
        firsts = [next(path.parameters()) for path in (network.spatial_path, network.backbone)]
        found = torch.autograd.grad(logits.sum(), firsts, retain_graph=True, allow_unused=True)
        return [gradient is not None for gradient in found]

    assert list(map(reaches, (main, *auxiliary))) == [[True, True], [False, True], [False, True]]


def test_segmentation_descends_the_main_loss_plus_both_auxiliary_ones(mask_folder, tmp_path):
    from archferry.data.scenes import Scenes
    from archferry.trainers.labelled_data import load_labelled
    from archferry.trainers.plan import Plan

    settings = {"auxiliary_weight": 0.3, "ignore_label": 1, "tuned": False, "device": "cpu"}
    recipe = Recipe.create(recipe="quick-segmentation", head_width=8, **settings)
    data = load_labelled(str(mask_folder(tmp_path)), recipe.kind, recipe.ignore_label)
    plan = Plan(Architecture.parse(RESIDUAL), data, recipe)
    trainer = plan.trainer()
    (batch,) = Scenes(data.train, plan.blueprint.input, "cpu").plain([torch.tensor([0])])
    labels = torch.tensor(batch.scenes[0].labels).long()[None]
    main, first, second = (
        functional.cross_entropy(logits, labels, ignore_index=-1)
        for logits in trainer.network.training_logits(batch.images)
    )
    assert (labels == -1).any()
    torch.testing.assert_close(trainer.loss(batch)[0], main + 0.3 * (first + second))


@pytest.mark.parametrize(("text", "settings"), [(RESIDUAL, {}), ("darts-v2", {"channels": 8})])
def test_group_normalisation_comes_with_standardised_weights(text, settings):
    backbone = build("segmentation", text, **settings).backbone
    layers = list(backbone.modules())
    assert {layer.num_groups for layer in layers if isinstance(layer, nn.GroupNorm)} == {4}
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter.mul_(3).add_(1)
        for layer in (layer for layer in layers if isinstance(layer, nn.Conv2d)):
            filters = layer.weight.flatten(1).numpy()
            assert filters.mean(1) == pytest.approx(0, abs=1e-5)
            assert filters.var(1) == pytest.approx(1, abs=1e-4)


@given(st.integers(0, 2**31))
def test_mean_average_precision_is_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    truths, found, objects, results = [], [], [], []
    for image, count in enumerate([3, 0, *rng.integers(0, 8, 3)]):
        xywh, labels = rng.uniform(5, 80, (count, 4)), rng.integers(0, 3, count)
        truths.append(Boxes(xywh, labels, (rng.random(count) < 0.2) & (image > 0)))
        guesses = np.concatenate(
            [xywh + rng.uniform(-4, 4, xywh.shape), rng.uniform(5, 80, (3, 4))]
        )
        named = np.concatenate([labels, rng.integers(0, 4, 3)])
        found.append(Detections(guesses, rng.random(count + 3).round(1), named))
        for box, label, is_crowd in zip(xywh, labels, truths[-1].is_crowd, strict=True):
            objects.append({"id": len(objects) + 1, "image_id": image, "category_id": 3 * label})
            objects[-1] |= {"bbox": list(box), "area": box[2] * box[3] / 2, "iscrowd": is_crowd}
        results += [
            {"image_id": image, "category_id": 3 * label, "bbox": list(box), "score": score}
            for box, score, label in zip(*found[-1], strict=True)
        ]
    peer = COCO()
    peer.dataset = {"info": {}, "images": [{"id": n} for n in range(5)], "annotations": objects}
    peer.dataset["categories"] = [{"id": 3 * label} for label in range(5)]
    peer.createIndex()
    evaluation = COCOeval(peer, peer.loadRes(results), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    ours = list(average_precisions(truths, found).values())
    assert ours == pytest.approx(evaluation.stats[:3], abs=1e-12)


def test_finding_nothing_scores_zero():
    one = Boxes(np.array([[1.0, 1, 5, 5]]), np.array([0]), np.array([False]))
    nothing = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, dtype=int))
    assert average_precisions([one], [nothing]) == {"map": 0, "ap50": 0, "ap75": 0}


def test_mean_iou_is_that_of_scikit_learn():
    rng = np.random.default_rng(0)
    true, predicted = rng.choice([-1, 0, 1, 3], 500), rng.integers(0, 5, 500)
    scores = overlap_scores(confusion(torch.tensor(true), torch.tensor(predicted), 6))
    true, predicted = true[true >= 0], predicted[true >= 0]
    expected = jaccard_score(true, predicted, labels=[0, 1, 3], average="macro")
    assert scores == pytest.approx({"miou": expected, "pixel_acc": (true == predicted).mean()})


# The appendix's Tables 6 to 8: batch, weight decay, normalisation, and the rate after some epochs.
# (1 + cos x) / 2 is 0.75, 0.5 and 0.25 at a third, a half and two thirds of a run.
TABLES = {
    "imagenet-partial": (1024, 1e-3, "batch", {0: 0, 1: 0.033282, 3: 0.098618, 20: 0.05, 40: 0}),
    "imagenet-full": (512, 4e-5, "batch", {0: 0, 1.5: 0.049995, 80: 0.075, 160: 0.025, 240: 0}),
    "coco-partial": (16, 1e-4, "group", {0: 0.18, 3: 0.135, 4.5: 0.09, 6: 0.045, 9: 0}),
    "coco-full": (
        16,
        1e-4,
        "batch",
        {0: 0.02, 15.9: 0.02, 16: 2e-3, 21.9: 2e-3, 22: 2e-4, 24: 2e-4},
    ),
    "cityscapes-partial": (32, 5e-4, "group", {0: 0, 2.5: 0.009904, 5: 0.019239, 20: 0.01, 40: 0}),
    "cityscapes-full": (16, 1e-4, "sync-batch", {0: 0, 1: 0.004955, 50: 0.013397, 100: 0}),
}


@pytest.mark.parametrize("name", TABLES)
def test_catchs_recipes_follow_its_tables(name):
    recipe, (*values, rates) = Recipe.create(recipe=name), TABLES[name]
    assert [recipe.batch_size, recipe.weight_decay, recipe.norm] == values
    assert (recipe.epochs, recipe.momentum, recipe.nesterov) == (max(rates), 0.9, False)
    assert {at: recipe.learning_rate_at(at) for at in rates} == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "coco-full", "cutout": 0.5}, "cutout has no effect on detection"),
        ({"head_width": 32}, "head_width has no effect on classification"),
        ({"workers": 2, "device": "cuda:1"}, "Workers each take a device"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Recipe.create(**settings)
