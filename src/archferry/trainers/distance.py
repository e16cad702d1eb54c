"""The distance between two domains' features: Eq. 11 of the AdaptNAS paper."""

import warnings

import numpy as np

_FOLDS = 5


def a_distance(source: np.ndarray, target: np.ndarray) -> float | None:
    """2 (1 - 2 error) of a fresh linear probe, cross-validated on equally many of each domain.

    0 is chance and 2 is perfect separation. None if there are too few images to hold any out.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    count = min(len(source), len(target))
    if count < _FOLDS:
        return None
    features = np.concatenate([source[:count], target[:count]], dtype=np.float64)
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    # A probe that is nearly fitted separates as well as one that is fitted to the last digit.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        error = 1 - cross_val_score(probe, features, np.repeat([0, 1], count), cv=_FOLDS).mean()
    return max(0.0, 2 * (1 - 2 * float(error)))
