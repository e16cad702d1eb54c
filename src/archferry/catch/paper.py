"""`catch-paper`: CATCH as published (Chen, Duan et al., ECCV 2020)."""

import math
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns

from archferry.catch.base import ControllerSearcher
from archferry.catch.controller import Controller, Episodes, one_thread
from archferry.catch.module import CONTEXT, PREDICTIONS, REPLAY
from archferry.catch.replay import Priorities
from archferry.catch.scaling import normal_scores
from archferry.catch.settings import PaperSettings
from archferry.core.agent import History
from archferry.core.searcher import ITSELF, fresh_design
from archferry.core.space import Design, Space, as_designs
from archferry.envs.design import Z_SIZE

# Episodes per wanted candidate. The spare ones replace repeats and designs that are taken.
_OVERSAMPLING = 4
_LEAST_CHANCE = 0.01


class PaperCatch(ControllerSearcher):
    family = "catch-paper"
    collector = ITSELF
    settings_class = PaperSettings
    settings: PaperSettings

    def setup(self) -> None:
        if learned := self.learned():
            self.controller.load_weights(learned["weights"])
        if self.settings.learning == "encoder":
            self.controller.module.controller.requires_grad_(False)
            self.controller.module.evaluator.requires_grad_(False)
        self._updates = 0
        self.begin_task(self.space, meta_training=False)

    def begin_task(self, space: Space, meta_training: bool) -> None:
        """Keep the weights; empty the history and the buffers, and reset the exploration."""
        self.space = space
        self.controller = Controller(space, self.controller.learner)
        self.designs, self.rewards = [], []
        self._meta_training = meta_training
        self._priorities = Priorities()
        self._memory: list[Episodes] = []
        self._z_when_asked: dict[Design, np.ndarray] = {}

    @property
    def exploration(self) -> float:
        """Table 5's epsilon, which falls by its decay rate in each of the first epochs."""
        settings = self.settings
        start = settings.meta_exploration if self._meta_training else settings.exploration
        epochs = min(len(self.designs), settings.exploration_decay_steps)
        return max(0.0, start - settings.exploration_decay * epochs)

    @one_thread()
    def ask(self, taken: Set[Design]) -> Design:
        z = self.draw_z()
        self.latents.append(z)
        candidates = self._candidates(z, taken)
        if not self.settings.evaluator or self.rng.random() < self.exploration:
            design = candidates[0]  # The candidates are independent draws.
        else:
            design = candidates[self.rate(candidates, z).argmax()]
        self._z_when_asked[design] = z
        return design

    @one_thread()
    def tell(self, design: Design, reward: float | None) -> None:
        z = self._z_when_asked.pop(design) if design in self._z_when_asked else self.draw_z()
        super().tell(design, reward)
        self._priorities.add()
        self._memory.append(self.controller.retrace(z, np.array([design])))
        del self._memory[: -math.ceil(self.settings.memory / len(design))]
        self._update()

    @torch.no_grad()
    def draw_z(self) -> np.ndarray:
        if not self.settings.encoder:
            return np.zeros(Z_SIZE, dtype=np.float32)
        designs, rewards, noise = self._context(*self._history())
        mean, variance = self.controller.module.encoder(designs, rewards)
        return (mean + variance.sqrt() * noise).numpy()

    @torch.no_grad()
    def rate(self, candidates: list[Design], z: np.ndarray) -> np.ndarray:
        designs = torch.from_numpy(self.space.one_hot(np.array(candidates)))
        return self.controller.module.evaluator(designs, torch.from_numpy(z)).numpy()

    def learn(self, histories: Sequence[History]) -> dict[str, Any]:
        """Go through finished evaluations as meta-training would have met them."""
        length = self.settings.meta_episode
        for start in range(0, max((len(h.rewards) for h in histories), default=0), length):
            for history in histories:
                self.begin_task(self.space, meta_training=True)
                designs = as_designs(history.designs[start : start + length])
                for design, reward in zip(designs, history.rewards[start:], strict=False):
                    self.tell(design, reward)
        return {self.family: {"weights": self.controller.weights()}}

    def _candidates(self, z: np.ndarray, taken: Set[Design]) -> list[Design]:
        wanted = self.settings.candidates
        episodes = self.controller.sample(z, _OVERSAMPLING * wanted, self.rng)
        drawn = map(self.space.canonical, as_designs(episodes.designs))
        candidates = dict.fromkeys(design for design in drawn if design not in taken)
        if len(candidates) < wanted:  # The policy has collapsed.
            uniform = map(self.space.canonical, as_designs(self.space.sample(self.rng, wanted)))
            candidates |= dict.fromkeys(design for design in uniform if design not in taken)
        return list(candidates)[:wanted] or [
            self.space.canonical(fresh_design(self.space, taken, self.rng))
        ]

    def _history(self) -> tuple[torch.Tensor, torch.Tensor]:
        designs = self.space.one_hot(self.design_array(self.designs))
        scores = normal_scores(np.array(self.rewards)).astype(np.float32)
        return torch.from_numpy(designs), torch.from_numpy(scores)

    def _context(self, designs: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, ...]:
        chosen = torch.from_numpy(self.rng.permutation(len(scores))[: self._batch_size()])
        noise = torch.from_numpy(self.rng.standard_normal(Z_SIZE, dtype=np.float32))
        return designs[chosen], scores[chosen], noise

    def _batch_size(self) -> int:
        return math.ceil(self.settings.batch_share * len(self.designs))

    def ppo_batch(self) -> dict[str, Any]:
        """The memory's transitions, with rewards scaled over the whole history."""
        memory = Episodes(*map(np.concatenate, zip(*self._memory, strict=True)))
        with torch.no_grad():
            observations = torch.from_numpy(memory.observations)
            values = self.controller.module.logits_and_values(observations)[1].numpy()
        scores = normal_scores(np.array(self.rewards))[-len(self._memory) :]
        batch = self.controller.batch(memory._replace(values=values), scores)
        # A design that the policy would hardly draw, such as a uniform top-up, would get an
        # unbounded PPO ratio, which the clip does not limit when the advantage is negative.
        batch[Columns.ACTION_LOGP].clamp_(min=math.log(_LEAST_CHANCE))
        return {name: rows[-self.settings.memory :] for name, rows in batch.items()}

    def _update(self) -> None:
        settings, learner = self.settings, self.controller.learner
        decay = settings.lr_decay ** (self._updates // settings.lr_decay_every)
        if self._meta_training:
            learner.set_rates(decay * settings.meta_lr, settings.meta_entropy_weight)
        else:
            learner.set_rates(decay * settings.lr, settings.entropy_weight)
        self._updates += 1
        annealed = settings.correction_step * (len(self.designs) - 1)
        correction = min(1.0, settings.correction_exponent + annealed)
        designs, scores = self._history()
        batch = self.ppo_batch()
        for _ in range(settings.passes):
            if settings.encoder:
                batch[CONTEXT] = self._context(designs, scores)
            if settings.evaluator:
                drawn, weights = self._priorities.draw(
                    self._batch_size(), settings.priority_exponent, correction, self.rng
                )
                batch[REPLAY] = designs[drawn], scores[drawn], torch.from_numpy(weights).float()
            outputs = learner.gradient_step(batch)
            if settings.evaluator:
                errors = outputs[PREDICTIONS].detach() - scores[drawn]
                self._priorities.update(drawn, errors.numpy())

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "updates": self._updates,
            "meta_training": self._meta_training,
            "priorities": self._priorities.values.copy(),
            "memory": [tuple(episode) for episode in self._memory],
            "z_when_asked": dict(self._z_when_asked),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._updates, self._meta_training = state["updates"], state["meta_training"]
        self._priorities.values = state["priorities"].copy()
        self._memory = [Episodes(*episode) for episode in state["memory"]]
        self._z_when_asked = dict(state["z_when_asked"])
