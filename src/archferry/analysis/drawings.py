"""Drawings of cells and backbones."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from archferry.networks.genotype import CELL_INPUTS, EDGES_PER_NODE, Genotype
from archferry.spaces.graph import GraphSpace
from archferry.spaces.nb201 import EDGES, NB201Space
from archferry.spaces.residual import ResidualNet

_EDGE_COLOURS = {"conv": "C0", "pool": "C2", "skip": "C7"}


class Cell(NamedTuple):
    title: str
    nodes: list[str]
    edges: list[tuple[int, int, str]]
    """(from, to, operation). An edge with no operation joins the cell's output."""


def draw_architecture(space: str, text: str) -> Figure | None:
    """None for a space whose designs are not networks that we know."""
    if space == "residual":
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        _draw_blocks(figure.add_subplot(), ResidualNet.parse(text))
        return figure
    readers = {"nb201": _nb201_cells, "darts": _darts_cells, "graph": _graph_cells}
    if space not in readers:
        return None
    cells = readers[space](text)
    figure = Figure(figsize=(10, 3.2 * len(cells)), layout="constrained")
    for axes, cell in zip(figure.subplots(len(cells), squeeze=False)[:, 0], cells, strict=True):
        _draw_cell(axes, cell)
    return figure


def _nb201_cells(text: str) -> list[Cell]:
    space = NB201Space()
    names = space.choices(space.parse(text)).values()
    edges = [(*edge, name) for edge, name in zip(EDGES, names, strict=True) if name != "none"]
    return [Cell("Cell", ["input", "1", "2", "output"], edges)]


def _darts_cells(text: str) -> list[Cell]:
    genotype, cells = Genotype.parse(text), []
    for title, kind in (("Normal cell", "normal"), ("Reduction cell", "reduce")):
        pairs, joined = getattr(genotype, kind), getattr(genotype, f"{kind}_concat")
        output = CELL_INPUTS + len(pairs) // EDGES_PER_NODE
        edges = [
            (start, CELL_INPUTS + i // EDGES_PER_NODE, name)
            for i, (name, start) in enumerate(pairs)
        ]
        nodes = ["k-2", "k-1", *map(str, range(CELL_INPUTS, output)), "output"]
        cells.append(Cell(title, nodes, [(node, output, "") for node in joined] + edges))
    return cells


def _graph_cells(text: str) -> list[Cell]:
    space = GraphSpace()
    links, *names = space.choices(space.parse(text)).values()
    edges = [(int(links[layer]), layer + 1, name) for layer, name in enumerate(names)]
    edges += [(layer, 5, "") for layer in (1, 2, 3, 4) if str(layer) not in links]
    return [Cell("Graph network", ["input", "1", "2", "3", "4", "output"], edges)]


def _draw_cell(axes: Axes, cell: Cell) -> None:
    """Nodes in a row. Longer edges arch further out, on alternating sides."""
    along = np.linspace(0, np.pi, 40)
    label_box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for start, end, name in cell.edges:
        span = end - start
        height = (-1) ** start * (span - 1 if span > 1 else 0) ** 0.8
        colour = next(
            (c for kind, c in _EDGE_COLOURS.items() if kind in name), "C1" if name else "0.8"
        )
        x = start + span * (1 - np.cos(along)) / 2
        axes.plot(x, height * np.sin(along), color=colour, linestyle="-" if name else ":")
        middle = (start + end) / 2
        if name:
            axes.text(
                middle,
                height or 0.25,
                name,
                ha="center",
                va="center",
                color=colour,
                size=8,
                bbox=label_box,
            )
    for position, name in enumerate(cell.nodes):
        box = {"boxstyle": "round,pad=0.5", "facecolor": "#eef2f7", "edgecolor": "0.3"}
        axes.text(position, 0, name, ha="center", va="center", bbox=box, size=9)
    axes.update_datalim([(-0.3, -0.6), (len(cell.nodes) - 0.7, 0.6)])
    axes.autoscale_view()
    axes.set_title(cell.title)
    axes.set_axis_off()


def _draw_blocks(axes: Axes, net: ResidualNet) -> None:
    widths = np.repeat([net.width << run for run in range(len(net.channels))], net.channels)
    for stage, blocks in enumerate(np.split(np.arange(len(widths)), np.cumsum(net.stages)[:-1])):
        axes.bar(blocks + 1, widths[blocks], label=f"stage {stage + 1}")
    axes.set(xlabel="block (the map halves between stages)", ylabel="bottleneck width")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
