"""The NAS-Bench-201 cell (Dong and Yang, 2020): four nodes, six edges, five operations."""

import functools
import itertools
import re

from archferry.core.errors import InputError
from archferry.core.space import Decision, Design, Space

OPERATIONS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
EDGES = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))
"""(from, to), in the order of the cell string."""

_NONE, _SKIP = 0, 1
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
        return _cheapest_cells()[_expression(design)]


def _expression(design: Design) -> str:
    """The cell's output as a formula, which is the benchmark's own test of equivalence."""
    terms: list[list[str]] = [["x"], [], [], []]
    for (start, end), operation in zip(EDGES, design, strict=True):
        value = "+".join(sorted(terms[start]))
        if operation == _NONE or value == "0":
            terms[end].append("0")
        else:
            terms[end].append(value if operation == _SKIP else f"{OPERATIONS[operation]}({value})")
    return "+".join(sorted(terms[-1]))


@functools.cache
def _cheapest_cells() -> dict[str, Design]:
    cells = itertools.product(range(len(OPERATIONS)), repeat=len(EDGES))
    dearest_first = sorted(cells, key=lambda cell: -sum(_COST[index] for index in cell))
    return {_expression(cell): cell for cell in dearest_first}
