"""The architecture parameters A: how they choose paths through the supernet, and a genotype."""

from collections.abc import Sequence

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

Plan = list[list[EdgePlan]]
"""One entry per edge, for the normal cells and then for the reduction cells."""

WEIGHT_COLUMNS = [f"{kind}_{name}" for kind in ("normal", "reduce") for name in OPERATIONS]


class ArchitectureParameters(nn.Module):
    """One logit per kind of cell, edge and operation.

    A plan holds a gate only where one changes the result or carries a gradient, and never holds
    ``none``: its output is zero, and so is the gradient of its gate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Parameter(1e-3 * torch.randn(2, len(EDGES), len(OPERATIONS)))

    def sample(self, temperature: float) -> Plan:
        """One operation per edge, as in GDAS: each gate is 1, with a Gumbel-softmax's gradient."""
        uniform = torch.rand_like(self.logits).clamp_(min=torch.finfo(self.logits.dtype).tiny)
        perturbed = self.logits.log_softmax(-1) - (-uniform.log()).log()
        chosen = perturbed.argmax(-1)
        if not perturbed.requires_grad:
            return _single_path(chosen, None)
        relaxed = (perturbed / temperature).softmax(-1).gather(-1, chosen[..., None])[..., 0]
        return _single_path(chosen, relaxed - relaxed.detach() + 1)

    def most_likely(self) -> Plan:
        return _single_path(self.logits.argmax(-1), None)

    def mixture(self) -> Plan:
        """Every operation on every edge, weighted by the softmax, as in DARTS."""
        return [
            [
                [
                    (name, gate)
                    for name, gate in zip(OPERATIONS, edge, strict=True)
                    if name != "none"
                ]
                for edge in cell
            ]
            for cell in self.logits.softmax(-1)
        ]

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


def _single_path(chosen: Tensor, gates: Tensor | None) -> Plan:
    # One transfer brings every edge's choice to the host.
    names = [OPERATIONS[index] for index in chosen.flatten().tolist()]
    scalars = [None] * len(names) if gates is None else gates.flatten().unbind()
    edges: list[EdgePlan] = [
        [] if name == "none" else [(name, gate)] for name, gate in zip(names, scalars, strict=True)
    ]
    return [edges[: len(EDGES)], edges[len(EDGES) :]]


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
