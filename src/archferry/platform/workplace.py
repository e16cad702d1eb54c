"""Lets a worker find the relative paths and the modules that the driver finds."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workplace:
    folder: str
    module_folders: list[str]

    @classmethod
    def here(cls) -> "Workplace":
        # A node has its own Python and libraries.
        own = [entry for entry in sys.path if not entry.startswith((sys.prefix, sys.base_prefix))]
        return cls(str(Path.cwd()), [str(Path(entry).resolve()) for entry in own])

    def enter(self) -> None:
        """A node that lacks the folder can still use absolute paths and built-in data."""
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        sys.path[:0] = [entry for entry in self.module_folders if entry not in sys.path]
