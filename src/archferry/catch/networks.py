"""The paper's encoder and evaluator, in plain torch."""

import torch
from torch import Tensor, nn

from archferry.envs.design import Z_SIZE

HIDDEN_WIDTH = 64


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN_WIDTH),
        nn.ReLU(),
        nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
        nn.ReLU(),
        nn.Linear(HIDDEN_WIDTH, outputs),
    )


def product_of_gaussians(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance of the product over the first axis."""
    precisions = variances.clamp(min=1e-7).reciprocal()
    variance = precisions.sum(0).reciprocal()
    return variance * (means * precisions).sum(0), variance


def kl_to_prior(mean: Tensor, variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I))."""
    return 0.5 * (variance + mean**2 - 1 - variance.log()).sum()


class ContextEncoder(nn.Module):
    """The appendix's Algorithm 1: (design, reward) pairs to a Gaussian over z."""

    def __init__(self, design_size: int) -> None:
        super().__init__()
        self.factors = mlp(design_size + 1, 2 * Z_SIZE)

    def forward(self, designs: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor]:
        if not len(rewards):
            return torch.zeros(Z_SIZE), torch.ones(Z_SIZE)
        rewards = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
        means, spreads = self.factors(torch.cat([designs, rewards[:, None]], 1)).chunk(2, dim=1)
        return product_of_gaussians(means, nn.functional.softplus(spreads))


class RewardEvaluator(nn.Module):
    """Predicts the scaled reward of one-hot designs, given z."""

    def __init__(self, design_size: int) -> None:
        super().__init__()
        self.predictor = mlp(design_size + Z_SIZE, 1)

    def forward(self, designs: Tensor, z: Tensor) -> Tensor:
        return self.predictor(torch.cat([designs, z.expand(len(designs), -1)], 1))[:, 0]
