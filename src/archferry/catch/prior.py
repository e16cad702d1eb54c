"""What the source tasks say about a new one: score(m) = mean(m) + basis(m) @ z, z ~ N(0, I)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from archferry.catch.features import Features
from archferry.catch.kernel import Kernel, thinned
from archferry.catch.scaling import normal_scores
from archferry.core.agent import History
from archferry.core.space import Space, as_designs
from archferry.envs.design import Z_SIZE

# The new task is the sources' mean plus a random mix. These are the mix's standard deviations:
# on the mean itself, and on the single sources taken together.
_SPREAD_OF_MEAN = 0.6
_SPREAD_OF_SOURCES = 1.2
_FIT_STEPS = 6


class TaskPrior:
    """`sources` come from `fit_sources`. With none, the mean and the basis are 0."""

    def __init__(self, features: Features, sources: Sequence[dict[str, Any]]) -> None:
        self._predictors = [
            (Kernel(features, s["log_factors"]), features(as_designs(s["designs"])), s["weights"])
            for s in sources
        ]
        self._mixing = np.zeros((len(sources), Z_SIZE))
        self.agreement = 0.0
        """The share of variance that two sources' predictions have in common."""
        if count := len(sources):
            mixing = np.column_stack(
                [
                    np.full(count, _SPREAD_OF_MEAN / count),
                    np.eye(count) * _SPREAD_OF_SOURCES / count**0.5,
                ]
            )
            # z keeps the directions in which the sources' predictions differ most.
            predictions = self._predict(features(features.reference))
            directions = np.linalg.svd(predictions @ mixing, full_matrices=False)[2][:Z_SIZE]
            if count > 1:
                with np.errstate(invalid="ignore", divide="ignore"):
                    correlations = np.corrcoef(predictions.T)[np.triu_indices(count, 1)]
                self.agreement = float(np.nan_to_num(correlations).mean().clip(0, 1) ** 2)
            # A singular vector's sign depends on the machine, and the controller's weights on it.
            largest = np.take_along_axis(directions, np.abs(directions).argmax(1)[:, None], 1)
            self._mixing[:, : len(directions)] = mixing @ (directions * np.sign(largest)).T

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean (n,) and the basis (n, Z_SIZE) at feature vectors."""
        if not self._predictors:
            return np.zeros(len(points)), np.zeros((len(points), Z_SIZE))
        predictions = self._predict(points)
        return predictions.mean(1), predictions @ self._mixing

    def _predict(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([k(points, known) @ w for k, known, w in self._predictors])


def fit_sources(
    space: Space, features: Features, histories: Sequence[History], refit: bool
) -> list[dict[str, Any]]:
    """A Gaussian process's posterior mean for each source task."""
    sources = []
    for history in histories:
        scores = normal_scores(history.rewards)
        kept = thinned(scores)
        designs = [space.simplest(design) for design in as_designs(history.designs[kept])]
        points, kernel = features(designs), Kernel.default(features)
        if refit:
            kernel = kernel.fitted(points, scores[kept], np.zeros((len(kept), 0)), _FIT_STEPS)
        weights = np.linalg.solve(kernel.noisy(points), scores[kept]).astype(np.float32)
        sources.append(
            {"designs": np.array(designs), "weights": weights, "log_factors": kernel.log_factors}
        )
    return sources
