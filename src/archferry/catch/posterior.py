"""The default encoder and evaluator, both in closed form.

The model is score(m) = mean(m) + basis(m) @ z + residual(m). The first two terms come from the
source tasks, and the residual is a Gaussian process.
"""

import numpy as np
from scipy.linalg import solve_triangular

from archferry.catch.kernel import Kernel
from archferry.envs.design import Z_SIZE


def encode(basis: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and covariance of z: the product of its prior and one Gaussian factor per row.

    The rows must be whitened, so that each says `targets[i] ~ N(basis[i] @ z, 1)`.
    """
    covariance = np.linalg.inv(np.eye(Z_SIZE) + basis.T @ basis)
    return covariance @ basis.T @ targets, covariance


class Posterior:
    """`targets` are scores less the prior mean, for the first rows of `points` and `basis`.

    Any further rows are pending designs. They lower the uncertainty around themselves and leave
    the mean alone, so that parallel proposals spread out.
    """

    def __init__(
        self, kernel: Kernel, points: np.ndarray, basis: np.ndarray, targets: np.ndarray
    ) -> None:
        self._kernel, self._points = kernel, points
        factor = np.linalg.cholesky(kernel.noisy(points))
        self._whiten = solve_triangular(factor, np.eye(len(points)), lower=True)
        self._basis = self._whiten @ basis
        known = len(targets)
        whitened = self._whiten[:known, :known] @ targets
        self.z = encode(self._basis[:known], whitened)[0]
        self.z_covariance = encode(self._basis, np.zeros(len(points)))[1]
        self._residuals = whitened - self._basis[:known] @ self.z

    def predict(self, points: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean (less the prior mean) and the standard deviation at new designs."""
        shared = self._kernel(points, self._points) @ self._whiten.T
        mean = basis @ self.z + shared[:, : len(self._residuals)] @ self._residuals
        unexplained = basis - shared @ self._basis
        variance = self._kernel.variance - (shared**2).sum(1)
        variance += (unexplained @ self.z_covariance * unexplained).sum(1)
        return mean, np.sqrt(variance.clip(min=0))
