"""Carrying evaluations between spaces that have the same decisions and options."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from archferry.core.agent import Agent, History
from archferry.core.errors import InputError
from archferry.core.space import Space, option_key
from archferry.spaces.choices import InferredSpace, column_key
from archferry.spaces.restricted import unrestricted

Description = dict[str, Any]
"""What `Space.describe` returns."""


def _options(description: Description) -> dict[str, list[Any]]:
    """A table's header may spell a decision's name in its own way."""
    return {column_key(name): options for name, options in description["decisions"].items()}


def difference(first: Description, second: Description) -> str | None:
    """Why two spaces are not the same one, in words. Order does not matter."""
    if first["name"] != second["name"]:
        return f"{first['name']} against {second['name']}"
    if _options(first).keys() != _options(second).keys():
        why = f"decisions {list(first['decisions'])} against {list(second['decisions'])}"
        is_guessed = first.get("inferred") or second.get("inferred")
        return why + " (--set decisions=[a,b] names a table's)" * bool(is_guessed)
    for name, options in _options(first).items():
        others = _options(second)[name]
        keys, other_keys = set(map(option_key, options)), set(map(option_key, others))
        # A table need not hold every option of the space that it was made in.
        lacks = not (other_keys <= keys or first.get("inferred"))
        adds = not (keys <= other_keys or second.get("inferred"))
        if lacks or adds or not keys & other_keys:
            return f"{name} has the options {options} against {others}"
    return None


def same_layout(first: Description, second: Description) -> bool:
    """Whether a design's indices mean the same in both."""
    return list(first["decisions"].items()) == list(second["decisions"].items())


def common_space(names: Sequence[str], spaces: Sequence[Space]) -> Space:
    """The one space of several tasks."""
    declared = [s for s in map(unrestricted, spaces) if not isinstance(s, InferredSpace)]
    reference = declared[0] if declared else spaces[0]
    for name, space in zip(names, spaces, strict=True):
        if why := difference(space.describe(), reference.describe()):
            raise InputError(f"{name} is in another space than the other sources: {why}. Drop it.")
    if declared:
        return reference
    options = [space.describe()["decisions"] for space in spaces]
    return InferredSpace({name: [v for o in options for v in o[name]] for name in options[0]})


def carry_history(history: History, origin: Description, space: Space) -> History:
    """The same evaluations in the indices of `space`, without those of options that it lacks."""
    columns, before = [], _options(origin)
    for decision in space.decisions:
        indices = {option_key(option): index for index, option in enumerate(decision.options)}
        table = [indices.get(option_key(o), -1) for o in before[column_key(decision.name)]]
        step = list(before).index(column_key(decision.name))
        columns.append(np.array(table)[history.designs[:, step]])
    designs = np.column_stack(columns)
    kept = (designs >= 0).all(1)
    return History(history.task, designs[kept], history.rewards[kept])


def carry_agent(agent: Agent, space: Space) -> Agent:
    """The agent, ready for `space`. If the layout differs, its weights are learned again."""
    description = space.describe()
    why = difference(agent.space, description)
    if not why and same_layout(agent.space, description):
        return agent
    carried = [] if why else [carry_history(h, agent.space, space) for h in agent.histories]
    histories = tuple(history for history in carried if len(history.rewards))
    if not histories:
        raise InputError(
            f"The agent was trained on another space: {why or 'they share no design'}.\n"
            "Meta-train one on tasks of this space, or search without an agent."
        )
    return Agent(description, histories, agent.seed, learned={})
