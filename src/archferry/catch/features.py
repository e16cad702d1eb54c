"""What the default evaluator sees of a design: a few groups of numbers."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from archferry.core.space import Design, Space, as_designs, option_key

# How much each group is expected to matter, relative to the others that the space has.
_RELEVANCE = {
    "choices": 0.03,  # One-hot decisions.
    "order": 0.03,  # Where a numeric option stands among its decision's options.
    "repeats": 0.005,  # How many decisions chose the same option.
    "operations": 0.25,  # With wiring: how often each operation occurs,
    "depths": 0.08,  # how many paths have each length,
    "placements": 0.1,  # and how often each operation lies on a path of each length.
}
_TOTAL_RELEVANCE = 0.46
"""Two random designs correlate by about exp(-this)."""
_REFERENCE_DESIGNS = 512
_CACHED_DESIGNS = 2**16


class Features:
    """Each group is scaled so that two random designs lie at squared distance 1 on average."""

    def __init__(self, space: Space, use_wiring: bool) -> None:
        self._space = space
        # A fixed sample, so that an agent and every later search agree on the scales.
        sample = space.sample(np.random.default_rng(0), _REFERENCE_DESIGNS)
        self.reference = [space.simplest(design) for design in as_designs(sample)]
        self._wired = use_wiring and space.wiring(self.reference[0]) is not None
        self._linear = _linear_groups(space, repeats=not self._wired)
        names = [name for name, part in self._linear.items() for _ in range(part.shape[1])]
        self._projection = np.hstack(list(self._linear.values()), dtype=np.float32)
        traits = (t for design in self.reference for t in self._traits(design) if self._wired)
        self._columns = {trait: column for column, trait in enumerate(dict.fromkeys(traits))}
        names += [trait[0] for trait in self._columns]
        self._trait_columns = functools.lru_cache(_CACHED_DESIGNS)(self._find_columns)

        variances = self._counts(self.reference).var(0)
        spreads = {name: variances[np.array(names) == name].sum() for name in dict.fromkeys(names)}
        self.groups = [name for name, spread in spreads.items() if spread > 0] or ["choices"]
        self._kept = np.flatnonzero(np.isin(names, self.groups))
        self.group_of = np.array([self.groups.index(names[column]) for column in self._kept])
        scales = [(2 * spreads[name] or 1) ** -0.5 for name in self.groups]
        self._scales = np.array(scales, dtype=np.float32)[self.group_of]
        relevance = np.array([_RELEVANCE[name] for name in self.groups])
        self.relevance = relevance * _TOTAL_RELEVANCE / relevance.sum()

    def __call__(self, designs: Sequence[Design]) -> np.ndarray:
        return self._counts(designs)[:, self._kept] * self._scales

    def _counts(self, designs: Sequence[Design]) -> np.ndarray:
        indices = np.array(designs, dtype=np.int64).reshape(-1, len(self._space.sizes))
        one_hot = self._space.one_hot(indices)
        linear = one_hot @ self._projection
        if not self._wired:
            return linear
        width = len(self._columns)
        cells = [
            row * width + column
            for row, design in enumerate(designs)
            for column in self._trait_columns(design)
        ]
        counts = np.bincount(cells, minlength=len(designs) * width) if cells else np.zeros(0)
        return np.hstack([linear, np.resize(counts, (len(designs), width))], dtype=np.float32)

    def _find_columns(self, design: Design) -> list[int]:
        return [self._columns[trait] for trait in self._traits(design) if trait in self._columns]

    def _traits(self, design: Design) -> list[tuple[str, Hashable]]:
        wiring = self._space.wiring(design)
        if wiring is None:
            return []
        return [
            *(("operations", operation) for operation in wiring.operations),
            *(("depths", len(path)) for path in wiring.paths),
            *(("placements", (op, len(path))) for path in wiring.paths for op in path or [None]),
        ]


def _linear_groups(space: Space, repeats: bool) -> dict[str, np.ndarray]:
    """The groups that are linear in the one-hot design, as matrices."""
    order = np.zeros((space.one_hot_size, len(space.sizes)))
    for step, (decision, offset) in enumerate(zip(space.decisions, space.offsets, strict=True)):
        size = len(decision.options)
        if size > 2 and all(isinstance(option, int | float) for option in decision.options):
            order[offset : offset + size, step] = np.argsort(np.argsort(decision.options)) / size
    groups = {"choices": np.eye(space.one_hot_size), "order": order[:, order.any(0)]}
    if repeats:
        keys = [option_key(option) for d in space.decisions for option in d.options]
        distinct, which, uses = np.unique(keys, return_inverse=True, return_counts=True)
        groups["repeats"] = which[:, None] == np.arange(len(distinct))[uses > 1]
    return groups
