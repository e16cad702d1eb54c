"""Searchers by name. `catch-paper+evaluator=false` is `catch-paper` with one option changed."""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any

from archferry.core.agent import Agent
from archferry.core.errors import InputError, unknown
from archferry.core.searcher import Searcher
from archferry.core.settings import Settings, gather
from archferry.core.space import Space
from archferry.core.user_code import load_user_code, names_user_code

SEARCHERS = {
    "catch": "catch.searcher:Catch",
    "catch-paper": "catch.paper:PaperCatch",
    "random": "searchers.random:RandomSearcher",
    "evolution": "searchers.evolution:Evolution",
    "reinforce": "searchers.reinforce:Reinforce",
    "replay": "searchers.replay:Replay",
    "optuna-tpe": "searchers.optuna_adapter:OptunaTPE",
    "optuna-gp": "searchers.optuna_adapter:OptunaGP",
}
ALIASES = {
    "catch-cold": "catch+meta=false",
    "catch-survey": "catch+meta=false+optimism=8+rounds=1",
}
# These searchers' modules import torch, which a mistyped option should not have to wait for.
_LIGHT_SETTINGS = {"catch": "CatchSettings", "catch-paper": "PaperSettings"}


@dataclass(frozen=True)
class SearcherSpec:
    name: str
    """As the user wrote it, and as it stands in the `searcher` column."""
    source: Any
    settings: Settings

    @classmethod
    def parse(cls, searcher: str | type[Searcher]) -> "SearcherSpec":
        if isinstance(searcher, type):
            return cls(searcher.__name__, searcher, _searcher_class(searcher).settings_class())
        base, *options = str(searcher).strip().split("+")
        base, *presets = ALIASES.get(base, base).split("+")
        if base not in SEARCHERS and not names_user_code(base):
            error = unknown("searcher", base, [*SEARCHERS, *ALIASES])
            raise InputError(f"{error} Your own is module:Class.")
        if base in _LIGHT_SETTINGS:
            settings = pkgutil.resolve_name(f"archferry.catch.settings:{_LIGHT_SETTINGS[base]}")
        else:
            settings = _searcher_class(base).settings_class
        return cls(searcher.strip(), base, settings.create(**gather(None, {}, presets + options)))

    @property
    def is_built_in(self) -> bool:
        return self.source in SEARCHERS

    @property
    def searcher_class(self) -> type[Searcher]:
        return _searcher_class(self.source)

    @property
    def transfers(self) -> bool:
        """Whether the searcher uses an agent."""
        if self.source in _LIGHT_SETTINGS:
            return self.settings.meta  # type: ignore[attr-defined]
        return self.searcher_class.collector is not None

    def build(self, space: Space, seed: int, agent: Agent | None = None) -> Searcher:
        return self.searcher_class(space, seed, agent, self.settings)


def _searcher_class(source: Any) -> type[Searcher]:
    found = source
    if isinstance(source, str):
        builtin = SEARCHERS.get(source)
        found = pkgutil.resolve_name(f"archferry.{builtin}") if builtin else load_user_code(source)
    if not (isinstance(found, type) and issubclass(found, Searcher)):
        raise InputError(f"{source} is not a searcher. Make it a subclass of archferry.Searcher.")
    if inspect.isabstract(found):
        raise InputError(f"{found.__name__} cannot search. Give it a method ask(self, taken).")
    try:
        inspect.signature(found).bind("space", "seed", "agent", "settings")
    except TypeError:
        raise InputError(
            f"{found.__name__} has an __init__ of its own. Rename it setup(self), which is called "
            "once self.space and self.rng exist."
        ) from None
    return found
