"""Intervals and tests over seeds."""

import numpy as np

_RESAMPLES = 2000


def mean_with_interval(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Mean, low and high (95 %, percentile bootstrap) for each column of (seeds, n) values.

    Seeds of one group, such as those that share an agent, are resampled together.
    """
    distinct, group_of = np.unique(groups, return_inverse=True)
    if len(distinct) < 2:
        return np.stack([values.mean(0), *np.full((2, values.shape[1]), np.nan)])
    chances = np.full(len(distinct), 1 / len(distinct))
    weights = np.random.default_rng(0).multinomial(len(distinct), chances, _RESAMPLES)[:, group_of]
    means = weights @ values / weights.sum(1, keepdims=True)
    return np.vstack([values.mean(0), np.quantile(means, [0.025, 0.975], axis=0)])


def paired_p_value(differences: np.ndarray, groups: np.ndarray) -> float:
    """Two-sided t-test that the groups' mean differences are centred on 0."""
    from scipy.special import stdtr

    means = np.array([differences[groups == group].mean() for group in np.unique(groups)])
    if len(means) < 2 or not means.any():
        return 1.0
    error = means.std(ddof=1) / np.sqrt(len(means))
    return float(2 * stdtr(len(means) - 1, -abs(means.mean()) / error)) if error else 0.0


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's correction, which bounds the chance of any false finding among the tests."""
    order = np.argsort(p_values)
    corrected = np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)


def chance_of_winning(first: np.ndarray, second: np.ndarray) -> float:
    """Vargha and Delaney's A: how often a first value beats a second one, with ties as half."""
    return float((first[:, None] > second).mean() + (first[:, None] == second).mean() / 2)
