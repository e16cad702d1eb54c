"""A pair of DARTS cells, and the ``Genotype(...)`` text in which papers publish one."""

import ast
from dataclasses import dataclass, fields
from typing import Any

from archferry.core.errors import InputError

OPERATIONS = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)
PARAMETER_FREE = frozenset(OPERATIONS[:4])
CELL_INPUTS = 2
NODES = 4
EDGES_PER_NODE = 2
INTERMEDIATE_NODES = tuple(range(CELL_INPUTS, CELL_INPUTS + NODES))

_MAX_TEXT_LENGTH = 10_000
_EXAMPLE = (
    "Genotype(normal=[('sep_conv_3x3', 0), ('skip_connect', 1), ...], "
    "normal_concat=[2, 3, 4, 5], reduce=[...], reduce_concat=[2, 3, 4, 5])"
)

Edge = tuple[str, int]
"""An operation and the node that it reads. Nodes 0 and 1 are the cell's inputs."""


@dataclass(frozen=True)
class Genotype:
    """A normal and a reduction cell. Edges ``2i`` and ``2i + 1`` are summed into node ``i + 2``."""

    normal: tuple[Edge, ...]
    normal_concat: tuple[int, ...]
    reduce: tuple[Edge, ...]
    reduce_concat: tuple[int, ...]

    def __post_init__(self) -> None:
        _check_cell("normal", self.normal, self.normal_concat)
        _check_cell("reduce", self.reduce, self.reduce_concat)

    def __str__(self) -> str:
        parts = (f"{field.name}={list(getattr(self, field.name))}" for field in fields(self))
        return f"Genotype({', '.join(parts)})"

    @classmethod
    def of_cells(cls, normal: list[Edge], reduce: list[Edge]) -> "Genotype":
        """Four-node cells whose output joins every intermediate node."""
        return cls(tuple(normal), INTERMEDIATE_NODES, tuple(reduce), INTERMEDIATE_NODES)

    @classmethod
    def parse(cls, text: str) -> "Genotype":
        """Read ``Genotype(...)`` text. It is parsed as literals and never evaluated."""
        if len(text) > _MAX_TEXT_LENGTH:
            raise InputError(f"A genotype has at most {_MAX_TEXT_LENGTH:,} characters.")
        try:
            call = ast.parse(text.strip(), mode="eval").body
            parts = _arguments(call, [field.name for field in fields(cls)])
            normal, reduce = _edges(parts["normal"]), _edges(parts["reduce"])
            normal_concat = _nodes(parts["normal_concat"])
            reduce_concat = _nodes(parts["reduce_concat"])
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            raise InputError(f"Cannot read {text!r} as a genotype. Write {_EXAMPLE}.") from error
        return cls(normal, normal_concat, reduce, reduce_concat)

    @property
    def parameter_free_share(self) -> float:
        """The share of both cells' edges that are skip connections, pooling or ``none``."""
        edges = self.normal + self.reduce
        return sum(operation in PARAMETER_FREE for operation, _ in edges) / len(edges)


def _check_cell(kind: str, edges: tuple[Edge, ...], concat: tuple[int, ...]) -> None:
    if not edges or len(edges) % EDGES_PER_NODE:
        raise InputError(f"The {kind} cell has {len(edges)} edges. Give each node two.")
    for position, (operation, source) in enumerate(edges):
        node = CELL_INPUTS + position // EDGES_PER_NODE
        if operation not in OPERATIONS:
            raise InputError(
                f"The {kind} cell has the unknown operation {operation!r}. "
                f"Choose from {', '.join(OPERATIONS)}."
            )
        if not 0 <= source < node:
            raise InputError(
                f"Node {node} of the {kind} cell reads node {source}. "
                f"It can read nodes 0 to {node - 1}."
            )
    intermediate = range(CELL_INPUTS, CELL_INPUTS + len(edges) // EDGES_PER_NODE)
    if not concat or not set(concat) <= set(intermediate):
        raise InputError(
            f"{kind}_concat is {list(concat)}. List nodes from {CELL_INPUTS} to {intermediate[-1]}."
        )


def _arguments(call: ast.expr, names: list[str]) -> dict[str, ast.expr]:
    match call:
        case ast.Call(func=ast.Name(id="Genotype"), args=positional, keywords=keywords):
            given = [*names[: len(positional)], *(str(keyword.arg) for keyword in keywords)]
            if sorted(given) == sorted(names):
                values = [*positional, *(keyword.value for keyword in keywords)]
                return dict(zip(given, values, strict=True))
    raise ValueError(f"expected Genotype({', '.join(names)})")


def _edges(node: ast.expr) -> tuple[Edge, ...]:
    return tuple((str(name), _integer(source)) for name, source in ast.literal_eval(node))


def _nodes(node: ast.expr) -> tuple[int, ...]:
    match node:
        # The DARTS search prints its concat as range(2, 6).
        case ast.Call(func=ast.Name(id="range"), args=[start, stop], keywords=[]):
            span = range(ast.literal_eval(start), ast.literal_eval(stop))
            return tuple(span[:_MAX_TEXT_LENGTH])
    return tuple(_integer(value) for value in ast.literal_eval(node))


def _integer(value: Any) -> int:
    if type(value) is not int:
        raise TypeError(f"{value!r} is not a node number")
    return value


PUBLISHED = {
    # Liu, Simonyan and Yang, DARTS (ICLR 2019), second-order search.
    "darts-v2": Genotype.of_cells(
        [
            *[("sep_conv_3x3", 0), ("sep_conv_3x3", 1), ("sep_conv_3x3", 0), ("sep_conv_3x3", 1)],
            *[("sep_conv_3x3", 1), ("skip_connect", 0), ("skip_connect", 0), ("dil_conv_3x3", 2)],
        ],
        [
            *[("max_pool_3x3", 0), ("max_pool_3x3", 1), ("skip_connect", 2), ("max_pool_3x3", 1)],
            *[("max_pool_3x3", 0), ("skip_connect", 2), ("skip_connect", 2), ("max_pool_3x3", 1)],
        ],
    ),
    # Li, Yang, Wang and Xu, AdaptNAS (NeurIPS 2020), the one architecture that they released.
    "adaptnas": Genotype.of_cells(
        [
            *[("skip_connect", 0), ("sep_conv_3x3", 1), ("dil_conv_3x3", 1), ("sep_conv_3x3", 0)],
            *[("sep_conv_3x3", 1), ("sep_conv_5x5", 0), ("sep_conv_5x5", 2), ("sep_conv_5x5", 3)],
        ],
        [
            *[("max_pool_3x3", 1), ("skip_connect", 0), ("max_pool_3x3", 2), ("skip_connect", 0)],
            *[("dil_conv_3x3", 2), ("max_pool_3x3", 1), ("dil_conv_3x3", 4), ("dil_conv_5x5", 1)],
        ],
    ),
}
