"""Objects that the user names as `module:name` or `path/to/file.py:name`."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from archferry.core.errors import InputError, unknown


def names_user_code(text: str) -> bool:
    return bool(re.fullmatch(r"([\w.]+|.+\.py):\w+", text))


def load_user_code(text: str) -> Any:
    location, _, name = text.rpartition(":")
    is_file = location.endswith(".py")
    # A console script, unlike `python -m`, does not look for modules in the working folder.
    folder = str(Path(location).parent.resolve() if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(Path(location).stem if is_file else location)
    except Exception as error:
        raise InputError(
            f"Cannot import {location!r} ({type(error).__name__}: {error}). "
            "Run from the folder that holds it, and check that it imports."
        ) from error
    if (
        is_file
        and Path(getattr(module, "__file__", None) or "").resolve() != Path(location).resolve()
    ):
        cause = (
            "another module has its name" if Path(location).exists() else "there is no such file"
        )
        raise InputError(f"Cannot import {location}: {cause}. Check the path, or rename the file.")
    if not hasattr(module, name):
        raise unknown(f"name in {location}", name, (n for n in vars(module) if n[0] != "_"))
    return getattr(module, name)
