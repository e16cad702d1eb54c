import json

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from archferry.networks.classifier import AuxiliaryHead, Classifier
from archferry.networks.cost import count_parameters
from archferry.networks.depthwise import average_pool
from archferry.networks.genotype import OPERATIONS, Genotype
from archferry.networks.operations import DropPath, Node, make_operation
from archferry.networks.relaxation import ArchitectureParameters
from archferry.networks.supernet import Supernet
from archferry.spaces.architecture import Architecture

CELL = "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|"
CONV = "nor_conv_3x3"
EVERY_OPERATION = [(name, position // 2 % 2) for position, name in enumerate(OPERATIONS)]
NOTHING = [("none", 0), ("none", 1)] * 4
NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


# Parameters are from DARTS's logs and the NAS-Bench-201 tables; the rest are worked out by layer.
@pytest.mark.parametrize(
    ("architecture", "scale", "params", "macs"),
    [
        ("darts-v2", "cifar", 3_349_342, 528_359_040),
        ("darts-v2", "imagenet", 4_718_752, 529_911_552),
        ("adaptnas", "cifar", 3_995_398, 634_720_896),
        ("adaptnas", "imagenet", 5_510_080, 622_570_944),
        (CELL.format(*["none"] * 6), "cifar", 73_306, 7_783_040),
        (CELL.format(CONV, CONV, *["none"] * 3, "avg_pool_3x3"), "cifar", 559_386, 78_561_920),
        (CELL.format(*[CONV] * 6), "cifar", 1_531_546, 220_119_680),
    ],
)
def test_known_costs(cli, architecture, scale, params, macs):
    facts = json.loads(cli("inspect", architecture, "--scale", scale, "--json").out)
    assert (facts["params"], facts["macs"]) == (params, macs)


def test_backbone_params_leave_out_the_classifier(cli):
    assert f"backbone_params  {3_349_342 - (576 + 1) * 10:,}" in cli("inspect", "darts-v2").out


def test_supernet_and_auxiliary_heads_have_the_published_sizes():
    with torch.device("meta"):
        supernet = Supernet(8, 16, 3, 32, 32)
        assert count_parameters(supernet) + (supernet.features + 1) * 10 == 1_930_618
        assert count_parameters(ArchitectureParameters()) == 224
        assert count_parameters(AuxiliaryHead(576, 10)) == 476_426
        assert count_parameters(AuxiliaryHead(768, 1000)) == 1_262_312


@pytest.mark.parametrize(("side", "stride"), [(8, 3), (7, 2)])
def test_the_auxiliary_head_pools_as_published(side, stride):
    head, features = AuxiliaryHead(4, 3), torch.randn(5, 4, side, side)
    expected = head.layers(functional.avg_pool2d(features.relu(), 5, stride))
    torch.testing.assert_close(head(features), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        (str(Genotype.of_cells(EVERY_OPERATION, EVERY_OPERATION)), "quick"),
        (str(Genotype.of_cells(EVERY_OPERATION, EVERY_OPERATION)), "imagenet"),
        (str(Genotype.of_cells(NOTHING, NOTHING)), "quick"),
        (CELL.format("none", "avg_pool_3x3", CONV, "skip_connect", "nor_conv_1x1", CONV), "quick"),
        (CELL.format(*["none"] * 6), "quick"),
    ],
    ids=["darts", "darts-imagenet", "darts-none", "nb201", "nb201-none"],
)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 47)])
def test_backbones_give_what_they_declare_at_any_size(text, scale, shape):
    architecture = Architecture.parse(text)
    backbone = architecture.backbone(architecture.size(scale, 3, 5), shape[0])
    images = torch.rand(2, *shape)
    declared = [
        (2, channels, -(-shape[1] // stride), -(-shape[2] // stride))
        for channels, stride in zip(backbone.channels, backbone.strides, strict=True)
    ]
    assert [maps.shape for maps in backbone(images)] == declared
    network = Classifier(backbone, 4, [0.5] * shape[0], [0.2] * shape[0], auxiliary=True)
    sum(logits.sum() for logits in network.training_logits(images) if logits is not None).backward()
    assert network.head.weight.grad.isfinite().all()


def test_a_strided_skip_reads_even_and_odd_pixels():
    operation, x = make_operation("skip_connect", 4, stride=2), torch.rand(2, 4, 6, 6)
    even, odd = (layer.weight for layer in operation.layers[0].children())
    halves = [functional.conv2d(x[..., ::2, ::2], even), functional.conv2d(x[..., 1::2, 1::2], odd)]
    expected = functional.batch_norm(torch.cat(halves, 1), None, None, training=True)
    torch.testing.assert_close(operation(Node(x)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sides", [(8, 16), (8, 56), (16, 8)])
def test_a_larger_domain_starts_like_the_smaller_and_can_learn_its_detail(sides):
    torch.manual_seed(0)
    supernet, images = Supernet(3, 4, 3, *sides).double(), torch.rand(2, 3, 8, 8).double()
    domains = [functional.interpolate(images, side) for side in sides]
    source, target = supernet(*domains, ArchitectureParameters().double().mixture()).chunk(2)
    torch.testing.assert_close(source, target)
    (source[0] - target[1]).square().sum().backward()
    assert supernet.stem.detail[-1][1].weight.grad.any()


def test_drop_path_drops_whole_images_and_keeps_the_mean():
    drop, x = DropPath(), torch.ones(4000, 2, 1, 1)
    drop.rate = 0.2
    torch.manual_seed(0)
    dropped = drop(x).flatten(1)
    assert dropped.unique(dim=0).tolist() == [[0, 0], [1.25, 1.25]]
    assert dropped.mean().item() == pytest.approx(1, abs=0.03)
    assert drop.eval()(x) is x


def test_off_the_cpu_average_pooling_has_no_channels_last_backward_pass():
    inputs = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.avg_pool2d_backward.default:
                inputs.append(args[1])
            return function(*args, **kwargs or {})

    x = torch.empty(2, 4, 5, 6, device="meta", memory_format=torch.channels_last)
    with Watch():
        pooled = average_pool(x.requires_grad_(), 1)
        pooled.sum().backward()
    assert [each.stride() for each in inputs] == [(120, 30, 6, 1)]
    assert pooled.stride() == (120, 1, 24, 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
@pytest.mark.parametrize("stride", [1, 2])
def test_average_pooling_shares_a_gradient_among_the_pixels_of_its_window(device, stride):
    x = torch.zeros(2, 4, 5, 6).to(device, memory_format=torch.channels_last).requires_grad_()
    average_pool(x, stride)[:, :, 0, 1].sum().backward()
    expected = torch.zeros(2, 4, 5, 6)
    expected[:, :, :2, stride - 1 : stride + 2] = 1 / 6
    torch.testing.assert_close(x.grad.cpu(), expected)
