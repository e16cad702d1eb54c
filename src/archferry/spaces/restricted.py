"""A space cut down to a list of designs, such as the rows of an incomplete table."""

from functools import cached_property
from typing import Any

import numpy as np

from archferry.core.space import Design, Space, Wiring, as_designs


class RestrictedSpace(Space):
    """`designs` are distinct, canonical designs of `whole`."""

    def __init__(self, whole: Space, designs: np.ndarray) -> None:
        super().__init__(whole.name, whole.decisions)
        self.whole = whole
        self._designs = designs
        # A prefix tree: each level lists its edges as sorted (parent * options + option) codes,
        # and an edge's position is the number of the node that it leads to.
        self._edges: list[np.ndarray] = []
        nodes = np.zeros(len(designs), dtype=np.int64)
        for step, size in enumerate(self.sizes):
            edges, nodes = np.unique(nodes * size + designs[:, step], return_inverse=True)
            self._edges.append(edges)

    def mask(self, prefixes: np.ndarray) -> np.ndarray:
        count, length = prefixes.shape
        nodes = np.zeros(count, dtype=np.int64)
        for step in range(length):
            nodes = np.searchsorted(self._edges[step], nodes * self.sizes[step] + prefixes[:, step])
        edges, size = self._edges[length], int(self.sizes[length])
        wanted = nodes[:, None] * size + np.arange(size)
        return edges.take(np.searchsorted(edges, wanted), mode="clip") == wanted

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._designs[rng.integers(len(self._designs), size=count)]

    def simplest(self, design: Design) -> Design:
        key = self.whole.simplest(design)
        return design if key == design else self._stand_ins.get(key, key)

    @cached_property
    def _stand_ins(self) -> dict[Design, Design]:
        """For each simplest design, itself if it is listed, or else a listed equivalent."""
        stand_ins: dict[Design, Design] = {}
        for design in as_designs(self._designs):
            key = self.whole.simplest(design)
            if key == design or key not in stand_ins:
                stand_ins[key] = design
        return stand_ins

    def wiring(self, design: Design) -> Wiring | None:
        return self.whole.wiring(design)

    def describe(self) -> dict[str, Any]:
        return self.whole.describe()

    def format(self, design: Design) -> str:
        return self.whole.format(design)

    def parse(self, text: str) -> Design:
        return self.whole.parse(text)


def unrestricted(space: Space) -> Space:
    return space.whole if isinstance(space, RestrictedSpace) else space
