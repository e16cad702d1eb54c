import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from archferry.data.batches import Batch
from archferry.networks.genotype import OPERATIONS
from archferry.networks.relaxation import EDGES
from archferry.trainers.distance import a_distance
from archferry.trainers.loop import fit
from archferry.trainers.recipes import SearchRecipe

GAMMA = 0.5  # Of the cosine schedule, half way.


def flat_gradient(loss, module):
    parameters = list(module.parameters())
    found = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def paper_losses(trainer, pair, plan):
    """L_S, L_T and L_d, each on its own and with no gradient reversal."""
    network, (source, target) = trainer.network, pair
    images = [scale(part.images) for scale, part in zip(network.standardisers, pair, strict=True)]
    features = network.supernet(*images, plan)
    source_logits, target_logits = network.classifier(features).chunk(2)
    says_source, says_target = network.discriminator(features).chunk(2)
    return (
        cross_entropy(source_logits, source.labels),
        cross_entropy(target_logits, target.labels),
        -(logsigmoid(-says_source).mean() + logsigmoid(says_target).mean()) / 2,
    )


def gradients_of_step(step, modules):
    """What each module's optimiser is handed, before any clipping."""
    seen = {}
    for module in modules:
        for parameter in module.parameters():
            parameter.register_hook(lambda grad, key=parameter: seen.update({key: grad.clone()}))
    step()
    return [
        torch.cat([seen.get(p, torch.zeros_like(p)).flatten() for p in module.parameters()])
        for module in modules
    ]


@pytest.mark.parametrize("step", ["weights", "architecture"])
@pytest.mark.parametrize(
    ("alpha", "target_loss", "relaxation"),
    [
        *[(alpha, "both", "single-path") for alpha in (0, 0.5, 1)],
        (0.25, "architecture", "single-path"),
        (0.5, "both", "mixture"),
    ],
)
def test_gradients_follow_equations_14_to_17(search_trainer, step, alpha, target_loss, relaxation):
    variant = {"alpha": alpha, "target_loss": target_loss, "relaxation": relaxation}
    trainer = search_trainer(tuned=False, gamma_schedule="cosine", epochs=2, **variant)
    network, logits = trainer.network, trainer.architecture
    torch.manual_seed(0)
    pair = [Batch(torch.rand(6, 3, 8, 8), torch.randint(3, (6,))) for _ in range(2)]
    torch.manual_seed(1)
    plan = logits.mixture() if relaxation == "mixture" else logits.sample(temperature=0.1)
    source, target, domain = paper_losses(trainer, pair, plan)
    if step == "weights" and target_loss == "architecture":
        alpha = 1

    def adversarial(module):
        of_source, of_target, of_domain = (
            flat_gradient(loss, module) for loss in (source, target, domain)
        )
        return alpha * (of_source - GAMMA * of_domain) + (1 - alpha) * of_target

    modules = [network.supernet, network.classifier, network.discriminator, logits]
    expected = [
        adversarial(network.supernet),
        flat_gradient(alpha * source + (1 - alpha) * target, network.classifier),
        flat_gradient(domain, network.discriminator),
        adversarial(logits),
    ]
    stepped = modules[:3] if step == "weights" else modules[3:]
    take_step = trainer.weight_step if step == "weights" else trainer.architecture_step
    torch.manual_seed(1)
    found = gradients_of_step(lambda: take_step(pair, 1), modules)
    for module, ours, theirs in zip(modules, found, expected, strict=True):
        assert theirs.any()
        if module in stepped:
            assert (ours - theirs).norm() < 1e-3 * theirs.norm()
        else:
            assert not ours.any()


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("exponential", [0, 0.98661, 0.99991]), ("cosine", [0, 0.5, 1]), ("off", [0, 0, 0])],
)
def test_gamma_schedules(schedule, expected):
    recipe = SearchRecipe.create(gamma_schedule=schedule, epochs=200)
    strengths = [recipe.reversal_strength(epoch) for epoch in (0, 100, 200)]
    assert strengths == pytest.approx(expected, abs=1e-5)


def test_the_paper_preset_has_the_search_settings_of_gdas_and_no_guards():
    recipe = SearchRecipe.create(preset="paper")
    assert (recipe.cells, recipe.channels, recipe.epochs) == (8, 16, 200)
    assert [recipe.temperature(epoch) for epoch in (0, 199)] == pytest.approx([10, 0.1])
    rates = [recipe.learning_rate_at(epoch) for epoch in (0, 100, 200)]
    assert rates == pytest.approx([0.025, 0.013, 0.001])
    assert (recipe.max_parameter_free, recipe.searching_epochs) == (None, range(200))


def test_the_architecture_moves_only_between_warming_up_and_settling(search_trainer):
    trainer = search_trainer(epochs=4, weights_only_share=0.25, settling_share=0.25)
    logits, cell = trainer.architecture.logits, trainer.network.supernet.cells[0].operations
    moved = []
    for epoch in range(4):
        before = logits.detach().clone()
        weights = {name: weight.detach().clone() for name, weight in cell.named_parameters()}
        trainer.train_epoch(epoch)
        moved.append(not torch.equal(logits, before))
    assert moved == [False, True, True, False]
    settled = {
        name.split(".")[0] for name, now in cell.named_parameters() if not now.equal(weights[name])
    }
    likeliest = [OPERATIONS[index] for index in logits[0].argmax(1)]
    edges = zip(EDGES, likeliest, strict=True)
    assert settled == {f"{start}_{end}_{name}" for (start, end), name in edges if "conv" in name}


def test_a_draw_of_only_none_is_survived(search_trainer):
    trainer = search_trainer()
    trainer.architecture.logits.data[..., 0] = 100
    assert fit(trainer)[-1]["source_valid_loss"] == pytest.approx(np.log(3), abs=0.1)


@pytest.mark.parametrize(("labels", "steps"), [("shared", 25), ("rot1", 25), ("rot4", 12)])
def test_the_supernet_learns_both_domains(search_trainer, labels, steps):
    settings = {"steps_per_epoch": steps, "channels": 8, "valid_fraction": 0.3}
    final = fit(search_trainer(labels=labels, gamma_schedule="off", **settings))[-1]
    assert min(final["source_valid_acc"], final["target_valid_acc"]) > 0.7


@pytest.mark.parametrize(("gap", "expected"), [(0, 0), (2, 2 * (1 - 2 * 0.1587)), (20, 2)])
def test_a_distance_of_two_gaussians(gap, expected):
    # The best error between unit Gaussians is the normal tail beyond half their gap.
    source, target = np.random.default_rng(0).normal(size=(2, 2000, 3))
    target[:, 0] += gap
    assert a_distance(source, target[:1500]) == pytest.approx(expected, abs=0.08)


def test_a_distance_is_measured_on_held_out_features():
    source, target = np.random.default_rng(0).normal(size=(2, 100, 400))
    assert a_distance(source, target) < 0.3  # On its training data this probe would score 2.
