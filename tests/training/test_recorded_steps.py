"""A CUDA graph repeats the operations that it recorded, on the same memory, without the host.

So a step that is recorded must do just that every time, which a CPU can check.
"""

from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from archferry.data.arrays import from_arrays
from archferry.data.image_set import ImageData
from archferry.networks.fused import run as fused_run
from archferry.spaces.architecture import Architecture
from archferry.trainers.classification import ClassificationTrainer
from archferry.trainers.execution import Execution
from archferry.trainers.recipes import Recipe

NB201 = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|none~1|nor_conv_3x3~2|"
RESIDUAL = "Residual(width=4, stages=[1, 1, 1, 1], channels=[1, 1, 1, 1])"
HOST_TRANSFERS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


def storages(values):
    return [v.untyped_storage() for v in tree_leaves(values) if isinstance(v, torch.Tensor)]


class Operations(TorchDispatchMode):
    """Each operation's name and numbers, and the memory from before the step that it touches."""

    def __init__(self, arguments):
        super().__init__()
        self.seen, self._own = [], set(storages(arguments))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            numbers = tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))
            lasting = [storage for storage in storages((args, kwargs)) if storage not in self._own]
            self.seen.append((operator.overloadpacket.__name__, numbers, lasting))
            self._own.update(set(storages(result)) - set(lasting))
        return result


@pytest.fixture
def steps(monkeypatch):
    """Every call of each step that a GPU would record, as its operations."""
    calls = defaultdict(list)

    def replay(step, *arguments):
        arguments = tree_map_only(float, torch.tensor, arguments)
        with Operations(arguments) as operations:
            result = step(*arguments)
        calls[step.__name__, *(value is None for value in arguments)].append(operations.seen)
        return result

    def launch(launches, table, buffers):
        buffers[0].normal_()  # The arena. The interpreter would take minutes.

    monkeypatch.setattr(Execution, "replay", lambda *_: replay)
    monkeypatch.setattr(fused_run, "_launch", launch)
    return calls


def assert_can_be_replayed(steps, kinds):
    assert len(steps) == kinds
    for _warm_up, recorded, *later in steps.values():
        assert not HOST_TRANSFERS & {name for name, _, _ in recorded}
        assert later
        for call in later:
            for operation, expected in zip(call, recorded, strict=True):
                assert operation == expected


def execution(fused):
    return Execution(torch.device("cpu"), tuned=True, bfloat16=fused, fused=fused)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("text", "recipe"),
    [(NB201, "nb201"), ("darts-v2", "cifar"), ("darts-v2", "imagenet"), (RESIDUAL, "quick")],
    ids=["nb201", "darts-cifar", "darts-imagenet", "residual"],
)
def test_a_classifiers_step(steps, stripes, text, recipe, fused):
    size = {} if text == RESIDUAL else {"cells": 3, "channels": 4}
    recipe = Recipe.create(recipe=recipe, batch_size=4, image_size=32, **size)
    data = ImageData("stripes", from_arrays("s", *stripes(count=8, side=32)))
    trainer = ClassificationTrainer(Architecture.parse(text), data, recipe, execution(fused))
    for epoch in range(2):
        trainer.train_epoch(epoch)
    assert_can_be_replayed(steps, kinds=1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"relaxation": "mixture"}, {"labels": "rot4", "alpha": 1}],
    ids=["single-path", "mixture", "rot4"],
)
def test_both_steps_of_a_search(steps, search_trainer, settings):
    trainer = search_trainer(execution(fused=True), **settings)
    for epoch in range(2):
        trainer.train_epoch(epoch)
    assert_can_be_replayed(steps, kinds=2)
