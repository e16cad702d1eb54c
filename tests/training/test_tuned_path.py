"""The tuned path gives the answers of plain float32 PyTorch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import archferry
from archferry.data.arrays import from_arrays
from archferry.data.batches import Batch
from archferry.data.image_set import ImageData
from archferry.networks.depthwise import DepthwiseConv, average_pool
from archferry.networks.operations import conv
from archferry.networks.relaxation import EDGES
from archferry.spaces.architecture import Architecture
from archferry.trainers.classification import ClassificationTrainer
from archferry.trainers.descent import Descent
from archferry.trainers.execution import Execution
from archferry.trainers.recipes import Recipe
from archferry.trainers.sparing_descent import SparingDescent

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NB201 = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|none~1|avg_pool_3x3~2|"
# Rounding flips some ReLUs and maxima, each of which reroutes a gradient. In float64 none flips,
# so there the two paths must agree to the last digits.
TUNED = [
    pytest.param("cpu", torch.float64, 1e-9, id="float64"),
    pytest.param("cpu", torch.float32, 0.02, id="float32"),
    pytest.param("cpu", torch.bfloat16, 0.35, id="bfloat16"),
    pytest.param("cuda", torch.float64, 1e-4, id="cuda-float64", marks=needs_gpu),
    pytest.param("cuda", torch.bfloat16, 0.35, id="cuda-bfloat16", marks=needs_gpu),
]


@pytest.fixture
def precision(request):
    torch.set_default_dtype(torch.promote_types(request.param, torch.float32))
    yield request.param
    torch.set_default_dtype(torch.float32)


def relative_error(ours, plain):
    ours, plain = (torch.cat([part.flatten().double() for part in side]) for side in (ours, plain))
    return ((ours - plain).norm() / plain.norm()).item()


def output_and_gradients(output, inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("stride", [1, 2])
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 20), st.integers(1, 33), st.integers(1, 33)),
    kernel=st.sampled_from([3, 5]),
    dilation=st.sampled_from([1, 2]),
)
def test_depthwise_gradients_equal_pytorchs(dtype, limit, stride, shape, kernel, dilation):
    torch.manual_seed(0)
    layer, x = DepthwiseConv(shape[1], kernel, stride, dilation), torch.randn(shape)
    exact = [x.double().requires_grad_(), layer.weight.detach().double().requires_grad_()]
    fast = x.to(dtype, memory_format=torch.channels_last).requires_grad_()
    convolved = functional.conv2d(*exact, None, stride, layer.padding, dilation, shape[1])
    pooled = functional.avg_pool2d(exact[0], 3, stride, 1, count_include_pad=False)
    ours = output_and_gradients(layer(fast), [fast, layer.weight])
    ours += output_and_gradients(average_pool(fast, stride), [fast])
    plain = output_and_gradients(convolved, exact) + output_and_gradients(pooled, exact[:1])
    for our_part, plain_part in zip(ours, plain, strict=True):
        assert relative_error([our_part], [plain_part]) < limit


@pytest.mark.parametrize("height", [1, 2, 3, 8])
def test_strided_gradients_are_right_on_maps_one_pixel_wide(height):
    for layer in (conv(16, 16, 3, stride=2), DepthwiseConv(16, 3, stride=2, dilation=1)):
        x = torch.randn(3, 16, height, 1)
        plain = functional.conv2d(x, layer.weight, None, 2, 1, groups=layer.groups)
        with torch.autocast("cpu", torch.bfloat16):
            ours = layer(x.to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_())
        assert (
            relative_error(*(output_and_gradients(y, [layer.weight]) for y in (ours, plain))) < 0.02
        )


@pytest.mark.parametrize("channels", [1, 4, 7, 12])
@pytest.mark.parametrize("side", [7, 32])
def test_strided_pointwise_gradients_are_right_with_few_channels(channels, side):
    layer, x = conv(channels, 8, 1, stride=2), torch.randn(32, channels, side, side)
    exact = [x.double().requires_grad_(), layer.weight.detach().double().requires_grad_()]
    fast = x.to(memory_format=torch.channels_last).requires_grad_()
    ours = output_and_gradients(layer(fast), [fast, layer.weight])
    plain = output_and_gradients(functional.conv2d(*exact, stride=2), exact)
    assert relative_error(ours, plain) < 1e-5


def gradients(loss, module):
    loss.backward()
    found = {name: weight.grad for name, weight in module.named_parameters()}
    return {name: grad.cpu() for name, grad in found.items() if grad is not None and grad.any()}


def batch(stripes, device, seed=0, side=8):
    images, labels = (torch.tensor(part, device=device) for part in stripes(32, side, seed=seed))
    return Batch(images.permute(0, 3, 1, 2) / 255, labels)


def execution_for(device, tuned, precision):
    bfloat16 = tuned and precision == torch.bfloat16
    return Execution(torch.device(device), tuned, bfloat16, fused=tuned and device == "cuda")


def assert_agree(tuned, plain, limit):
    assert tuned[0] == pytest.approx(plain[0], rel=limit / 10)
    for ours, theirs in zip(tuned[1:], plain[1:], strict=True):
        assert ours.keys() == theirs.keys()
        assert relative_error(ours.values(), theirs.values()) < limit


@pytest.mark.parametrize(("device", "precision", "limit"), TUNED, indirect=["precision"])
@pytest.mark.parametrize("relaxation", ["single-path", "mixture"])
def test_search_loss_and_gradients(search_trainer, stripes, relaxation, device, precision, limit):
    def run(tuned):
        execution = execution_for(device, tuned, precision)
        trainer = search_trainer(execution, channels=8)
        torch.manual_seed(0)
        logits = trainer.architecture
        plan = logits.mixture() if relaxation == "mixture" else logits.sample(1.0)
        pair = batch(stripes, device), batch(stripes, device, seed=1)
        loss, _ = trainer.objective(pair, plan, 0.5, 0.7)
        return loss.item(), gradients(loss, trainer.network), {"A": logits.logits.grad.cpu()}

    assert_agree(run(tuned=True), run(tuned=False), limit)


@pytest.mark.parametrize(("device", "precision", "limit"), TUNED, indirect=["precision"])
@pytest.mark.parametrize("text", ["adaptnas", NB201], ids=["darts", "nb201"])
def test_training_loss_and_gradients(stripes, text, device, precision, limit):
    def run(tuned):
        recipe = Recipe.create(recipe="cifar", cells=3, channels=8, tuned=tuned)
        execution = execution_for(device, tuned, precision)
        data = ImageData("stripes", from_arrays("s", *stripes(side=16)))
        trainer = ClassificationTrainer(Architecture.parse(text), data, recipe, execution)
        loss, _ = trainer.loss(batch(stripes, device, side=16))
        return loss.item(), gradients(loss, trainer.network)

    assert_agree(run(tuned=True), run(tuned=False), limit)


@pytest.mark.parametrize("precision", [torch.float64], indirect=True)
def test_fused_steps_equal_plain_ones_and_spare_undrawn_operations(
    search_trainer, stripes, precision
):
    def changes(tuned):
        trainer = search_trainer(Execution(torch.device("cpu"), tuned, False), tuned=tuned)
        pair = batch(stripes, "cpu"), batch(stripes, "cpu", seed=1)
        weights = dict(trainer.network.supernet.named_parameters())
        for seed in range(3):
            before = {name: weight.detach().clone() for name, weight in weights.items()}
            torch.manual_seed(seed)
            plan = trainer.architecture.sample(1.0)
            torch.manual_seed(seed)
            trainer.weight_step(pair, 0.5)
        steps = {name: weights[name].detach() - before[name] for name in weights}
        return plan, {name: step for name, step in steps.items() if step.any()}

    (plan, tuned), (_, plain) = changes(tuned=True), changes(tuned=False)
    assert tuned.keys() == plain.keys()
    assert relative_error(tuned.values(), plain.values()) < 1e-6
    moved = {name.split(".")[3] for name in tuned if name.startswith("cells.0.operations")}
    drawn = {
        f"{source}_{node}_{name}"
        for (source, node), edge in zip(EDGES, plan.edges()[0], strict=True)
        for name, _ in edge
    }
    assert moved == {name for name in drawn if "conv" in name}


@pytest.mark.parametrize("precision", [torch.float64], indirect=True)
def test_sparing_descent_takes_a_zero_gradient_for_none(precision):
    def trained(kind):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        layers.to(memory_format=torch.channels_last)
        descent, x = kind(layers.parameters(), Recipe.create()), torch.randn(2, 3, 4, 4)
        for drawn in (0, 1, 1, 2, 0):
            loss = layers[drawn](x).square().mean()
            if kind is SparingDescent:
                loss = loss + sum(0 * layer(x).sum() for layer in layers)
            descent.step(loss, 0.1)
        return [*layers.parameters(), *descent.state_dict()]

    assert relative_error(trained(SparingDescent), trained(Descent)) < 1e-12


def test_a_cpu_without_bfloat16_uses_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert Execution.choose("cpu") == Execution(torch.device("cpu"), tuned=True, bfloat16=False)


@needs_gpu
def test_both_jobs_learn_and_resume_on_a_gpu(tmp_path):
    search = {"device": "cuda", "steps_per_epoch": 100, "gamma_schedule": "off"}
    archferry.adapt("digits", "digits-m", tmp_path / "search", epochs=2, **search)
    found = archferry.adapt("digits", "digits-m", tmp_path / "search", epochs=5, **search)
    assert found.final["source_valid_acc"] > 0.6
    archferry.train(found.path, "digits", tmp_path / "train", device="cuda", epochs=2)
    trained = archferry.train(found.path, "digits", tmp_path / "train", device="cuda", epochs=15)
    assert trained.final["test_acc"] > 0.9
