"""Neural architecture search that carries over between tasks (CATCH) and domains (AdaptNAS)."""

import contextlib
import importlib
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `--help` and `read_results` never wait for torch or Ray.
_EXPORTS = {
    "Agent": "core.agent",
    "ChoiceSpace": "spaces.choices",
    "Decision": "core.space",
    "FunctionTask": "tasks.function",
    "Outcome": "core.task",
    "Searcher": "core.searcher",
    "Settings": "core.settings",
    "SpaceExhausted": "core.searcher",
    "Study": "jobs.study",
    "SweepFailed": "analysis.sweep",
    "Task": "core.task",
    "Trial": "core.study",
    "TuneSearcher": "platform.tune_searcher",
    "Wiring": "core.space",
    "check_space": "spaces.check",
    "compare": "api",
    "export": "jobs.export",
    "import_table": "jobs.import_table",
    "inspect": "jobs.inspect",
    "report": "analysis.report",
    "ResidualSpace": "spaces.residual",
    "load_space": "spaces.registry",
    "load_task": "tasks.loading",
    "local_ray": "platform.cluster",
    "meta_train": "api",
    "read_results": "analysis.results",
    "read_sweep": "analysis.sweep",
    "search": "api",
    "sweep": "api",
    "InputError": "core.errors",
    "RunError": "core.errors",
    "Space": "core.space",
    "adapt": "jobs.adapt",
    "load_classifier": "jobs.trained_network",
    "load_network": "jobs.trained_network",
    "train": "api",
}
__all__ = list(_EXPORTS)

# `gymnasium.make("archferry:...")` relies on this import to register. Training needs no Gymnasium.
with contextlib.suppress(ImportError):
    import gymnasium

    gymnasium.register("archferry/Design-v0", entry_point="archferry.envs.design:DesignEnv")


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'archferry' has no attribute {name!r}")
    return getattr(importlib.import_module(f"archferry.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
