"""REINFORCE (Williams, 1992) with one table of logits for each decision."""

from collections.abc import Set

import numpy as np
from pydantic import PositiveFloat
from scipy.special import softmax

from archferry.core.searcher import Searcher
from archferry.core.settings import Settings
from archferry.core.space import Design


class ReinforceSettings(Settings):
    lr: PositiveFloat = 0.5


class Reinforce(Searcher):
    """The advantage is the reward's rank so far, in -1..1, so the reward's units do not matter."""

    settings_class = ReinforceSettings

    def setup(self) -> None:
        self._logits = [np.zeros(size) for size in self.space.sizes]
        self._rewards: list[float] = []
        self._spellings: dict[Design, Design] = {}

    def ask(self, taken: Set[Design]) -> Design:
        design: Design = ()
        for size in self.space.sizes:
            design += (int(self.rng.choice(size, p=self._chances(design))),)
        self._spellings[self.space.canonical(design)] = design
        return design

    def tell(self, design: Design, reward: float | None) -> None:
        design = self._spellings.pop(design, design)
        score = -np.inf if reward is None else reward
        self._rewards.append(score)
        earlier = np.array(self._rewards)
        advantage = np.mean(score > earlier) - np.mean(score < earlier)
        for step, option in enumerate(design):
            gradient = -self._chances(design[:step])
            gradient[option] += 1
            self._logits[step] += self.settings.lr * advantage * gradient

    def _chances(self, prefix: Design) -> np.ndarray:
        legal = self.space.mask(np.array([prefix], dtype=np.int64))[0]
        return softmax(np.where(legal, self._logits[len(prefix)], -np.inf))
