"""The design MDP (CATCH, appendix Table 3): one decision per step, the reward at the end.

An observation is one float32 vector: z, the decisions so far (one-hot, zeros where undecided),
the step (one-hot), and last the action mask. An action is the index of an option.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from archferry.core.errors import RunError
from archferry.core.space import Space, as_designs
from archferry.core.task import Outcome, Task
from archferry.tasks.loading import load_task

Z_SIZE = 10
_Z_BOUND = 100.0

Rewards = Callable[[np.ndarray], np.ndarray]
"""(n, decisions) finished designs to their n rewards."""


def observation_space(space: Space) -> gym.spaces.Box:
    rest = space.one_hot_size + len(space.sizes) + space.sizes.max()
    low = np.concatenate([np.full(Z_SIZE, -_Z_BOUND), np.zeros(rest)]).astype(np.float32)
    return gym.spaces.Box(low, np.where(low < 0, -low, np.float32(1)))


def action_space(space: Space) -> gym.spaces.Discrete:
    return gym.spaces.Discrete(int(space.sizes.max()))


class DesignVectorEnv(VectorEnv):
    """Episodes in lockstep. `reset(options={"z": z})` takes one z for all, or one for each.

    A masked action is replaced by the nearest legal one, so that policies which ignore the mask
    still finish legal designs. Without `rewards`, every reward is 0.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(self, space: Space, num_envs: int, rewards: Rewards | None = None) -> None:
        self.space = space
        self.num_envs = num_envs
        self.rewards = rewards
        self.single_observation_space = observation_space(space)
        self.single_action_space = action_space(space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._options = np.arange(space.sizes.max())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._z = np.clip((options or {}).get("z", 0.0), -_Z_BOUND, _Z_BOUND)
        self._step = 0
        self.designs = np.zeros((self.num_envs, len(self.space.sizes)), dtype=np.int64)
        return self._observe()

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        length = len(self.space.sizes)
        if self._step == length:
            observations, info = self.reset(options={"z": self._z})
        else:
            distance = np.abs(self._options - np.asarray(actions)[:, None])
            self.designs[:, self._step] = np.where(self._mask, distance, np.inf).argmin(1)
            self._step += 1
            observations, info = self._observe()
        done = self._step == length
        rewards = self.rewards(self.designs) if done and self.rewards else np.zeros(self.num_envs)
        terminated = np.full(self.num_envs, done)
        return observations, rewards, terminated, np.zeros_like(terminated), info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        space, step = self.space, self._step
        prefixes = self.designs[:, :step]
        steps = np.zeros((self.num_envs, len(space.sizes)), dtype=np.float32)
        self._mask = np.zeros((self.num_envs, len(self._options)), dtype=bool)
        if step < len(space.sizes):
            steps[:, step] = 1
            self._mask[:, : space.sizes[step]] = space.mask(prefixes)
        z = np.broadcast_to(self._z, (self.num_envs, Z_SIZE))
        parts = [z, space.one_hot(prefixes), steps, self._mask]
        observations = np.concatenate(parts, axis=1, dtype=np.float32)
        return observations, {"action_mask": self._mask.astype(np.int8)}


class DesignEnv(gym.Env):
    """`archferry/Design-v0`. The last reward is the task's, negated if the task minimises."""

    def __init__(self, task: str | Task | dict[str, Any] = "nb201/cifar10", **options: Any) -> None:
        # RLlib passes its `env_config` as the one argument.
        self.task = load_task(**task) if isinstance(task, dict) else load_task(task, **options)
        self._batch = DesignVectorEnv(self.task.space, 1, self._rewards)
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._batch.reset(options=options)
        return observations[0], {"action_mask": info["action_mask"][0]}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, _, masks = self._batch.step(np.array([action]))
        info = {"action_mask": masks["action_mask"][0]}
        if terminated[0]:
            info["arch"] = self.task.space.format(as_designs(self._batch.designs)[0])
        return observations[0], float(rewards[0]), bool(terminated[0]), False, info

    def _rewards(self, designs: np.ndarray) -> np.ndarray:
        design = self.task.space.canonical(as_designs(designs)[0])
        outcome = Outcome.of(self.task.evaluate(design))
        if outcome.reward is None:
            raise RunError(f"{self.task.space.format(design)} has no reward. {outcome.error}.")
        return np.array([-outcome.reward if self.task.minimize else outcome.reward])
