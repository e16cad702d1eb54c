"""Keeps results of a user's objective or searcher apart from those of its edited version."""

import hashlib
import inspect
import platform
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from archferry.core.errors import InputError
from archferry.core.run_folder import RunFolder
from archferry.core.task import Task
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.tasks.function import FunctionTask

Code = dict[str, str]
"""A digest for each objective or searcher that the user wrote."""

# Another version compiles the same text differently, so its digests say nothing.
_RECORD = f"code_in_python_{platform.python_version()}"


def code_of(*used: Task | SearcherSpec) -> Code:
    written: dict[str, Any] = {}
    for each in used:
        if isinstance(each, Task):
            score = each.score if isinstance(each, FunctionTask) else each
            written[f"objective {each.name}"] = score
        elif not each.is_built_in:
            written[f"searcher {each.name}"] = each.searcher_class
    return {name: digest for name, each in written.items() if (digest := _digest(each))}


def require_unedited(out: str | Path, code: Mapping[str, str]) -> None:
    """`code` is what has made results in the run at `out`."""
    before = RunFolder(out).info.get(_RECORD, {}) if RunFolder.holds_run(out) else {}
    for name, digest in code.items():
        if before.get(name, digest) != digest:
            raise InputError(
                f"The {name} has been edited since it made this run's results.\n"
                "Use another --out or, if those results still hold, add --set accept_edits=true."
            )


def record_code(folder: RunFolder, code: Mapping[str, str]) -> None:
    if code:
        folder.record(**{_RECORD: code})


def _digest(written: Any) -> str | None:
    """Of a function or class, and of the functions of its module that it names."""
    waiting = list(_functions(written))
    parts: list[object] = []
    for function in waiting:
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        parts.append([value for value in defaults if isinstance(value, int | float | str)])
        for code in _nested(function.__code__):
            parts.append((code.co_code, code.co_names, list(map(_constant, code.co_consts))))
            named = (function.__globals__.get(name) for name in code.co_names)
            waiting += [
                helper
                for helper in named
                if isinstance(helper, FunctionType)
                and helper.__globals__ is function.__globals__
                and helper not in waiting
            ]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None


def _functions(written: Any) -> Iterator[FunctionType]:
    """A function itself, or else the methods that do not come from archferry."""
    written = inspect.unwrap(written.func if isinstance(written, partial) else written)
    members = [getattr(written, "__func__", written)]
    if not isinstance(members[0], FunctionType):
        bases = (written if isinstance(written, type) else type(written)).__mro__
        members = [member for base in bases for _, member in sorted(vars(base).items())]
    for member in members:
        if isinstance(member, FunctionType) and not _is_ours(member):
            yield member


def _is_ours(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] == "archferry"


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Compiled code, unlike its text, has no comments and is also there in a notebook."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constant(value: Any) -> Any:
    """Without what differs between processes: an address, or the order of a set."""
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else value
