"""The parts of both CATCH searchers, against hand-worked numbers and independent code."""

import math

import numpy as np
import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from scipy import optimize, stats

import archferry
from archferry.catch.controller import Controller, advantages
from archferry.catch.features import Features
from archferry.catch.kernel import MAX_OBSERVATIONS, PRIOR_SPREAD, Kernel, thinned
from archferry.catch.learner import build_learner
from archferry.catch.module import CONTEXT, CONTEXT_KL, PREDICTIONS, REPLAY
from archferry.catch.networks import kl_to_prior, product_of_gaussians
from archferry.catch.posterior import Posterior
from archferry.catch.replay import Priorities
from archferry.catch.scaling import normal_scores
from archferry.catch.settings import PaperSettings
from archferry.core.space import as_designs
from archferry.spaces.restricted import RestrictedSpace

SMALL = archferry.ChoiceSpace({"a": [0, 1, 2, 3], "b": [0, 1], "c": [0, 1, 2]})


def searched(searcher, budget):
    return archferry.search("nb201/cifar10", searcher=searcher, budget=budget).searcher


def test_product_of_gaussians_and_kl():
    mean, variance = product_of_gaussians(torch.tensor([[0.0], [2.0]]), torch.ones(2, 1))
    assert (mean.item(), variance.item()) == (1, 0.5)
    assert kl_to_prior(mean, variance).item() == pytest.approx(0.5 * (0.5 + math.log(2)))


def test_gae_sums_forward():
    assert advantages(np.zeros((1, 6)), np.ones(1), 0.99, 0.95)[0, 0] == pytest.approx(
        0.73586, 1e-5
    )
    # delta = (0.5 * 2 - 1, 7 - 2), and the first advantage adds 0.5 * 0.5 of the second.
    assert advantages(np.array([[1.0, 2.0]]), np.array([7.0]), 0.5, 0.5).tolist() == [[1.25, 5]]


def test_prioritised_replay():
    priorities = Priorities()
    priorities.add(), priorities.add()
    priorities.update(np.array([0, 1]), np.array([1.0, -9.0]))
    drawn, weights = priorities.draw(4000, 0.5, 1.0, np.random.default_rng(0))
    assert drawn.mean() == pytest.approx(0.75, abs=0.03)
    assert weights == pytest.approx(np.where(drawn, 1 / 3, 1), 1e-5)
    priorities.add()
    assert priorities.values[2] == pytest.approx(9)


def test_scores_follow_ranks_with_ties_and_failures_last():
    expected = stats.zscore(stats.norm.ppf(np.array([2.5, 1, 4, 2.5]) / 5))
    assert normal_scores(np.array([3, np.nan, 1e9, 3])) == pytest.approx(expected)


def test_the_papers_tables_reach_rllib():
    searcher = searched("catch-paper", 19)
    learner = searcher.controller.learner
    config = learner.config
    assert isinstance(learner, PPOTorchLearner)
    assert (config.clip_param, config.gamma, config.lambda_) == (0.2, 0.99, 0.95)
    assert (config.vf_loss_coeff, config.entropy_coeff, config.use_kl_loss) == (1, 0.03, False)
    rates = {name: adam.param_groups[0]["lr"] for name, adam in learner.optimizers.items()}
    assert rates == {"controller": 1e-3, "encoder": 1e-2, "evaluator": 1e-4}
    assert searcher.exploration == pytest.approx(0.5 - 19 * 0.025)


def test_after_41_evaluations_memory_rate_and_exploration():
    searcher = searched("catch-paper", 41)
    assert {len(column) for column in searcher.ppo_batch().values()} == {200}
    rate = searcher.controller.learner.optimizers["controller"].param_groups[0]["lr"]
    assert rate == pytest.approx(1e-3 * 0.99**2)
    assert searcher.exploration == 0
    searcher.begin_task(searcher.space, meta_training=True)
    assert searcher.exploration == 1


def paper_batch():
    searcher = searched("catch-paper", 8)
    designs = torch.from_numpy(searcher.space.one_hot(np.array(searcher.designs)))
    targets, batch = torch.linspace(-3, 3, 8), searcher.ppo_batch()
    batch[CONTEXT] = designs, targets, torch.ones(10)
    batch[REPLAY] = designs, targets, torch.linspace(0.3, 1, 8)
    return searcher.controller, batch


def test_the_loss_is_ppo_plus_huber_plus_kl():
    controller, batch = paper_batch()
    outputs, learner = controller.module.forward_train(batch), controller.learner
    loss = learner.compute_loss_for_module(
        module_id=DEFAULT_MODULE_ID, config=learner.config, batch=batch, fwd_out=outputs
    )
    policy = torch.distributions.Categorical(logits=outputs["action_dist_inputs"])
    ratio, gain = (
        (policy.log_prob(batch["actions"]) - batch["action_logp"]).exp(),
        batch["advantages"],
    )
    expected = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
    expected += (outputs["embeddings"] - batch["value_targets"]).square().mean()
    expected += 0.1 * outputs[CONTEXT_KL] - 0.03 * policy.entropy().mean()
    error = (outputs[PREDICTIONS] - batch[REPLAY][1]).abs()
    expected += (batch[REPLAY][2] * torch.where(error < 1, error**2 / 2, error - 0.5)).mean()
    assert loss.item() == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize("output", ["action_dist_inputs", PREDICTIONS, CONTEXT_KL])
def test_each_loss_reaches_the_encoder(output):
    controller, batch = paper_batch()
    value = controller.module.forward_train(batch)[output].sum()
    gradients = torch.autograd.grad(value, list(controller.module.encoder.parameters()))
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


@pytest.mark.parametrize(
    ("option", "still"),
    [
        ("encoder=false", {"encoder"}),
        ("evaluator=false", {"evaluator"}),
        ("learning=encoder", {"controller", "evaluator"}),
    ],
)
def test_a_part_that_is_switched_off_does_not_learn(option, still):
    before = archferry.Study("nb201", "catch-paper").searcher.controller.weights()
    after = searched(f"catch-paper+{option}", 5).controller.weights()
    moved = {name.split(".")[0] for name in before if (before[name] != after[name]).any()}
    assert moved == {"encoder", "controller", "evaluator"} - still


@given(st.sets(st.sampled_from(list(SMALL.designs())), min_size=1), st.integers(0, 9))
def test_a_masked_action_is_never_drawn(listed, seed):
    space = RestrictedSpace(SMALL, np.array(list(listed)))
    controller = Controller(space, build_learner(space, PaperSettings(), seed))
    with torch.no_grad():
        controller.module.controller[-1].weight *= 100
    episodes = controller.sample(np.ones(10), 64, np.random.default_rng(seed))
    # The environment would repair an illegal action, so the policy's own chances are checked.
    chances = torch.from_numpy(episodes.logits).softmax(2).numpy()
    assert not chances[episodes.observations[..., -4:] == 0].any()
    assert set(as_designs(episodes.designs)) <= listed


def test_a_search_starts_no_ray_and_leaves_torch_as_it_was():
    running, state, threads = ray.is_initialized(), torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        searched("catch", 6)
    assert ray.is_initialized() == running
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads


@pytest.fixture
def observations():
    rng, features = np.random.default_rng(0), Features(archferry.load_space("nb201"), True)
    points = features(features.reference[:30])
    return Kernel.default(features), points, rng.normal(size=(30, 10)) / 4, rng.normal(size=20)


def test_the_closed_forms_equal_a_textbook_gaussian_process(observations):
    kernel, points, basis, targets = observations
    joint = kernel(points, points) + basis @ basis.T

    def inverse(count):
        return np.linalg.inv(joint[:count, :count] + kernel.noise * np.eye(count))

    # Rows 20 to 24 are pending: they count for the variance alone.
    posterior = Posterior(kernel, points[:25], basis[:25], targets)
    mean, spread = posterior.predict(points[25:], basis[25:])
    assert posterior.z == pytest.approx(basis[:20].T @ inverse(20) @ targets, abs=1e-4)
    assert mean == pytest.approx(joint[25:, :20] @ inverse(20) @ targets, abs=1e-4)
    variance = joint[25:, 25:] - joint[25:, :25] @ inverse(25) @ joint[:25, 25:]
    assert spread**2 == pytest.approx(variance.diagonal(), abs=1e-4)


def test_the_kernel_fit_finds_the_optimum_that_scipy_finds(observations):
    kernel, points, basis, targets = observations
    points, basis = points[:20], basis[:20]

    def surprise(log_factors):
        covariance = Kernel(kernel.features, log_factors).noisy(points) + basis @ basis.T
        prior = stats.norm.logpdf(log_factors, scale=PRIOR_SPREAD).sum()
        return -stats.multivariate_normal.logpdf(targets, cov=covariance) - prior

    best = optimize.minimize(surprise, kernel.log_factors, method="Powell")
    assert surprise(kernel.fitted(points, targets, basis, 30).log_factors) < best.fun + 0.01


def test_a_long_history_is_thinned_to_the_best_and_the_latest():
    scores = np.random.default_rng(0).normal(size=5000)
    kept = thinned(scores)
    assert len(set(kept)) == len(kept) <= MAX_OBSERVATIONS
    assert {*np.argsort(-scores)[:100], *range(4900, 5000)} <= set(kept)
