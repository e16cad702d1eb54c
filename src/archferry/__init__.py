"""Neural architecture search that carries over between tasks (CATCH) and domains (AdaptNAS)."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `--help` and `read_results` never wait for torch or Ray.
_EXPORTS = {
    "Decision": "core.space",
    "InputError": "core.errors",
    "RunError": "core.errors",
    "Space": "core.space",
    "adapt": "jobs.adapt",
    "load_classifier": "jobs.train",
    "train": "jobs.train",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'archferry' has no attribute {name!r}")
    return getattr(importlib.import_module(f"archferry.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
