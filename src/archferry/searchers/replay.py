"""Try the earlier tasks' winners in order: each task's best, then each task's second best."""

import itertools
from collections.abc import Set

import numpy as np

from archferry.core.searcher import Searcher, fresh_design
from archferry.core.space import Design, as_designs


class Replay(Searcher):
    # The same source evaluations as `catch` gets, which hold better winners than random ones.
    collector = "catch-survey"
    needs_agent = True

    def setup(self) -> None:
        rankings = [
            as_designs(
                h.designs[np.argsort(-h.rewards, kind="stable")][: np.isfinite(h.rewards).sum()]
            )
            for h in (self.agent.histories if self.agent else ())
        ]
        self._winners = filter(None, itertools.chain(*itertools.zip_longest(*rankings)))

    def ask(self, taken: Set[Design]) -> Design:
        for design in self._winners:
            if design not in taken and self.space.is_legal(design):
                return design
        return fresh_design(self.space, taken, self.rng)
