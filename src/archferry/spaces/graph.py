"""NAS-Bench-Graph (Qin et al., 2022): four layers, each fed by the input or an earlier one."""

import functools
import re

import numpy as np
from nas_bench_graph import Arch, gnn_list, link_list

from archferry.core.errors import InputError
from archferry.core.space import Decision, Design, Space, Wiring

OPERATIONS = tuple(gnn_list)
LINKS = tuple("".join(map(str, links)) for links in link_list)
"""Digit i says what feeds layer i + 1: 0 for the input, or the number of a layer."""

_SKIP = OPERATIONS.index("skip")
_LAYER = re.compile(r"(\w+)\((\d)\)")


class GraphSpace(Space):
    """A design reads `gcn(0) gat(0) skip(1) fc(2)`: each layer with what feeds it."""

    def __init__(self) -> None:
        layers = [Decision(f"layer_{number}", OPERATIONS) for number in (1, 2, 3, 4)]
        super().__init__("graph", [Decision("links", LINKS), *layers])

    def mask(self, prefixes: np.ndarray) -> np.ndarray:
        legal = super().mask(prefixes)
        if prefixes.shape[1] == len(self.sizes) - 1:
            # Four skips are no network, and the benchmark has no entry for them.
            legal[:, _SKIP] = (prefixes[:, 1:] != _SKIP).any(1)
        return legal

    def canonical(self, design: Design) -> Design:
        return _canonical(design)

    def wiring(self, design: Design) -> Wiring:
        links = link_list[design[0]]
        paths: list[tuple[int, ...]] = [()]
        for source, operation in zip(links, design[1:], strict=True):
            paths.append(paths[source] + (() if operation == _SKIP else (operation,)))
        # The output joins the layers that feed no other.
        return Wiring(design[1:], [paths[layer] for layer in (1, 2, 3, 4) if layer not in links])

    def format(self, design: Design) -> str:
        layers = zip(design[1:], LINKS[design[0]], strict=True)
        return " ".join(f"{OPERATIONS[operation]}({source})" for operation, source in layers)

    def parse(self, text: str) -> Design:
        layers = _LAYER.findall(text)
        operations = [operation for operation, _ in layers]
        links = [int(source) for _, source in layers]
        wired = len(links) == 4 and all(source <= layer for layer, source in enumerate(links))
        if not wired or not set(operations) <= set(OPERATIONS) or _LAYER.sub("", text).strip():
            raise InputError(
                f"{text!r} is not a NAS-Bench-Graph design. One looks like "
                f"{self.format((3, 1, 0, 8, 7))}, with operations from {', '.join(OPERATIONS)}."
            )
        return design_of_hash(Arch(links, operations).regularize().hash_arch())


def design_of_hash(code: int) -> Design:
    """The benchmark's key is the design, written as five decimal digits."""
    return tuple(map(int, f"{code:05d}"))


@functools.cache
def _canonical(design: Design) -> Design:
    operations = [OPERATIONS[index] for index in design[1:]]
    return design_of_hash(Arch(link_list[design[0]], operations).valid_hash())
