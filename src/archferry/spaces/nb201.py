"""The NAS-Bench-201 cell (Dong and Yang, 2020): four nodes, six edges, five operations."""

import functools
import itertools
import re

import numpy as np

from archferry.core.errors import InputError
from archferry.core.space import Decision, Design, Space, Wiring

OPERATIONS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
EDGES = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))
"""(from, to), in the order of the cell string."""

_NONE, _SKIP, _CONV_1X1, _CONV_3X3 = range(4)
# The edges along each route from the input to the output.
_ROUTES = ((3,), (0, 4), (1, 5), (0, 2, 5))
_TEMPLATE = "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|"
_PATTERN = re.compile(re.escape(_TEMPLATE).replace(r"\{\}", r"(\w+)"))
# Any weights that order cells by parameters first, then by the work done without parameters.
_COST = (0, 1, 100, 900, 2)


class NB201Space(Space):
    def __init__(self) -> None:
        super().__init__("nb201", [Decision(f"edge_{a}_{b}", OPERATIONS) for a, b in EDGES])

    def format(self, design: Design) -> str:
        return _TEMPLATE.format(*(OPERATIONS[index] for index in design))

    def parse(self, text: str) -> Design:
        match = _PATTERN.fullmatch("".join(text.split()))
        if not match:
            example = self.format((3, 3, 3, 1, 3, 2))
            raise InputError(f"{text!r} is not a NAS-Bench-201 cell. One looks like {example}.")
        names = (decision.name for decision in self.decisions)
        return self.design(dict(zip(names, match.groups(), strict=True)))

    def simplest(self, design: Design) -> Design:
        return _cheapest_cells()[design]

    def wiring(self, design: Design) -> Wiring:
        live = [route for route in _ROUTES if all(design[edge] != _NONE for edge in route)]
        used = {edge for route in live for edge in route}
        return Wiring(
            [design[edge] if edge in used else _NONE for edge in range(len(EDGES))],
            [tuple(design[edge] for edge in route if design[edge] != _SKIP) for route in live],
        )


class PrunedNB201Space(NB201Space):
    """For real training. Equivalent cells are one design, the cheapest, and none outputs zeros."""

    def mask(self, prefixes: np.ndarray) -> np.ndarray:
        legal, step = super().mask(prefixes), prefixes.shape[1]
        others = np.pad(prefixes != _NONE, ((0, 0), (0, len(EDGES) - step)), constant_values=True)
        others[:, step] = False
        legal[:, _NONE] = np.any([others[:, route].all(1) for route in _ROUTES], axis=0)
        return legal

    def canonical(self, design: Design) -> Design:
        return self.simplest(design)


def _formula(design: Design) -> str:
    """The cell's output in terms of its input, without zero terms and with sums in one order."""
    terms: list[list[str]] = [["x"], [], [], []]
    for (start, end), operation in zip(EDGES, design, strict=True):
        if operation == _SKIP:
            terms[end] += terms[start]
        elif operation != _NONE and terms[start]:
            terms[end].append(f"{operation}({'+'.join(sorted(terms[start]))})")
    return "+".join(sorted(terms[-1]))


@functools.cache
def _cheapest_cells() -> dict[Design, Design]:
    space = NB201Space()
    cells = itertools.product(range(len(OPERATIONS)), repeat=len(EDGES))
    classes: dict[tuple[str, int, int], Design] = {}
    cheapest = {}
    for cell in sorted(cells, key=lambda cell: sum(_COST[index] for index in cell)):
        # A formula cannot tell one convolution used twice from two with their own weights.
        live = space.wiring(cell).operations
        key = (_formula(cell), live.count(_CONV_1X1), live.count(_CONV_3X3))
        cheapest[cell] = classes.setdefault(key, cell)
    return cheapest
