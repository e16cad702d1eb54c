"""A task that looks its rewards up."""

import hashlib

import numpy as np

from archferry.core.space import Design, Space, as_designs
from archferry.core.task import Task
from archferry.spaces.restricted import RestrictedSpace


class TableTask(Task):
    """`designs` are distinct and canonical. Unless `complete`, the space is cut down to them."""

    def __init__(
        self,
        name: str,
        space: Space,
        designs: np.ndarray,
        rewards: np.ndarray,
        *,
        minimize: bool = False,
        complete: bool = False,
    ) -> None:
        # In one order, so that a seed's result does not depend on the order of a file's rows.
        order = np.lexsort(designs.T[::-1])
        self.name = name
        self.designs, self.rewards = designs[order], rewards[order]
        self.minimize = minimize
        complete = complete or len(designs) == np.prod(space.sizes, dtype=np.float64)
        self.space = space if complete else RestrictedSpace(space, self.designs)
        self._rows = {design: row for row, design in enumerate(as_designs(self.designs))}

    def evaluate(self, design: Design) -> float:
        return float(self.rewards[self._rows[design]])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.designs.tobytes() + self.rewards.tobytes()).hexdigest()

    def rank(self, reward: float | np.ndarray) -> np.ndarray:
        """1 + the number of strictly better designs. For reports: searchers never hold a task."""
        sign = 1 if self.minimize else -1
        return 1 + np.searchsorted(np.sort(sign * self.rewards), sign * np.asarray(reward))
