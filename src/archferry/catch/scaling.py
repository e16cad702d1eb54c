"""Rewards as scores by rank, so that units and outliers do not matter. NaN ranks last."""

import numpy as np
from scipy.special import ndtri


def _quantiles(rewards: np.ndarray) -> np.ndarray:
    rewards = np.where(np.isnan(rewards), -np.inf, rewards)
    ordered = np.sort(rewards)
    below, up_to = np.searchsorted(ordered, rewards), np.searchsorted(ordered, rewards, "right")
    return (below + up_to + 1) / (2 * (len(rewards) + 1))


def _standardised(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean()) / (scores.std() + 1e-9) if len(scores) else scores


def normal_scores(rewards: np.ndarray) -> np.ndarray:
    return _standardised(ndtri(_quantiles(rewards)))


def exponential_scores(rewards: np.ndarray) -> np.ndarray:
    """Spreads the best designs apart and packs the poor ones together."""
    return _standardised(-np.log1p(-_quantiles(rewards)))
