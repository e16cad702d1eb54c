"""Random search."""

from collections.abc import Set
from typing import Any

from archferry.core.searcher import Searcher, fresh_design
from archferry.core.space import Design


class RandomSearcher(Searcher):
    def ask(self, taken: Set[Design]) -> Design:
        return fresh_design(self.space, taken, self.rng)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """The generator is all the state there is, and the study restores that."""
