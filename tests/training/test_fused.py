"""The fused kernels give the answers of the modules that they were traced from.

Without a GPU they run in Triton's interpreter, which has no bfloat16.
"""

import copy
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from archferry.networks.fused.run import Fused
from archferry.networks.genotype import OPERATIONS
from archferry.networks.operations import DropPath, Node, SearchNorm, make_operation
from archferry.networks.relaxation import EDGES
from archferry.networks.supernet import Supernet
from archferry.spaces.architecture import Architecture

pytest.importorskip("triton")
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")
NB201 = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|none~1|skip_connect~2|"
EXACT = 1e-6
"""In float64. The kernels hold the norm's epsilon in float32."""


class Maps(nn.Module):
    def __init__(self, module, method):
        super().__init__()
        self.module, self.method = module, method

    def forward(self, *inputs):
        return self.method(self.module, *inputs)


def errors(network, x, gates=None, chosen=None, dtype=torch.float64):
    """The relative error of every output, gradient and running statistic."""

    def results(module, fused):
        real = torch.promote_types(dtype, torch.float32) if fused else torch.float64
        module = copy.deepcopy(module).to(DEVICE, real, memory_format=torch.channels_last)
        given = [part for part in (x, gates) if part is not None]
        inputs = [p.detach().to(DEVICE, real).requires_grad_(p.requires_grad) for p in given]
        draw = [] if chosen is None else [chosen.to(DEVICE)]
        maps = Fused(dtype)(module.forward, *inputs, *draw) if fused else module(*inputs, *draw)
        generator = torch.Generator().manual_seed(0)
        sum((y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in maps).backward()
        found = {f"output {index}": y for index, y in enumerate(maps)}
        found |= {f"input {index}": part.grad for index, part in enumerate(inputs)}
        found |= {name: weight.grad for name, weight in module.named_parameters()}
        found |= {name: value for name, value in module.named_buffers() if "running" in name}
        return {name: value.detach().double() for name, value in found.items() if value is not None}

    ours, plain = results(network, True), results(network, False)
    assert plain.keys() <= ours.keys()
    assert not any(ours[name].any() for name in ours.keys() - plain.keys())
    return {
        name: ((ours[name] - value).norm() / value.norm().clamp(min=1e-3)).item()
        for name, value in plain.items()
    }


def assert_below(found, limit):
    assert {name: error for name, error in found.items() if not error < limit} == {}


def randomised(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, std=0.3)
    return module


def images(*shape):
    """Values that bfloat16 holds exactly, so that its ReLUs and maxima are those of float64."""
    return torch.randn(shape).bfloat16().float().requires_grad_()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def dirty_arena():
    """A CPU's fresh memory is often zeros, which would hide a stray read. This makes it NaN."""
    torch.use_deterministic_algorithms(DEVICE == "cpu")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", [*OPERATIONS[1:], "nor_conv_1x1", "nor_conv_3x3"])
@pytest.mark.parametrize(
    ("dtype", "shape", "limit"),
    [
        pytest.param(torch.float64, (3, 6, 5, 7), EXACT, id="float64"),
        pytest.param(torch.bfloat16, (48, 36, 33, 32), 0.08, id="bfloat16", marks=needs_gpu),
    ],
)
def test_every_operation(name, stride, dtype, shape, limit):
    operation = randomised(make_operation(name, shape[1], stride))
    after = make_operation("avg_pool_3x3", shape[1])  # Or the identity would leave nothing to run.
    network = Maps(operation, lambda operation, x: [after(Node(operation(Node(x))))])
    assert_below(errors(network, images(*shape), dtype=dtype), limit)


@settings(max_examples=20)
@given(
    name=st.sampled_from([*OPERATIONS[1:], "nor_conv_3x3"]),
    stride=st.sampled_from([1, 2]),
    shape=st.tuples(st.integers(4, 6), st.integers(2, 9), st.integers(1, 19), st.integers(1, 3)),
)
def test_any_size_of_map(name, stride, shape):
    torch.manual_seed(0)
    operation = randomised(make_operation(name, shape[1], stride))
    network = Maps(operation, lambda operation, x: [(y := operation(Node(x))) + y])
    assert_below(errors(network, images(*shape)), 100 * EXACT)


def test_many_tiles_and_blocks_of_channels():
    layers = nn.ModuleList(make_operation(name, 68) for name in ("nor_conv_1x1", "dil_conv_3x3"))
    network = Maps(randomised(layers), lambda layers, x: [layers[1](Node(layers[0](Node(x))))])
    assert_below(errors(network, images(3, 68, 9, 11)), EXACT)


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        (NB201, "quick"),
        ("|none~0|+|none~0|none~1|+|skip_connect~0|none~1|nor_conv_1x1~2|", "quick"),
        ("darts-v2", "imagenet"),
    ],
)
def test_whole_backbones(text, scale):
    architecture = Architecture.parse(text)
    backbone = randomised(architecture.backbone(architecture.size(scale, 3, 4), 3))
    side = 21 if scale == "imagenet" else 5
    x = images(3, 3, side, side + 2).detach()
    assert_below(errors(Maps(backbone, lambda backbone, x: backbone(x)), x), 100 * EXACT)


def test_dead_edges_get_no_gradient():
    architecture = Architecture.parse(
        "|nor_conv_3x3~0|+|none~0|none~1|+|skip_connect~0|none~1|none~2|"
    )
    backbone = architecture.backbone(architecture.size("quick", 3, 4), 3).to(DEVICE, torch.float64)
    Fused(torch.float64)(backbone.forward, torch.randn(2, 3, 4, 4).to(DEVICE))[-1].sum().backward()
    unmoved = {name for name, weight in backbone.named_parameters() if weight.grad is None}
    assert unmoved == {name for name, _ in backbone.named_parameters() if "operations" in name}


def test_a_pass_without_gradients_gives_the_same_maps():
    layers = nn.ModuleList(make_operation("sep_conv_3x3", 4, 1, SearchNorm) for _ in range(2))
    network = Maps(layers, lambda layers, x: [layers[1](Node(layers[0](Node(x)))) + x])
    x = torch.randn(2, 4, 5, 5, dtype=torch.float64, device=DEVICE)
    with torch.no_grad():
        ours = Fused(torch.float64)(network.to(x).forward, x)
        torch.testing.assert_close(ours, network(x), rtol=EXACT, atol=EXACT)


def test_drop_path_drops_whole_images(monkeypatch):
    factors = torch.tensor([0.0, 2.0, 2.0, 0.0], device=DEVICE)
    monkeypatch.setattr(DropPath, "factors", lambda _, shape, __: factors.view(shape))
    for name in ("dil_conv_3x3", "max_pool_3x3"):
        layers = nn.ModuleList([randomised(make_operation(name, 4)), DropPath()])
        layers[1].rate = 0.5
        network = Maps(layers, lambda layers, x: [layers[1](layers[0](Node(x))) + x])
        assert_below(errors(network, images(4, 4, 3, 5)), EXACT)


def test_a_mixture_of_every_operation():
    def mix(layers, x, gates):
        node = Node(x)
        outputs = [layer(node, gate) for layer, gate in zip(layers, gates[0], strict=True)]
        return [sum(outputs[1:], outputs[0])]

    layers = nn.ModuleList(make_operation(name, 4, 1, SearchNorm) for name in OPERATIONS[1:])
    gates = torch.rand(1, len(layers), requires_grad=True)
    assert_below(errors(Maps(layers, mix), images(2, 4, 5, 5), gates), EXACT)


@pytest.mark.parametrize("step", ["weights", "architecture"])
def test_a_supernet_runs_what_was_drawn(step):
    supernet = Supernet(2, 2, 3, 5, 5)
    supernet.requires_grad_(step == "weights")
    chosen = torch.randperm(2 * len(EDGES)).view(2, -1) % len(OPERATIONS)
    gates = torch.ones(*chosen.shape, len(OPERATIONS), requires_grad=step == "architecture")
    x = images(3, 6, 5, 5).requires_grad_(step == "weights")
    assert_below(errors(Maps(supernet, Supernet._maps), x, gates, chosen), 100 * EXACT)
