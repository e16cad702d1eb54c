"""Optuna's TPE and Gaussian-process samplers, with their defaults, as searchers."""

import warnings
from collections.abc import Set
from typing import Any, ClassVar

import numpy as np

from archferry.core.errors import InputError
from archferry.core.searcher import Searcher
from archferry.core.space import Design


class OptunaSearcher(Searcher):
    """Optuna has no masks: an illegal option that it picks is replaced by a random legal one."""

    sampler: ClassVar[str]

    def setup(self) -> None:
        try:
            import optuna
        except ImportError:
            raise InputError("This searcher needs Optuna: pip install optuna") from None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._optuna = optuna
        with warnings.catch_warnings(action="ignore"):
            sampler = getattr(optuna.samplers, self.sampler)(seed=self.seed)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._distributions = {
            decision.name: optuna.distributions.CategoricalDistribution(range(size))
            for decision, size in zip(self.space.decisions, self.space.sizes, strict=True)
        }
        self._running: dict[Design, list[Any]] = {}

    def ask(self, taken: Set[Design]) -> Design:
        trial = self._study.ask(self._distributions)
        wanted = np.array([[trial.params[name] for name in self._distributions]])
        design = tuple(self.space.repair(wanted, self.rng)[0].tolist())
        self._running.setdefault(self.space.canonical(design), []).append(trial)
        return design

    def tell(self, design: Design, reward: float | None) -> None:
        state = self._state(reward)
        if design in self._running:
            for trial in self._running.pop(design):
                self._study.tell(trial, reward, state)
        else:
            trial = self._optuna.trial.create_trial(
                state=state,
                value=reward,
                params=dict(zip(self._distributions, design, strict=True)),
                distributions=self._distributions,
            )
            self._study.add_trial(trial)

    def repeated(self, design: Design, reward: float | None) -> None:
        """A repeat is answered from memory, and costs Optuna no evaluation."""
        self._study.tell(self._running[design].pop(), reward, self._state(reward))
        if not self._running[design]:
            del self._running[design]

    def _state(self, reward: float | None) -> Any:
        states = self._optuna.trial.TrialState
        return states.FAIL if reward is None else states.COMPLETE


class OptunaTPE(OptunaSearcher):
    sampler = "TPESampler"


class OptunaGP(OptunaSearcher):
    sampler = "GPSampler"
