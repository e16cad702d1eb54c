"""The architecture parameters A: how they choose paths through the supernet, and a genotype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from archferry.networks.genotype import (
    EDGES_PER_NODE,
    INTERMEDIATE_NODES,
    OPERATIONS,
    PARAMETER_FREE,
    Edge,
    Genotype,
)

EDGES = tuple((source, node) for node in INTERMEDIATE_NODES for source in range(node))

EdgePlan = list[tuple[str, Tensor | None]]
"""The operations that run on one edge, each with the scalar that multiplies it, if any."""

WEIGHT_COLUMNS = [f"{kind}_{name}" for kind in ("normal", "reduce") for name in OPERATIONS]


class SupernetPlan(NamedTuple):
    """What runs in one pass, for the normal cells and then for the reduction cells."""

    gates: Tensor
    """The scalar that multiplies each operation, shaped (2, edges, operations)."""
    chosen: Tensor | None = None
    """The one operation that runs on each edge, whose gate is 1. Without it, all of them run."""

    def edges(self) -> list[list[EdgePlan]]:
        """Each edge's work, with a gate only where it changes the result or carries a gradient.

        It leaves out ``none``: its output is zero, and so is the gradient of its gate.
        """
        edges: list[EdgePlan]
        if self.chosen is None:
            edges = [
                list(zip(OPERATIONS, edge, strict=True)) for cell in self.gates for edge in cell
            ]
        else:
            # One transfer brings every edge's choice to the host.
            names = [OPERATIONS[index] for index in self.chosen.flatten().tolist()]
            gates = self.gates.gather(-1, self.chosen[..., None]).flatten()
            scalars = gates.unbind() if gates.requires_grad else [None] * len(names)
            edges = [[pair] for pair in zip(names, scalars, strict=True)]
        edges = [[(name, gate) for name, gate in edge if name != "none"] for edge in edges]
        return [edges[: len(EDGES)], edges[len(EDGES) :]]


class ArchitectureParameters(nn.Module):
    """One logit per kind of cell, edge and operation."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Parameter(1e-3 * torch.randn(2, len(EDGES), len(OPERATIONS)))

    def sample(self, temperature: float | Tensor) -> SupernetPlan:
        """One operation per edge, as in GDAS: each gate is 1, with a Gumbel-softmax's gradient."""
        uniform = torch.rand_like(self.logits).clamp_(min=torch.finfo(self.logits.dtype).tiny)
        perturbed = self.logits.log_softmax(-1) - (-uniform.log()).log()
        relaxed = (perturbed / temperature).softmax(-1)
        return SupernetPlan(relaxed - relaxed.detach() + 1, perturbed.argmax(-1))

    def most_likely(self) -> SupernetPlan:
        return SupernetPlan(torch.ones_like(self.logits), self.logits.argmax(-1))

    def mixture(self) -> SupernetPlan:
        """Every operation on every edge, weighted by the softmax, as in DARTS."""
        return SupernetPlan(self.logits.softmax(-1))

    def mean_weights(self) -> dict[str, float]:
        """Each operation's softmax weight in each cell, averaged over the edges."""
        weights = self.logits.detach().softmax(-1).mean(1).flatten().tolist()
        return dict(zip(WEIGHT_COLUMNS, weights, strict=True))

    def genotype(self, max_parameter_free: int | None = None) -> Genotype:
        """Keep each node's two strongest edges, each with its best operation other than ``none``.

        While the normal cell has more than ``max_parameter_free`` skip and pooling edges, the
        weakest of them is ruled out and the cell is derived again.
        """
        normal, reduce = self.logits.detach().softmax(-1).tolist()
        return Genotype.of_cells(_derive(normal, max_parameter_free), _derive(reduce, None))


def _derive(weights: Sequence[Sequence[float]], max_parameter_free: int | None) -> list[Edge]:
    strength = {
        (node, source, name): weight
        for (source, node), row in zip(EDGES, weights, strict=True)
        for name, weight in zip(OPERATIONS, row, strict=True)
        if name != "none"
    }
    ranked = sorted(strength, key=strength.__getitem__, reverse=True)
    while True:
        kept: dict[int, dict[int, str]] = {node: {} for node in INTERMEDIATE_NODES}
        free = []
        for node, source, name in ranked:
            if len(kept[node]) < EDGES_PER_NODE and source not in kept[node]:
                kept[node][source] = name
                if name in PARAMETER_FREE:
                    free.append((node, source, name))
        if max_parameter_free is None or len(free) <= max_parameter_free:
            return [(edges[source], source) for edges in kept.values() for source in sorted(edges)]
        ranked.remove(free[-1])
