"""`catch`: the controller practises on a Bayesian evaluator, which picks among its designs."""

import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from archferry.catch.base import ControllerSearcher
from archferry.catch.controller import one_thread
from archferry.catch.features import Features
from archferry.catch.kernel import Kernel, thinned
from archferry.catch.posterior import Posterior
from archferry.catch.prior import TaskPrior, fit_sources
from archferry.catch.scaling import exponential_scores, normal_scores
from archferry.catch.settings import CatchSettings
from archferry.core.agent import History
from archferry.core.searcher import fresh_design
from archferry.core.space import Design, as_designs
from archferry.envs.design import Z_SIZE
from archferry.spaces.restricted import unrestricted

_REFIT_GROWTH = 1.05
"""The kernel takes another fitting step whenever the history has grown by this factor."""


class Catch(ControllerSearcher):
    # A source task is surveyed rather than searched: its whole shape is what carries over.
    collector = "catch-survey"
    settings_class = CatchSettings
    settings: CatchSettings

    def setup(self) -> None:
        with one_thread():
            self._features = Features(unrestricted(self.space), self.settings.wiring)
            learned = self.learned()
            self._prior = TaskPrior(self._features, learned["sources"] if learned else [])
        if learned:
            self.controller.load_weights(learned["weights"])
        self._kernel = Kernel.default(self._features)
        self._fitted_on = 0

    @property
    def family(self) -> str:
        return "catch" if self.settings.wiring else "catch+wiring=false"

    @one_thread()
    def ask(self, taken: Set[Design]) -> Design:
        settings = self.settings
        if self.agent is None and len(taken) < settings.warm_up:
            return self._new_design(taken)
        covered = {self.space.simplest(design) for design in taken}
        promise = self._evaluator(taken)
        ratings: dict[Design, float] = {}

        def rate(designs: list[Design]) -> np.ndarray:
            """Each design's promise, or NaN if it is over the limits or an equivalent is taken."""
            keys = [self.space.simplest(design) for design in designs]
            new = [key for key in dict.fromkeys(keys) if key not in ratings and key not in covered]
            if self.limits and new:
                new = list(itertools.compress(new, self.limits.may_admit(new)))
            ratings.update(zip(new, promise(new).tolist(), strict=True))
            return np.array([ratings.get(key, np.nan) for key in keys])

        for _ in range(settings.rounds):
            if settings.ppo:
                self._practise(self.latents[-1], rate)
            else:
                rate(as_designs(self.space.sample(self.rng, settings.candidates)))
        if not ratings:
            return self._new_design(taken)
        if not settings.evaluator:
            return next(iter(ratings))
        return max(ratings, key=ratings.__getitem__)

    @one_thread()
    def learn(self, histories: Sequence[History]) -> dict[str, Any]:
        """Model each source task, then train the controller on tasks drawn from their prior."""
        sources = fit_sources(self.space, self._features, histories, self.settings.refit)
        prior = TaskPrior(self._features, sources)
        for _ in range(self.settings.meta_rounds):
            z = self.rng.standard_normal(Z_SIZE) * self.settings.encoder

            def imagined(designs: list[Design], z: np.ndarray = z) -> np.ndarray:
                mean, basis = prior(self._features([self.space.simplest(d) for d in designs]))
                return mean + basis @ z

            self._practise(z, imagined)
        return {self.family: {"sources": sources, "weights": self.controller.weights()}}

    def _practise(self, z: np.ndarray, rate: Callable[[list[Design]], np.ndarray]) -> None:
        """One round of PPO. Its rewards are predictions, so it costs no evaluation."""
        episodes = self.controller.sample(z, self.settings.candidates, self.rng)
        rewards = exponential_scores(rate(as_designs(episodes.designs)))
        batch = self.controller.batch(episodes, rewards)
        for _ in range(self.settings.passes):
            self.controller.learner.gradient_step(batch)

    def _evaluator(self, taken: Set[Design]) -> Callable[[list[Design]], np.ndarray]:
        """Encode the history as z, and return the upper confidence bound of designs."""
        scores = normal_scores(np.array(self.rewards))
        kept = thinned(scores)
        pending = sorted(taken - set(self.designs))
        modelled = [*(self.designs[position] for position in kept), *pending]
        points, mean, basis = self._describe([self.space.simplest(d) for d in modelled])
        known = len(kept)
        targets = scores[kept] - mean[:known]
        if self.settings.refit and len(scores) > max(_REFIT_GROWTH * self._fitted_on, 2):
            self._kernel = self._kernel.fitted(points[:known], targets, basis[:known], steps=1)
            self._fitted_on = len(scores)
        posterior = Posterior(self._kernel, points, basis, targets)
        self.latents.append(posterior.z)
        trusted = self.settings.trust * self._prior.agreement
        optimism = self.settings.optimism * (len(taken) / trusted if len(taken) < trusted else 1)

        def promise(designs: list[Design]) -> np.ndarray:
            points, prior_mean, basis = self._describe(designs)
            mean, spread = posterior.predict(points, basis)
            return prior_mean + mean + optimism * spread

        return promise

    def _describe(self, designs: list[Design]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        points = self._features(designs)
        mean, basis = self._prior(points)
        return points, mean, basis * self.settings.encoder

    def _new_design(self, taken: Set[Design]) -> Design:
        design = fresh_design(self.space, taken, self.rng)
        simplest = self.space.simplest(design)
        return design if simplest in taken else simplest

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "log_factors": self._kernel.log_factors,
            "fitted_on": self._fitted_on,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._kernel = Kernel(self._features, state["log_factors"])
        self._fitted_on = state["fitted_on"]
