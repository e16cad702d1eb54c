"""The user's own space: named decisions, each with a list of options."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from archferry.core.errors import InputError
from archferry.core.space import MAX_OPTIONS, Decision, Space, option_key


class ChoiceSpace(Space):
    """`ChoiceSpace({"width": [16, 32], "act": ["relu", "gelu"]})`. Options are JSON values."""

    def __init__(self, options: Mapping[str, Iterable[Any]]) -> None:
        if not isinstance(options, Mapping):
            raise InputError('A ChoiceSpace takes a dict, such as {"width": [16, 32]}.')
        super().__init__("choices", [_decision(name, values) for name, values in options.items()])


class InferredSpace(ChoiceSpace):
    """The options that a table happens to hold. The space behind the table may have more."""

    def __init__(self, seen: Mapping[str, Iterable[Any]]) -> None:
        super().__init__({name: _in_order(values) for name, values in seen.items()})

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"inferred": True}


def column_key(name: object) -> str:
    """`Valid Acc`, `valid-acc` and `valid_acc` are one column."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _in_order(values: Iterable[Any]) -> list[Any]:
    """The distinct values: numbers by size, then the others by their text."""
    distinct = {option_key(value): value for value in values}.values()
    return sorted(distinct, key=lambda v: (0, v) if isinstance(v, int | float) else (1, str(v)))


def _decision(name: str, values: Iterable[Any]) -> Decision:
    # A set's order differs between processes, and with it the result of a seed.
    if isinstance(values, str | set | frozenset | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"The options of {name!r} are {values!r}. Give them as a list.")
    if not isinstance(name, str):
        raise InputError(f"The decision name {name!r} is not text. Name it with a string.")
    limited = zip(range(MAX_OPTIONS + 1), values, strict=False)
    options = tuple(v.item() if isinstance(v, np.generic) else v for _, v in limited)
    try:
        keys = {option_key(option) for option in options}
    except TypeError:
        raise InputError(
            f"The options of {name!r} cannot be saved. Use numbers, text, None or lists of them, "
            "and look objects up by name in the objective."
        ) from None
    if not options or len(keys) < len(options):
        raise InputError(f"{name!r} has the options {list(options)}. List one or more, each once.")
    return Decision(name, options)
