"""RLlib's PPO learner, with the encoder's and the evaluator's losses added."""

import logging
import warnings
from typing import Any

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from archferry.catch.module import CONTEXT_KL, PREDICTIONS, REPLAY, ControllerModule, PaperModule
from archferry.catch.settings import ControllerSettings, PaperSettings
from archferry.core.errors import RunError
from archferry.core.space import Space
from archferry.envs.design import action_space, observation_space

# Every RLModule warns about a deprecated argument that RLlib itself passes.
logging.getLogger("ray._common.deprecation").addFilter(
    lambda record: "RLModule(config=" not in record.getMessage()
)


class CatchLearner(PPOTorchLearner):
    """One Adam for each of the module's networks, registered under the network's name."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        for name, network in self.module[module_id].named_children():
            parameters = list(network.parameters())
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=torch.optim.Adam(parameters, fused=True),
                params=parameters,
                lr_or_lr_schedule=config.learner_config_dict.get(f"{name}_lr", config.lr),
            )

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> torch.Tensor:
        loss = super().compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )
        if CONTEXT_KL in fwd_out:
            loss = loss + config.learner_config_dict["kl_weight"] * fwd_out[CONTEXT_KL]
        if PREDICTIONS in fwd_out:
            _, targets, weights = batch[REPLAY]
            huber = torch.nn.functional.huber_loss(fwd_out[PREDICTIONS], targets, reduction="none")
            loss = loss + (weights * huber).mean()
        return loss

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        names = (name for name, _ in self.module[DEFAULT_MODULE_ID].named_children())
        return {name: self.get_optimizer(DEFAULT_MODULE_ID, name) for name in names}

    def set_rates(self, lr: float, entropy_weight: float) -> None:
        """Set the controller's rates, which CATCH changes between tasks and not by time step."""
        self.optimizers["controller"].param_groups[0]["lr"] = lr
        self.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = _Constant(entropy_weight)

    def gradient_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """One step on a tensor batch, and the module's outputs.

        `Learner.update` would spend more on metrics and gradient checks than on the step, and it
        zeroes NaN gradients and carries on.
        """
        # RLlib's explained variance, which is only logged, warns about a batch of one row.
        with torch.enable_grad(), warnings.catch_warnings(action="ignore", category=UserWarning):
            outputs = self.module[DEFAULT_MODULE_ID].forward_train(batch)
            loss = self.compute_loss_for_module(
                module_id=DEFAULT_MODULE_ID, config=self.config, batch=batch, fwd_out=outputs
            )
            if not loss.isfinite():
                raise RunError("The searcher's loss is not finite. Lower its learning rates.")
            self.compute_gradients({DEFAULT_MODULE_ID: loss})
        for optimizer in self.optimizers.values():
            optimizer.step()
        return outputs


class _Constant:
    """The part of RLlib's Scheduler that its PPO loss reads."""

    def __init__(self, value: float) -> None:
        self._value = value

    def get_current_value(self) -> float:
        return self._value


def module_spec(design_size: int, settings: ControllerSettings, seed: int) -> RLModuleSpec:
    return RLModuleSpec(
        module_class=PaperModule if isinstance(settings, PaperSettings) else ControllerModule,
        model_config={"seed": seed, "design_size": design_size},
    )


def configure(config: PPOConfig, space: Space, settings: ControllerSettings) -> Any:
    """Fill a PPO config with the controller's spaces, learner and loss."""
    return (
        config.environment(
            observation_space=observation_space(space), action_space=action_space(space)
        )
        .learners(
            learner_class=CatchLearner,
            learner_config_dict=settings.model_dump(),
            add_default_connectors_to_learner_pipeline=False,
        )
        .training(
            lr=settings.lr,
            gamma=settings.discount,
            lambda_=settings.gae_lambda,
            clip_param=settings.clip,
            entropy_coeff=settings.entropy_weight,
            vf_loss_coeff=settings.value_weight,
            vf_clip_param=float("inf"),
            use_kl_loss=False,
        )
    )


def build_learner(space: Space, settings: ControllerSettings, seed: int) -> CatchLearner:
    """A learner in this process. It needs no running Ray."""
    spaces = {DEFAULT_MODULE_ID: (observation_space(space), action_space(space))}
    config = PPOConfig().rl_module(rl_module_spec=module_spec(space.one_hot_size, settings, seed))
    return configure(config, space, settings).build_learner(spaces=spaces)
