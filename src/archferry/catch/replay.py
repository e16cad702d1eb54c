"""Prioritised replay (Schaul et al., 2016) over the positions of a history."""

import numpy as np


class Priorities:
    def __init__(self) -> None:
        self.values = np.zeros(0)

    def add(self) -> None:
        """A new item gets the highest priority."""
        self.values = np.append(self.values, self.values.max() if len(self.values) else 1.0)

    def draw(
        self, count: int, exponent: float, correction: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Positions, and the weights that undo their bias (the paper's PER alpha and beta)."""
        chances = self.values**exponent
        chances /= chances.sum()
        positions = rng.choice(len(chances), count, p=chances)
        weights = (len(chances) * chances[positions]) ** -correction
        return positions, weights / weights.max()

    def update(self, positions: np.ndarray, errors: np.ndarray) -> None:
        self.values[positions] = np.abs(errors) + 1e-6
