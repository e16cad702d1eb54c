"""Syne Tune's quantile-based transfer (Salinas et al., 2020), with its defaults, as a searcher.

Needs `pip install syne-tune huggingface_hub`.
"""

import contextlib
import io

import numpy as np
import pandas as pd
from syne_tune.config_space import choice
from syne_tune.optimizer.schedulers.transfer_learning.quantile_based import quantile_based_searcher
from syne_tune.optimizer.schedulers.transfer_learning.transfer_learning_task_evaluation import (
    TransferLearningTaskEvaluations,
)

import archferry

# The peer's model depends on the source evaluations alone, so seeds with one agent share it.
_fitted = {}


class SyneTune(archferry.Searcher):
    collector = "random"
    needs_agent = True

    def setup(self):
        if self.agent is not None:
            key = self.agent.fingerprint()
            if key not in _fitted:
                if len(_fitted) >= 10:
                    _fitted.clear()
                _fitted[key] = self._fit()
            self._peer = _fitted[key]
            self._peer.random_state = np.random.RandomState(self.seed)

    def _fit(self):
        space = {decision.name: choice(list(decision.options)) for decision in self.space.decisions}
        evaluations = {
            history.task: TransferLearningTaskEvaluations(
                space,
                pd.DataFrame([self.space.choices(design) for design in history.designs]),
                ["loss"],
                -history.rewards.reshape(-1, 1, 1, 1),
            )
            for history in self.agent.histories
        }
        with contextlib.redirect_stdout(io.StringIO()):
            return quantile_based_searcher.QuantileBasedSurrogateSearcher(
                space, evaluations, random_seed=self.agent.seed
            )

    def ask(self, taken):
        wanted = np.array([self.space.design(self._peer.suggest())])
        return self.space.repair(wanted, self.rng)[0]
