"""A searcher proposes designs and learns from their rewards. It never holds a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from typing import Any, ClassVar, Protocol

import numpy as np

from archferry.core.agent import Agent, History
from archferry.core.settings import Settings
from archferry.core.space import Design, Space, as_designs

ITSELF = "itself"
"""As a `collector`: one searcher takes the sources in turns, through its `begin_task`."""


class SpaceExhausted(Exception):
    """Every design has been evaluated or is being evaluated."""


class Limits(Protocol):
    """Constraints that are checked before an evaluation, and cost none."""

    def admits(self, design: Design) -> bool: ...

    def may_admit(self, designs: Sequence[Design]) -> np.ndarray:
        """A quick guess for each design, which errs towards true."""

    def find(self, taken: Set[Design], rng: np.random.Generator) -> Design:
        """An admitted design that is not taken, or `SpaceExhausted`."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class Searcher(ABC):
    """Write `ask`, and `tell` to learn. `self.space` samples and mutates designs.

    Draw all randomness from `self.rng`: a run then resumes exactly, with no more code.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    collector: ClassVar[str | None] = None
    """For a searcher that uses an agent: the searcher that should evaluate its source tasks."""
    needs_agent: ClassVar[bool] = False

    def __init__(
        self, space: Space, seed: int = 0, agent: Agent | None = None, settings: Any = None
    ) -> None:
        self.space = space
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self.agent = agent
        self.settings: Any = settings or self.settings_class()
        self.limits: Limits | None = None
        self.setup()

    def setup(self) -> None:  # noqa: B027
        """Build the searcher's own state."""

    @abstractmethod
    def ask(self, taken: Set[Design]) -> Design:
        """A legal design: an option's index for each decision, or a dict of choices.

        `taken` holds the canonical designs that are evaluated or pending.
        """

    def tell(self, design: Design, reward: float | None) -> None:  # noqa: B027
        """Learn a result: higher is better, None is a failure.

        Results come in any order, in canonical spelling, and may be for designs never proposed.
        """

    def repeated(self, design: Design, reward: float | None) -> None:  # noqa: B027
        """The last proposal was taken, or over the limits. `reward` is its result, if any."""

    def get_state(self) -> dict[str, Any] | None:
        """Arrays, tensors and JSON values. With None, a resumed run replays its trials."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("A searcher that has get_state needs set_state too.")

    def learn(self, histories: Sequence[History]) -> dict[str, Any]:
        """Meta-train on finished evaluations. The result becomes `Agent.learned`."""
        return {}


def fresh_design(space: Space, taken: Set[Design], rng: np.random.Generator) -> Design:
    """A random design that is not taken."""
    for count in (4, 512):
        for design in as_designs(space.sample(rng, count)):
            if space.canonical(design) not in taken:
                return design
    # So few are left that walking past the taken ones is the quickest way to them.
    for design in space.designs(rng):
        if space.canonical(design) not in taken:
            return design
    raise SpaceExhausted
