"""The controller at work: episodes in the design MDP, and PPO batches made from them."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns

from archferry.catch.learner import CatchLearner
from archferry.core.space import Space
from archferry.envs.design import DesignVectorEnv


class Episodes(NamedTuple):
    """Every array starts with the axes (episode, step)."""

    designs: np.ndarray
    observations: np.ndarray
    logits: np.ndarray
    values: np.ndarray


def advantages(
    values: np.ndarray, final_rewards: np.ndarray, discount: float, gae_lambda: float
) -> np.ndarray:
    """GAE for (episode, step) values when only the last step is rewarded.

    The sum runs forward from each step; the appendix misprints it as running from step 0.
    """
    estimates = np.column_stack([discount * values[:, 1:], final_rewards]) - values
    for step in reversed(range(values.shape[1] - 1)):
        estimates[:, step] += discount * gae_lambda * estimates[:, step + 1]
    return estimates


class Controller:
    def __init__(self, space: Space, learner: CatchLearner) -> None:
        self.learner = learner
        self.module = learner.module[DEFAULT_MODULE_ID]
        self._env = functools.lru_cache(4)(functools.partial(DesignVectorEnv, space))

    def sample(self, z: np.ndarray, count: int, rng: np.random.Generator) -> Episodes:
        return self._play(z, count, lambda _, logits: (logits + _gumbel(rng, logits)).argmax(1))

    def retrace(self, z: np.ndarray, designs: np.ndarray) -> Episodes:
        """The episodes that would have built these designs."""
        return self._play(z, len(designs), lambda step, _: designs[:, step])

    @torch.no_grad()
    def _play(self, z: np.ndarray, count: int, choose: Any) -> Episodes:
        env = self._env(count)
        observations, _ = env.reset(options={"z": z})
        steps = []
        for step in range(len(env.space.sizes)):
            logits, values = self.module.logits_and_values(torch.from_numpy(observations))
            steps.append((observations, logits.numpy(), values.numpy()))
            observations = env.step(choose(step, logits.numpy()))[0]
        return Episodes(env.designs, *(np.stack(part, 1) for part in zip(*steps, strict=True)))

    def batch(self, episodes: Episodes, rewards: np.ndarray) -> dict[str, Any]:
        """One row per transition, in the columns that RLlib's PPO loss reads."""
        config = self.learner.config
        estimates = advantages(episodes.values, rewards, config.gamma, config.lambda_)
        columns = {
            Columns.OBS: episodes.observations,
            Columns.ACTIONS: episodes.designs,
            Columns.ACTION_DIST_INPUTS: episodes.logits,
            Columns.ADVANTAGES: estimates.astype(np.float32),
            Columns.VALUE_TARGETS: (estimates + episodes.values).astype(np.float32),
        }
        batch = {name: torch.from_numpy(array).flatten(0, 1) for name, array in columns.items()}
        log_chances = batch[Columns.ACTION_DIST_INPUTS].log_softmax(1)
        batch[Columns.ACTION_LOGP] = log_chances.gather(1, batch[Columns.ACTIONS][:, None])[:, 0]
        return batch

    def weights(self) -> dict[str, np.ndarray]:
        return {name: value.numpy().copy() for name, value in self.module.state_dict().items()}

    def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        self.module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    def get_state(self) -> dict[str, Any]:
        optimizers = {name: adam.state_dict() for name, adam in self.learner.optimizers.items()}
        return {"weights": self.weights(), "optimizers": copy.deepcopy(optimizers)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.load_weights(state["weights"])
        for name, adam in self.learner.optimizers.items():
            adam.load_state_dict(copy.deepcopy(state["optimizers"][name]))


def _gumbel(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    """Noise whose sum with logits has its largest entry distributed as their softmax."""
    return rng.gumbel(size=logits.shape)


_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


@contextmanager
def one_thread() -> Iterator[None]:
    """These matrices are too small for threads, whose number would also change the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)
