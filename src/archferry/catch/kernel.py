"""The covariance of the default evaluator's Gaussian process, and its fit to a task."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from archferry.catch.features import Features

MAX_OBSERVATIONS = 400
"""A longer history is thinned to this, which bounds the time of a proposal."""
_NOISE = 0.15
_OFFSET_VARIANCE = 1.0
PRIOR_SPREAD = 1.0
"""Standard deviation of the log of each fitted value, around its default."""


@dataclass(frozen=True)
class Kernel:
    """amplitude * exp(-sum of relevance_g * squared distance in group g) + a constant."""

    features: Features
    log_factors: np.ndarray
    """Logs of the factors on the defaults: each group's relevance, the amplitude, the noise."""

    @classmethod
    def default(cls, features: Features) -> "Kernel":
        return cls(features, np.zeros(len(features.groups) + 2))

    @property
    def relevance(self) -> np.ndarray:
        return self.features.relevance * np.exp(self.log_factors[:-2])

    @property
    def amplitude(self) -> float:
        return float(np.exp(self.log_factors[-2]))

    @property
    def noise(self) -> float:
        return _NOISE * float(np.exp(self.log_factors[-1]))

    @property
    def variance(self) -> float:
        return self.amplitude + _OFFSET_VARIANCE

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        stretch = np.sqrt(self.relevance, dtype=np.float32)[self.features.group_of]
        similarity = np.exp(-_squared_distances(left * stretch, right * stretch))
        return self.amplitude * similarity + _OFFSET_VARIANCE

    def noisy(self, points: np.ndarray) -> np.ndarray:
        """The covariance of observations at `points`."""
        return self(*[points.astype(np.float64)] * 2) + self.noise * np.eye(len(points))

    def fitted(
        self, points: np.ndarray, targets: np.ndarray, basis: np.ndarray, steps: int
    ) -> "Kernel":
        """Fisher-scoring steps towards the most probable factors.

        The targets also hold `basis @ z` for an unknown, standard normal z.
        """
        points, groups = points.astype(np.float64), self.features.group_of
        parts = [points[:, groups == group] for group in range(len(self.features.groups))]
        distances = np.stack([_squared_distances(part, part) for part in parts])
        identity, explained = np.eye(len(points)), basis @ basis.T + _OFFSET_VARIANCE
        kernel = self
        for _ in range(steps):
            weighted = kernel.relevance[:, None, None] * distances
            signal = kernel.amplitude * np.exp(-weighted.sum(0))
            noise = kernel.noise * identity
            inverse = cho_solve(cho_factor(signal + noise + explained), identity)
            slopes = np.concatenate([-weighted * signal, [signal, noise]])
            solved, whitened = inverse @ targets, inverse @ slopes
            gradient = 0.5 * (slopes @ solved @ solved - np.trace(whitened, axis1=1, axis2=2))
            gradient -= kernel.log_factors / PRIOR_SPREAD**2
            curvature = 0.5 * np.tensordot(whitened, whitened, axes=([1, 2], [2, 1]))
            curvature += np.eye(len(slopes)) / PRIOR_SPREAD**2
            step = np.linalg.solve(curvature, gradient).clip(-0.5, 0.5)
            kernel = Kernel(self.features, kernel.log_factors + step)
        return kernel


def _squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T


def thinned(scores: np.ndarray) -> np.ndarray:
    """Positions to model: the best, the latest, and an even spread over the other ranks."""
    if len(scores) <= MAX_OBSERVATIONS:
        return np.arange(len(scores))
    share = MAX_OBSERVATIONS // 3
    ranked = np.argsort(-scores[:-share], kind="stable")
    spread = np.linspace(share, len(ranked) - 1, share).astype(int)
    return np.concatenate([ranked[:share], ranked[spread], np.arange(len(scores))[-share:]])
