"""Regularised evolution (Real et al., 2019)."""

from collections import deque
from collections.abc import Set

import numpy as np
from pydantic import PositiveInt

from archferry.core.searcher import Searcher, fresh_design
from archferry.core.settings import Settings
from archferry.core.space import Design, as_designs

_CHILDREN_TRIED = 32


class EvolutionSettings(Settings):
    """The defaults are those of NAS-Bench-201's own baseline."""

    population: PositiveInt = 10
    tournament: PositiveInt = 3


class Evolution(Searcher):
    settings_class = EvolutionSettings

    def setup(self) -> None:
        self._population: deque[tuple[float, Design]] = deque(maxlen=self.settings.population)

    def ask(self, taken: Set[Design]) -> Design:
        if len(self._population) == self.settings.population:
            rivals = self.rng.integers(len(self._population), size=self.settings.tournament)
            _, parent = max(self._population[rival] for rival in rivals)
            copies = np.tile(parent, (_CHILDREN_TRIED, 1))
            for child in as_designs(self.space.mutate(copies, self.rng)):
                if self.space.canonical(child) not in taken:
                    return child
        return fresh_design(self.space, taken, self.rng)

    def tell(self, design: Design, reward: float | None) -> None:
        self._population.append((-np.inf if reward is None else reward, design))
