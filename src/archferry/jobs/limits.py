"""Hard limits on costs that must be measured, one design at a time."""

import itertools
from collections.abc import Mapping, Sequence, Set

import numpy as np

from archferry.catch.features import Features
from archferry.catch.kernel import MAX_OBSERVATIONS, Kernel
from archferry.catch.posterior import Posterior
from archferry.core.searcher import SpaceExhausted
from archferry.core.space import Design, Space, as_designs
from archferry.envs.design import Z_SIZE
from archferry.tasks.costs import Meters, impossible

_MEASUREMENTS_PER_HUNT = 40
_CANDIDATES = 512


class MeasuredLimits:
    """A design is admitted only on its own measurement.

    A Gaussian process over the measurements so far tells searchers where not to look, which is
    how the controller learns to stay inside the limits.
    """

    def __init__(self, space: Space, meters: Meters, limits: Mapping[str, float]) -> None:
        self._space, self._meters, self._limits = space, meters, limits
        self._features = Features(space, use_wiring=True)
        self._excess: dict[Design, float] = {}
        """The log of the highest cost as a share of its limit: above 0 is too dear."""

    def admits(self, design: Design) -> bool:
        if design not in self._excess:
            shares = [self._meters[name](design) / limit for name, limit in self._limits.items()]
            self._excess[design] = float(np.log(np.nan_to_num(shares, nan=2.0).max().clip(1e-9)))
        return self._excess[design] <= 0

    def may_admit(self, designs: Sequence[Design]) -> np.ndarray:
        return self._hopes(designs) <= 0

    def find(self, taken: Set[Design], rng: np.random.Generator) -> Design:
        """A new design within the limits: a likely one at random, or else the most promising."""
        space = self._space
        for _ in range(_MEASUREMENTS_PER_HUNT):
            cheapest = sorted(self._excess, key=self._excess.__getitem__)[:8]
            neighbours = space.mutate(np.repeat(cheapest, _CANDIDATES // 8, axis=0), rng)
            drawn = map(
                space.canonical, as_designs(np.vstack([space.sample(rng, _CANDIDATES), neighbours]))
            )
            designs = [
                d for d in dict.fromkeys(drawn) if d not in taken and self._excess.get(d, 0) <= 0
            ]
            if not designs:
                break
            design = designs[self._hopes(designs).clip(min=0).argmin()]
            if self.admits(design):
                return design
        raise SpaceExhausted

    def require_possible(self) -> None:
        rng = np.random.default_rng(0)
        # Spaces tend to list their cheapest options first.
        first = itertools.chain(
            [next(self._space.designs())], as_designs(self._space.sample(rng, 7))
        )
        if not any([self.admits(self._space.canonical(design)) for design in first]):  # noqa: C419
            try:
                self.find(set(), rng)
            except SpaceExhausted:
                costs = {
                    n: [self._meters[n](design) for design in self._excess] for n in self._limits
                }
                raise impossible(
                    self._limits, {n: np.fmin.reduce(v) for n, v in costs.items()}
                ) from None

    def get_state(self) -> dict[Design, float]:
        return dict(self._excess)

    def set_state(self, state: dict[Design, float]) -> None:
        self._excess = dict(state)

    def _hopes(self, designs: Sequence[Design]) -> np.ndarray:
        """The excess where it is measured, and elsewhere an estimate on the low side."""
        known = list(self._excess)[-MAX_OBSERVATIONS:]
        excess = np.array([self._excess[design] for design in known])
        centre, scale = excess.mean(), excess.std() + 1e-9
        posterior = Posterior(
            Kernel.default(self._features),
            self._features(known),
            np.zeros((len(known), Z_SIZE)),
            (excess - centre) / scale,
        )
        mean, spread = posterior.predict(self._features(designs), np.zeros((len(designs), Z_SIZE)))
        guesses = centre + scale * (mean - spread)
        return np.array([self._excess.get(d, g) for d, g in zip(designs, guesses, strict=True)])
