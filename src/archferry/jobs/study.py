"""The ask/tell study as users build it: from a searcher's name and an agent's folder."""

import logging
from pathlib import Path

from archferry.core import study
from archferry.core.agent import Agent
from archferry.core.errors import InputError
from archferry.core.searcher import Searcher
from archferry.core.task import Task
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.spaces.transfer import carry_agent
from archferry.tasks.loading import SpaceSpec, resolve_space

logger = logging.getLogger(__name__)

AgentSpec = Agent | str | Path | None


def resolve_agent(agent: AgentSpec) -> Agent | None:
    return agent if agent is None or isinstance(agent, Agent) else Agent.load(agent)


class Study(study.Study):
    """`trial = study.ask()`, then `study.tell(trial, reward)`. Several may be pending at once."""

    def __init__(
        self,
        space: SpaceSpec,
        searcher: str | type[Searcher] | SearcherSpec = "catch",
        *,
        agent: AgentSpec = None,
        seed: int = 0,
        minimize: bool = False,
        name: str = "study",
    ) -> None:
        spec = searcher if isinstance(searcher, SearcherSpec) else SearcherSpec.parse(searcher)
        space, agent = resolve_space(space), resolve_agent(agent)
        if seed < 0:
            raise InputError(f"The seed is {seed}. Use 0 or more.")
        if agent is not None:
            agent = carry_agent(agent, space)
            if not spec.transfers:
                logger.warning(f"`{spec.name}` searches without the agent. `catch` would use it.")
        elif spec.searcher_class.needs_agent:
            raise InputError(f"`{spec.name}` needs earlier tasks. Meta-train, and pass --agent.")
        built = spec.build(space, seed, agent)
        super().__init__(space, built, task_name=name, searcher_name=spec.name, minimize=minimize)

    @classmethod
    def of(cls, task: Task, spec: SearcherSpec, seed: int, agent: Agent | None = None) -> "Study":
        return cls(task.space, spec, agent=agent, seed=seed, minimize=task.minimize, name=task.name)
