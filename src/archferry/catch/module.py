"""The controller as an RLlib module. The paper's variant also holds its encoder and evaluator."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from archferry.catch.networks import ContextEncoder, RewardEvaluator, kl_to_prior, mlp
from archferry.envs.design import Z_SIZE

# Minus infinity would make the entropy's gradient NaN.
MASKED_LOGIT = -1e9

CONTEXT = "context"
"""Batch key: the one-hot designs and the rewards to encode, and the noise for drawing z."""
REPLAY = "replay"
"""Batch key: one-hot designs for the evaluator, their scaled rewards and their replay weights."""
CONTEXT_KL = "context_kl"
PREDICTIONS = "predictions"


class ControllerModule(TorchRLModule, ValueFunctionAPI):
    """A masked policy and a value function over the design MDP's observations."""

    def setup(self) -> None:
        self.option_count = int(self.action_space.n)
        # The weights depend on the search's seed alone, and the caller's generator is untouched.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.model_config["seed"])
            self.build_networks()

    def build_networks(self) -> None:
        self.controller = mlp(self.observation_space.shape[0], self.option_count + 1)

    def logits_and_values(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.controller(observations)
        masked = observations[..., -self.option_count :] == 0
        return outputs[..., :-1].masked_fill(masked, MASKED_LOGIT), outputs[..., -1]

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        logits, values = self.logits_and_values(batch[Columns.OBS])
        # RLlib hands the embeddings to compute_values, which saves a second forward pass.
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: values}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        return self.logits_and_values(batch[Columns.OBS])[1] if embeddings is None else embeddings


class PaperModule(ControllerModule):
    def build_networks(self) -> None:
        super().build_networks()
        self.encoder = ContextEncoder(self.model_config["design_size"])
        self.evaluator = RewardEvaluator(self.model_config["design_size"])

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """z is encoded again, so that all three losses reach the encoder."""
        observations, z, extras = batch[Columns.OBS], torch.zeros(Z_SIZE), {}
        if CONTEXT in batch:
            designs, rewards, noise = batch[CONTEXT]
            mean, variance = self.encoder(designs, rewards)
            z = mean + variance.sqrt() * noise
            extras[CONTEXT_KL] = kl_to_prior(mean, variance)
        if REPLAY in batch:
            extras[PREDICTIONS] = self.evaluator(batch[REPLAY][0], z)
        observations = torch.cat([z.expand(len(observations), -1), observations[:, Z_SIZE:]], 1)
        return self._forward({Columns.OBS: observations}) | extras
