"""The DARTS/NASNet space: a normal and a reduction cell, each node choosing two edges."""

import numpy as np

from archferry.core.errors import InputError
from archferry.core.space import Decision, Design, Space
from archferry.networks.genotype import INTERMEDIATE_NODES, OPERATIONS, Genotype

_CHOICES = tuple(name for name in OPERATIONS if name != "none")
_DECISIONS_PER_NODE = 4
_FIRST_INPUT, _SECOND_INPUT = 0, 2


class DartsSpace(Space):
    """A node's two inputs differ and rise, so each pair of cells has one spelling."""

    def __init__(self) -> None:
        decisions = [
            Decision(f"{kind}_{node}_{edge}_{part}", options)
            for kind in ("normal", "reduce")
            for node in INTERMEDIATE_NODES
            for edge in ("first", "second")
            for part, options in (("input", tuple(range(node))), ("operation", _CHOICES))
        ]
        super().__init__("darts", decisions)

    def mask(self, prefixes: np.ndarray) -> np.ndarray:
        legal, step = super().mask(prefixes), prefixes.shape[1]
        if step % _DECISIONS_PER_NODE == _FIRST_INPUT:
            legal[:, -1] = False
        elif step % _DECISIONS_PER_NODE == _SECOND_INPUT:
            legal = np.arange(legal.shape[1]) > prefixes[:, step - _SECOND_INPUT, None]
        return legal

    def format(self, design: Design) -> str:
        pairs = zip(design[::2], design[1::2], strict=True)
        edges = [(_CHOICES[operation], int(source)) for source, operation in pairs]
        return str(Genotype.of_cells(edges[: len(edges) // 2], edges[len(edges) // 2 :]))

    def parse(self, text: str) -> Design:
        genotype = Genotype.parse(text)
        edges = genotype.normal + genotype.reduce
        design = tuple(
            index
            for pair in zip(edges[::2], edges[1::2], strict=True)
            for name, source in sorted(pair, key=lambda edge: edge[1])
            for index in (source, _CHOICES.index(name) if name in _CHOICES else -1)
        )
        concats = {genotype.normal_concat, genotype.reduce_concat}
        if concats != {INTERMEDIATE_NODES} or not self.is_legal(design):
            raise InputError(
                f"{text!r} is outside the DARTS space. There, each cell joins four nodes, and each "
                "node reads two different nodes through operations other than none."
            )
        return design
