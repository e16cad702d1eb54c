"""CATCH as an RLlib algorithm, to `train()`, checkpoint and restore like any other."""

import logging
import warnings
from typing import Any, Self

import ray
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from archferry.catch.learner import configure, module_spec
from archferry.catch.paper import PaperCatch
from archferry.catch.searcher import Catch
from archferry.core.agent import Agent
from archferry.core.errors import InputError, unknown
from archferry.core.study import Study
from archferry.core.task import SerialExecutor, Task
from archferry.envs.design import DesignEnv
from archferry.spaces.transfer import carry_agent
from archferry.tasks.loading import load_task

_SEARCHERS: dict[str, type[Catch | PaperCatch]] = {"catch": Catch, "catch-paper": PaperCatch}

# RLlib offers every algorithm a way back to its old API, which this one does not have.
logging.getLogger("ray.rllib.algorithms.algorithm_config").addFilter(
    lambda record: "running CATCH on the new API stack" not in record.getMessage()
)


class CATCHConfig(PPOConfig):
    """Call `search` first. `training(lr=, entropy_coeff=, clip_param=, ...)` may follow it."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or CATCH)
        self.searcher = "catch"
        self.agent: Agent | None = None
        self.design_size = 0
        self.evaluations_per_iteration = 10
        # The controller steps its own vectorised environment, and one design a round is rewarded.
        self.num_env_runners = 0

    def search(
        self,
        task: str | Task,
        *,
        searcher: str = "catch",
        agent: Agent | str | None = None,
        evaluations_per_iteration: int = 10,
        **options: Any,
    ) -> Self:
        """`options` are the searcher's, such as `evaluator=False`."""
        if searcher not in _SEARCHERS:
            raise unknown("searcher", searcher, _SEARCHERS)
        settings: Any = _SEARCHERS[searcher].settings_class.create(**options)
        loaded = load_task(task)
        if agent is not None:
            agent = agent if isinstance(agent, Agent) else Agent.load(agent)
            agent = carry_agent(agent, loaded.space)
        self.searcher, self.agent = searcher, agent
        self.design_size = loaded.space.one_hot_size
        self.evaluations_per_iteration = evaluations_per_iteration
        self.environment(DesignEnv, env_config={"task": task})
        return configure(self, loaded.space, settings)

    @property
    def searcher_settings(self) -> Any:
        rates = {"lr": self.lr, "entropy_weight": self.entropy_coeff}
        return _SEARCHERS[self.searcher].settings_class.create(**self.learner_config_dict | rates)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return module_spec(self.design_size, self.searcher_settings, self.seed or 0)

    def validate(self) -> None:
        if not self.design_size:
            raise InputError("The config has no task. Call config.search(task) first.")
        if self.num_learners:
            raise InputError("CATCH's small networks learn in one process. Set num_learners=0.")
        super().validate()


class CATCH(PPO):
    """Each `train()` evaluates a few more designs. `algorithm.study` holds the results."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # RLlib would start Ray with its defaults, which listen on every network interface.
        if not ray.is_initialized():
            raise InputError(
                "Ray is not running. Build CATCH inside `with archferry.local_ray():`."
            )
        super().__init__(*args, **kwargs)

    @classmethod
    def get_default_config(cls) -> CATCHConfig:
        return CATCHConfig()

    def setup(self, config: CATCHConfig) -> None:
        with warnings.catch_warnings():
            # RLlib registers each algorithm's environment with Gymnasium under the same name.
            warnings.filterwarnings("ignore", ".*Overriding environment rllib-")
            super().setup(config)
        self._task = load_task(self.config.env_config["task"])
        self.study = self._new_study()

    def _new_study(self) -> Study:
        config, task = self.config, self._task
        (learner,) = (found.get() for found in self.learner_group.foreach_learner(lambda own: own))
        searcher = _SEARCHERS[config.searcher](
            task.space, config.seed or 0, config.agent, config.searcher_settings, learner
        )
        self._module = searcher.controller.module
        names = {"task_name": task.name, "searcher_name": config.searcher}
        return Study(task.space, searcher, minimize=task.minimize, **names)

    def training_step(self) -> None:
        budget = len(self.study.finished) + self.config.evaluations_per_iteration
        self.study.run(SerialExecutor(self._task), budget)
        self.metrics.log_value("evaluations", len(self.study.finished), window=1)
        self.metrics.log_value("best_reward", self.study.best.reward, window=1)
        # `get_module()` and `evaluate()` use the env runner's copy of the module.
        self.env_runner.module.load_state_dict(self._module.state_dict())

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return super().get_state(*args, **kwargs) | {"study": self.study.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "study" in state:
            self.study = self._new_study()
            self.study.set_state(state["study"])
