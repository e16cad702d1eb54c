"""architecture.json, and the other ways in which a user names an architecture."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from archferry.core.errors import InputError
from archferry.core.files import read_json
from archferry.core.run_folder import ARCHITECTURE_FILE, write_design
from archferry.spaces.architecture import PUBLISHED_NAMES, Architecture


def write_architecture(folder: Path, architecture: Architecture, **details: Any) -> None:
    write_design(folder, architecture.space, architecture.text, details)


def resolve_architecture(name: str) -> tuple[Architecture, Mapping[str, Any]]:
    """The architecture, and everything in its architecture.json if it came from one."""
    path = Path(name).expanduser()
    # Unlike Path.exists, this answers for text that is too long to be a file name.
    if name.strip() in PUBLISHED_NAMES or not os.path.lexists(path):
        architecture = Architecture.parse(name)
        if architecture is None:
            raise InputError(
                f"{name!r} is not an architecture. Give a run folder, an {ARCHITECTURE_FILE}, a "
                f"NAS-Bench-201 string, Genotype(...) or Residual(...) text, or one of: "
                f"{', '.join(PUBLISHED_NAMES)}."
            )
        return architecture, {}
    if path.is_dir():
        path /= ARCHITECTURE_FILE
    if not path.is_file():
        raise InputError(f"{name} has no {ARCHITECTURE_FILE}. Give the folder of a finished run.")
    entries = read_json(path)
    text = entries.get("arch") if isinstance(entries, dict) else None
    architecture = Architecture.parse(text) if isinstance(text, str) else None
    if architecture is None:
        raise InputError(
            f"{path} describes no image network. Its `arch` must be a NAS-Bench-201 string or "
            "Genotype(...) or Residual(...) text."
        )
    if architecture.space == "residual" and "size" in entries:
        # A search gives one size for all its designs, and each of these has its own.
        entries["size"] = asdict(architecture.size(entries["size"]["scale"]))
    return architecture, entries
