"""What the two CATCH searchers share: a controller, a history and an agent's weights."""

from abc import abstractmethod
from typing import Any

import numpy as np

from archferry.catch.controller import Controller
from archferry.catch.learner import CatchLearner, build_learner
from archferry.core.agent import Agent
from archferry.core.searcher import Searcher
from archferry.core.space import Design, Space, as_designs
from archferry.spaces.restricted import unrestricted


class ControllerSearcher(Searcher):
    """`learner` is given when an RLlib Algorithm owns it; otherwise one is built."""

    def __init__(
        self,
        space: Space,
        seed: int = 0,
        agent: Agent | None = None,
        settings: Any = None,
        learner: CatchLearner | None = None,
    ) -> None:
        settings = settings or self.settings_class()
        self.controller = Controller(space, learner or build_learner(space, settings, seed))
        self.designs: list[Design] = []
        self.rewards: list[float] = []
        self.latents: list[np.ndarray] = []
        """z at each proposal."""
        super().__init__(space, seed, agent if settings.meta else None, settings)

    @property
    @abstractmethod
    def family(self) -> str:
        """The key of this searcher's weights in an agent."""

    def learned(self) -> dict[str, Any] | None:
        """The agent's weights for this searcher, trained now if it was made for another."""
        if self.agent is None:
            return None
        if self.family not in self.agent.learned:
            student = type(self)(unrestricted(self.space), self.agent.seed, settings=self.settings)
            return student.learn(self.agent.histories)[self.family]
        return self.agent.learned[self.family]

    def tell(self, design: Design, reward: float | None) -> None:
        self.designs.append(design)
        self.rewards.append(np.nan if reward is None else reward)

    def design_array(self, designs: list[Design]) -> np.ndarray:
        return np.array(designs, dtype=np.int64).reshape(-1, len(self.space.sizes))

    def get_state(self) -> dict[str, Any]:
        history = {"designs": self.design_array(self.designs), "rewards": np.array(self.rewards)}
        history["latents"] = np.array(self.latents, dtype=np.float32)
        return history | {"controller": self.controller.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.designs, self.rewards = as_designs(state["designs"]), state["rewards"].tolist()
        self.latents = list(state["latents"])
        self.controller.set_state(state["controller"])
