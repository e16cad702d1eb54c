"""Errors meant for users. The CLI shows their message and no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's input is wrong. The message gives the bad value and the remedy."""


class UnknownName(InputError):
    """A name is not among those on offer."""


class RunError(RuntimeError):
    """A job cannot go on. The message gives the cause; finished work is kept."""


def unknown(kind: str, name: object, known: Iterable[object]) -> UnknownName:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = [str(option) for option in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return UnknownName(f"Unknown {kind} {name!r}.{hint} Choose from: {listed}.")
