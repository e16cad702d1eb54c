"""Several workers, or several passes, train what one pass on one device trains."""

import os
import pickle
import socket
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from archferry.spaces.architecture import Architecture
from archferry.trainers.labelled_data import load_labelled, with_splits
from archferry.trainers.loop import fit
from archferry.trainers.plan import Plan
from archferry.trainers.recipes import Recipe, with_recipe_for
from archferry.trainers.team import ALONE, Team

RESIDUAL = "Residual(width=4, stages=[1, 1, 1, 1], channels=[1, 1, 1, 1])"
# Its second node leads nowhere, so some weights get no gradient.
CELL = "|nor_conv_3x3~0|+|nor_conv_1x1~0|none~1|+|skip_connect~0|nor_conv_3x3~1|none~2|"
EXACT = {"epochs": 2, "tuned": False, "learning_rate": 0.02, "batch_size": 5}
DENSE = EXACT | {"image_size": 96, "head_width": 8, "zoom": 1.5, "colour_jitter": 0.2}
NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@given(st.integers(1, 70), st.integers(1, 9), st.none() | st.integers(1, 9))
def test_every_image_goes_to_exactly_one_pass(count, workers, most):
    teams = [Team(rank, workers) for rank in range(workers)]
    scored = [batch for team in teams for batch in team.batches_in_order(count, most or count)]
    assert torch.cat(scored).tolist() == list(range(count))
    if workers <= count:
        shares = [team.parts(count, most) for team in teams]
        parts = [part for share in shares for part in share]
        assert [n for part in parts for n in range(part.start, part.stop)] == list(range(count))
        assert len(set(map(len, shares))) == 1
        assert all(1 <= part.size <= max(2, most or count) for part in parts)


def plan_for(text, data, **settings):
    recipe = Recipe.create(**with_recipe_for(str(data), settings))
    labelled = with_splits(load_labelled(str(data), recipe.kind, recipe.ignore_label), recipe)
    return Plan(Architecture.parse(text), labelled, recipe)


def flat(state):
    return torch.cat([each.flatten().cpu() for each in state.values() if each.is_floating_point()])


def outcome(plan, team=ALONE):
    """How far training moves each weight and running statistic, and the metrics on the way."""
    trainer = plan.trainer(team=team)
    before = flat(trainer.network.state_dict())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        rows = fit(trainer)
    return flat(trainer.network.state_dict()) - before, rows


def assert_same(found, expected):
    """Relative to the whole move, since rounding can tip one ReLU and so change a few gradients."""
    assert (found[0] - expected[0]).norm() < 2e-3 * expected[0].norm()
    for row, other in zip(found[1], expected[1], strict=True):
        assert row | {"seconds": 0} == pytest.approx(other | {"seconds": 0}, abs=1e-3)


WORKER = """
import pickle, runpy, sys
from torch import distributed
test_file, folder, rank = sys.argv[1:]
tests = runpy.run_path(test_file)
distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
team = tests["Team"](int(rank), 2)
with open(f"{folder}/plans", "rb") as plans, open(f"{folder}/{rank}", "wb") as out:
    pickle.dump([tests["outcome"](plan, team=team) for plan in pickle.load(plans)], out)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def test_two_workers_and_accumulation_equal_one_pass(
    device, npz, coco_folder, mask_folder, tmp_path
):
    """Batches of five, and one or three validation images, make every share uneven."""
    stripes, boxes = npz("stripes", count=14), coco_folder(tmp_path / "boxes", count=8)
    varied = EXACT | {"cells": 3, "channels": 4, "flip": True, "cutout": 0.3, "resized_crop": True}
    jobs = [
        (CELL, stripes, varied | {"norm": "group", "colour_jitter": 0.2}, 2),
        (CELL, stripes, varied | {"norm": "sync-batch", "valid_fraction": 0.2}, None),
        (RESIDUAL, boxes, DENSE | {"regions": 16, "valid_fraction": 0.4}, 2),
        (RESIDUAL, mask_folder(tmp_path / "masks", count=6), DENSE | {"crop_size": 64}, 1),
    ]
    jobs = [(text, data, own | {"device": device}, most) for text, data, own, most in jobs]
    split = [plan_for(text, data, **own, micro_batch_size=most) for text, data, own, most in jobs]
    (tmp_path / "plans").write_bytes(pickle.dumps(split))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, "-c", WORKER, __file__, tmp_path]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    workers = [subprocess.Popen([*command, rank], env=variables) for rank in "01"]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (pickle.loads((tmp_path / rank).read_bytes()) for rank in "01")
    for (text, data, own, _), plan, *found in zip(jobs, split, first, second, strict=True):
        whole = outcome(plan_for(text, data, **own))
        for result in (*found, outcome(plan)):
            assert_same(result, whole)


@NEEDS_A_GPU
@pytest.mark.parametrize("norm", ["group", "batch"])
def test_a_gpu_fits_both_heads_on_the_tuned_path(norm, coco_folder, mask_folder, tmp_path):
    wider = RESIDUAL.replace("width=4", "width=8")
    settings = {"device": "cuda", "norm": norm, "epochs": 100, "image_size": 96, "head_width": 16}
    boxes, masks = (
        write(tmp_path / str(n), train=0, val=0)
        for n, write in enumerate((coco_folder, mask_folder))
    )
    assert fit(plan_for(wider, masks, **settings).trainer())[-1]["valid_miou"] >= 0.7
    assert (
        fit(
            plan_for(wider, boxes, learning_rate=0.1, regions=24, flip=False, **settings).trainer()
        )[-1]["valid_ap50"]
        >= 0.5
    )
